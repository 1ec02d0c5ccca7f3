import tracemalloc
from itertools import count
from pathlib import PurePath

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from mtl_core.data.duplicates import detection, inspection
from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.fingerprints import FINGERPRINT_DTYPE
from mtl_core.data.duplicates.inspection import ImageInspection, inspect_images
from mtl_core.storage import cache


def make_scene(seed):
    rng = np.random.default_rng(seed)
    layers = [rng.integers(0, 256, (size, size, 3), dtype=np.uint8) for size in (5, 24)]
    return Image.blend(*(Image.fromarray(layer).resize((320, 240)) for layer in layers), 0.35)


def make_frame(seed, object_center=None):
    """Return a frame from a fixed camera, with sensor noise and optionally a small object."""
    image = make_scene(0)
    if object_center:
        ImageDraw.Draw(image).circle(object_center, 8, "black")
    pixels = np.asarray(image) + np.random.default_rng(seed).normal(0, 3, (240, 320, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def draw_polygon(corner_count, size, relative_radius):
    image = Image.new("RGB", (size, size), "white")
    circle = (size / 2, size / 2, size * relative_radius)
    ImageDraw.Draw(image).regular_polygon(circle, corner_count, fill="navy")
    return image


def normalize_ids(cluster_ids):
    """Renumber `cluster_ids` in order of first occurrence."""
    new_ids = {}
    return [new_ids.setdefault(cluster_id, len(new_ids)) for cluster_id in cluster_ids]


def cluster_files(paths, labels=()):
    """Return the normalized duplicate IDs and near-duplicate IDs."""
    clusters = find_duplicates(inspect_images(paths), labels)
    return normalize_ids(clusters.duplicate_ids), normalize_ids(clusters.near_duplicate_ids)


def cluster_named_images(save_image, image_by_path):
    """Return the normalized duplicate IDs. Each image's label is the name of its directory."""
    paths = list(map(PurePath, image_by_path))
    images = inspect_images([save_image(image) for image in image_by_path.values()])
    return normalize_ids(
        find_duplicates(images, [(path.parent.name,) for path in paths], paths).duplicate_ids
    )


def assert_order_invariant(paths, seed):
    images = inspect_images(paths)
    order = np.random.default_rng(seed).permutation(len(images))
    shuffled_ids = find_duplicates([images[index] for index in order]).duplicate_ids
    assert np.array_equal(shuffled_ids, find_duplicates(images).duplicate_ids[order])


@pytest.fixture
def save_image(tmp_path):
    file_numbers = count()

    def save(image, suffix=".jpg", **options):
        path = tmp_path / f"{next(file_numbers)}{suffix}"
        image.save(path, **options)
        return path

    return save


def test_reencoded_and_resized_images_are_duplicates_in_any_order(save_image):
    paths = []
    for seed in range(3):
        original_path = save_image(make_scene(seed), quality=90)
        image = Image.open(original_path).copy()
        paths += [original_path, original_path]
        paths += [save_image(image, quality=quality) for quality in (90, 40)]
        paths += [save_image(image, suffix) for suffix in (".png", ".webp")]
        paths += [save_image(image.resize(size)) for size in ((128, 128), (640, 480))]
    duplicate_ids, near_duplicate_ids = cluster_files(paths)
    assert duplicate_ids == near_duplicate_ids == [0] * 8 + [1] * 8 + [2] * 8
    assert_order_invariant(paths, seed=0)


def test_duplicate_cluster_can_exceed_neighbor_count(save_image):
    images = [make_scene(0), make_scene(0).point(lambda value: value + 2)]
    paths = [
        save_image(image, quality=quality + index)
        for index, image in enumerate(images)
        for quality in range(80, 98, 2)
    ]
    assert cluster_files(paths)[0] == [0] * len(paths)


def test_cropped_and_captioned_image_is_duplicate(save_image):
    edited = make_scene(0).crop((10, 0, 305, 240)).resize((590, 480))
    ImageDraw.Draw(edited).text((20, 150), "1 2 3\n4 5 6\n7 8 9", "black", font_size=44)
    paths = [save_image(edited), *(save_image(make_scene(seed)) for seed in range(5))]
    assert cluster_files(paths)[0] == [0, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_static_camera_frames_are_only_near_duplicates(save_image, suffix):
    frames = [*map(make_frame, (1, 2, 3)), *(make_frame(x, (x, 120)) for x in (60, 160, 260))]
    paths = [save_image(frame, suffix, quality=90) for frame in frames]
    duplicate_ids, near_duplicate_ids = cluster_files([*paths, save_image(frames[0].resize((160, 120)))])
    assert duplicate_ids[:6] == [0, 1, 2, 3, 4, 5]
    assert duplicate_ids[6] in duplicate_ids[:3]
    assert near_duplicate_ids == [0, 0, 0, 1, 2, 3, 0]


def test_frames_at_different_resolutions_are_not_duplicates(save_image):
    images = [make_frame(1, (40, 120)), make_frame(2, (280, 60)).resize((240, 180)), make_scene(1)]
    assert cluster_files([save_image(image) for image in images])[0] == [0, 1, 2]


def test_images_with_different_timestamps_are_only_near_duplicates(save_image):
    paths = []
    for second in (1, 2):
        exif = Image.Exif()
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2024:01:01 12:00:0{second}"
        paths.append(save_image(make_scene(0), exif=exif, quality=90 + second))
    assert cluster_files(paths) == ([0, 1], [0, 0])


def test_color_variants_of_product_are_not_duplicates(save_image):
    paths = []
    for size, color in enumerate([(200, 60, 60), (60, 130, 60), (102, 102, 102), (80, 80, 80)], 200):
        image = Image.new("RGB", (size, size), "white")
        ImageDraw.Draw(image).circle((size / 2, size / 2), size / 8, color)
        paths.append(save_image(image))
    assert cluster_files(paths, [("red",), ("green",), ("gray",), ("gray",)])[0] == [0, 1, 2, 3]


def test_blank_and_unreadable_images_are_singletons(save_image):
    paths = [save_image(Image.new("L", (50 + value, 50), value), ".png") for value in (0, 2)]
    images = [*inspect_images(paths), *[ImageInspection("", "no such file")] * 2]
    assert normalize_ids(find_duplicates(images).near_duplicate_ids) == [0, 1, 2, 3]


def test_empty_input_has_no_clusters():
    assert find_duplicates([]).duplicate_ids.shape == (0,)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_scans_of_one_template_are_only_near_duplicates(save_image, suffix):
    paths = []
    for index in range(40):
        page = Image.new("L", (620 + index % 5, 877), 255)
        ImageDraw.Draw(page).rectangle((40, 30, 580, 80), 60)
        ImageDraw.Draw(page).text((300, 400), str(1000 + index), 0)
        paths.append(save_image(page, suffix))
    assert cluster_files([*paths, paths[0]]) == ([*range(40), 0], [0] * 41)


@pytest.mark.parametrize("seed", range(3))
def test_drawings_that_match_by_chance_are_only_near_duplicates(save_image, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice(np.arange(64, 160), 40, replace=False).tolist()
    similar_drawings = [draw_polygon((8, 60)[size % 2], size, rng.uniform(0.3, 0.33)) for size in sizes]
    triangle = draw_polygon(3, 200, 0.4)
    images = [triangle, triangle.resize((120, 120)), triangle.resize((300, 300)), *similar_drawings]
    duplicate_ids, near_duplicate_ids = cluster_files([save_image(image, quality=90) for image in images])
    assert duplicate_ids == [0, 0, *range(41)]
    assert len(set(near_duplicate_ids)) < 20


@pytest.mark.parametrize("seed", range(3))
def test_reoriented_and_grayscale_images_are_duplicates_in_any_order(save_image, seed):
    original = make_scene(seed)
    reoriented = [original, *map(original.transpose, Image.Transpose)]
    versions = [*reoriented, *(image.convert("L") for image in reoriented), reoriented[3].reduce(2)]
    paths = [save_image(image, quality=85) for image in [*versions, *map(make_scene, range(10, 30))]]
    duplicate_ids, near_duplicate_ids = cluster_files(paths)
    assert duplicate_ids == near_duplicate_ids == [0] * 16 + list(range(21))
    assert_order_invariant(paths, seed)


@pytest.mark.parametrize("weights", [(0.299, 0.587, 0.114), (0.2126, 0.7152, 0.0722), (1 / 3, 1 / 3, 1 / 3)])
def test_grayscale_image_matches_under_any_formula(save_image, weights):
    gray = Image.fromarray((np.asarray(make_scene(0)) @ weights).round().astype(np.uint8)).convert("RGB")
    paths = [save_image(image, quality=90) for image in (gray, *map(make_scene, range(20)))]
    assert cluster_files(paths)[1] == [0, *range(20)]


@pytest.mark.parametrize(
    ("transform", "labels", "is_duplicate", "is_near_duplicate"),
    [
        (ImageOps.mirror, [("left",), ("left",)], True, True),
        (ImageOps.mirror, [("left", "sign"), ("", "sign")], True, True),
        (ImageOps.mirror, [("left",), ("right",)], False, False),
        (lambda image: image.rotate(180), [("6",), ("9",)], False, False),
        (ImageOps.mirror, [("plain", "cat"), ("flipped", "cat")], False, True),
        (ImageOps.grayscale, [("color", "cat"), ("gray", "cat")], True, True),
    ],
)
def test_transformed_match_depends_on_labels(save_image, transform, labels, is_duplicate, is_near_duplicate):
    paths = [save_image(make_scene(0)), save_image(transform(make_scene(0)))]
    duplicate_ids, near_duplicate_ids = cluster_files(paths, labels)
    assert (duplicate_ids == [0, 0], near_duplicate_ids == [0, 0]) == (is_duplicate, is_near_duplicate)


def test_frames_of_symmetric_scene_are_not_flipped_duplicates(save_image):
    scene = np.asarray(Image.blend(make_scene(0), ImageOps.mirror(make_scene(0)), 0.5))
    frames = (scene + np.random.default_rng(0).normal(0, 3, (8, 240, 320, 1))).clip(0, 255).astype(np.uint8)
    paths = [save_image(Image.fromarray(pixels), ".png") for pixels in frames]
    assert cluster_files(paths) == (list(range(8)), [0] * 8)


@pytest.fixture
def flipped_pair(save_image):
    return [save_image(make_scene(0)), save_image(ImageOps.mirror(make_scene(0)))]


@pytest.fixture
def comparison_calls(tmp_path, monkeypatch):
    """One entry for each pixel comparison that missed the cache, which starts empty."""
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    calls, cluster_fingerprints = [], detection.cluster_fingerprints

    def record_call(fingerprints):
        calls.append(len(fingerprints))
        return cluster_fingerprints(fingerprints)

    monkeypatch.setattr(detection, "cluster_fingerprints", record_call)
    return calls


def test_comparison_cache_is_reused_for_other_labels(flipped_pair, comparison_calls):
    assert cluster_files(flipped_pair, [("left",), ("left",)])[0] == [0, 0]
    assert cluster_files(flipped_pair[::-1], [("left",), ("right",)])[0] == [0, 1]
    assert comparison_calls == [2]


def test_comparison_cache_is_recomputed_if_corrupt(flipped_pair, comparison_calls):
    cluster_files(flipped_pair)
    [cache_file] = cache.get_checks_directory().glob("*.npz")
    cache_file.write_bytes(cache_file.read_bytes()[:-40])
    assert cluster_files(flipped_pair)[0] == [0, 0]
    assert comparison_calls == [2, 2]


def test_comparison_cache_is_keyed_by_images_and_version(
    flipped_pair, comparison_calls, save_image, monkeypatch
):
    cluster_files(flipped_pair)
    assert cluster_files([flipped_pair[1], save_image(make_scene(1))])[0] == [0, 1]
    monkeypatch.setattr(detection, "VERSION", "another")
    cluster_files(flipped_pair)
    assert comparison_calls == [2, 2, 2]


@pytest.mark.slow
def test_peak_memory_is_under_2500_bytes_per_image(tmp_path, monkeypatch):
    def make_random_fingerprint(path):
        content = np.random.default_rng(int(path.name)).bytes(FINGERPRINT_DTYPE.itemsize)
        fingerprint = np.frombuffer(content, FINGERPRINT_DTYPE).copy()
        fingerprint["levels"], fingerprint["size"] = np.nan, 64
        return fingerprint.tobytes()

    def measure_peak_memory(paths):
        tracemalloc.start()
        try:
            find_duplicates(inspect_images(paths))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(inspection, "compute_fingerprint", make_random_fingerprint)
    paths = [tmp_path / str(index) for index in range(3000)]
    for path in paths:
        path.write_text(path.name)
    find_duplicates(inspect_images(paths)[:2])  # Fills the cache, and triggers the lazy imports.
    assert measure_peak_memory(paths) - measure_peak_memory(paths[:1000]) < 2000 * 2500


def test_equal_source_name_and_label_make_duplicates(save_image):
    uuid_prefix = "0f8fad5b-d9cb-469f-a165-70867728950"
    paths = [
        *("cat/1_jpg.rf.a1.jpg", "cat/1_jpg.rf.b2.jpg", "cat/1_jpg.rf.b2_jpg.rf.c3.jpg"),
        *("dog/1_jpg.rf.d4.jpg", "cat/11_jpg.rf.e5.jpg", "cat/1_png.rf.f6.jpg"),
        *(f"cat/cat_original_2.jpg_{uuid_prefix}{digit}.jpg" for digit in "ab"),
    ]
    image_by_path = {path: make_scene(seed) for seed, path in enumerate(paths)}
    assert cluster_named_images(save_image, image_by_path) == [0, 0, 0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize(
    ("is_name_reused", "is_same_scene", "cluster_size"),
    [(False, True, 2), (False, False, 2), (True, True, 2), (True, False, 1)],
)
def test_reused_source_name_needs_matching_pixels(save_image, is_name_reused, is_same_scene, cluster_size):
    image_by_path = {}
    for index in range(20):
        prefix = f"{('cat', 'dog')[index % 2]}/{index // 2 if is_name_reused else index}_jpg.rf."
        image_by_path[f"train/{prefix}a.jpg"] = make_scene(index)
        scene = make_scene(index if is_same_scene else 100 + index)
        image_by_path[f"valid/{prefix}b.jpg"] = scene.rotate(5).crop((9, 9, 311, 231))
    assert cluster_named_images(save_image, image_by_path) == [index // cluster_size for index in range(40)]
