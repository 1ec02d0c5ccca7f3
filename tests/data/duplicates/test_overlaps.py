from itertools import count

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageOps

from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.inspection import inspect_images
from mtl_core.data.duplicates.missing_files import cluster_with_missing_files
from mtl_core.data.duplicates.overlap_verification import OVERLAP_DTYPE, verify_pairs
from mtl_core.data.duplicates.overlaps import merge_overlaps
from mtl_core.data.duplicates.stored_fingerprints import read_fingerprints, write_fingerprints


def make_scene(seed, width=192):
    rng = np.random.default_rng(seed)
    layers = [rng.integers(0, 256, (144 // cell, width // cell, 3), dtype=np.uint8) for cell in (24, 8)]
    return Image.blend(*(Image.fromarray(layer).resize((width, 144)) for layer in layers), 0.5)


def list_clusters(cluster_ids):
    """Return the sorted indices of each cluster that has several images."""
    clusters = (np.flatnonzero(np.equal(cluster_ids, cluster_id)).tolist() for cluster_id in set(cluster_ids))
    return sorted(cluster for cluster in clusters if len(cluster) > 1)


@pytest.fixture
def save_images(tmp_path):
    file_numbers = count()

    def save(images, **options):
        paths = [tmp_path / f"{next(file_numbers)}.jpg" for _ in images]
        for image, path in zip(images, paths, strict=True):
            image.save(path, **options)
        return paths

    return save


def test_cropped_and_rotated_copies_are_near_duplicates(save_images):
    scenes = [make_scene(seed) for seed in range(4)]
    copies = [
        scenes[0].crop((40, 10, 180, 115)),
        scenes[1].rotate(20),
        ImageOps.mirror(scenes[2].rotate(-10).crop((10, 10, 180, 130))),
        scenes[3].crop((0, 20, 160, 140)).resize((192, 120)).point(lambda value: 0.7 * value),
    ]
    clusters = find_duplicates(inspect_images(save_images([*scenes, *copies])))
    assert list_clusters(clusters.near_duplicate_ids) == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert list_clusters(clusters.duplicate_ids) == []


def test_crop_matches_image_with_exif_orientation(save_images):
    scene, exif = make_scene(0, width=320), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paths = save_images([scene.transpose(Image.Transpose.ROTATE_90)], exif=exif)
    paths += save_images([scene.crop((30, 10, 280, 134)), make_scene(1), make_scene(2)])
    assert list_clusters(find_duplicates(inspect_images(paths)).near_duplicate_ids) == [[0, 1]]


def test_frames_of_each_pan_form_one_cluster_in_any_order(save_images):
    panoramas = [make_scene(seed, width=640) for seed in range(3)]
    frames = [panorama.crop((x, 0, x + 192, 144)) for panorama in panoramas for x in range(0, 420, 35)]
    images = inspect_images(save_images(frames))
    cluster_ids = find_duplicates(images).near_duplicate_ids
    assert list_clusters(cluster_ids) == np.arange(36).reshape(3, 12).tolist()
    order = np.random.default_rng(0).permutation(len(images))
    shuffled_ids = find_duplicates([images[index] for index in order]).near_duplicate_ids
    assert np.array_equal(shuffled_ids, cluster_ids[order])


@pytest.mark.parametrize(("label", "expected"), [("left", [[0, 1]]), ("right", [])])
def test_mirrored_crop_needs_matching_label(save_images, label, expected):
    scenes = [
        make_scene(0),
        ImageOps.mirror(make_scene(0).crop((30, 10, 180, 125))),
        *map(make_scene, (1, 2)),
    ]
    clusters = find_duplicates(inspect_images(save_images(scenes)), [("left",), *[(label,)] * 3])
    assert list_clusters(clusters.near_duplicate_ids) == expected


@pytest.mark.parametrize(("has_mixed_labels", "cluster_count"), [(False, 3), (True, 36)])
def test_backdrop_relates_only_images_with_uniform_labels(save_images, has_mixed_labels, cluster_count):
    frames = [make_scene(index // 12) for index in range(36)]
    for index, frame in enumerate(frames):
        frame.paste(make_scene(100 + index).crop((0, 0, 48, 48)), (60 + index % 12, 50))
    labels = [(str(index % 3 if has_mixed_labels else index // 12),) for index in range(36)]
    assert (
        len(set(find_duplicates(inspect_images(save_images(frames)), labels).near_duplicate_ids))
        == cluster_count
    )


@pytest.mark.parametrize("make_label", [lambda index: "ab"[index // 8], lambda index: repr(index / 7)])
def test_video_with_majority_of_images_is_one_cluster(save_images, make_label):
    panorama = make_scene(0, width=640)
    images = [
        *(panorama.crop((x, 0, x + 192, 144)) for x in range(0, 420, 35)),
        *map(make_scene, range(1, 5)),
    ]
    clusters = find_duplicates(
        inspect_images(save_images(images)), [(make_label(index),) for index in range(16)]
    )
    assert list_clusters(clusters.near_duplicate_ids) == [list(range(12))]


def test_smooth_frames_with_moving_subject_form_one_cluster(save_images):
    rng, frames = np.random.default_rng(0), []
    for index in range(12):
        frames.append(make_scene(index // 3).point(lambda value: 100 + 0.3 * value))
        ImageDraw.Draw(frames[-1]).circle(tuple(rng.uniform(0.2, 0.8, 2) * (192, 144)), 26, "white")
    clusters = find_duplicates(inspect_images(save_images(frames)))
    assert list_clusters(clusters.near_duplicate_ids) == np.arange(12).reshape(4, 3).tolist()


def test_recolored_product_on_plain_background_is_no_relation(save_images):
    products = [Image.new("RGB", (192, 144), "white") for _ in range(2)]
    pattern = make_scene(0).convert("L").resize((120, 100))
    for product, color, offset in zip(products, ("#ff6060", "#30b0ff"), (30, 40), strict=True):
        product.paste(ImageOps.colorize(pattern, "black", color), (offset, 20))
    images = inspect_images(save_images(products))
    assert len(verify_pairs(FingerprintReader(images), np.array([[0, 1]]))) == 0


def test_shared_logo_is_no_relation(save_images):
    scenes = [make_scene(seed) for seed in range(6)]
    for scene in scenes[:3]:
        ImageDraw.Draw(scene).text(
            (8, 8), "LOGO 42", "white", font_size=28, stroke_width=2, stroke_fill="black"
        )
    assert list_clusters(find_duplicates(inspect_images(save_images(scenes))).near_duplicate_ids) == []


@pytest.mark.parametrize(
    ("chain_length", "is_strong", "label_size", "earlier_range", "is_merged"),
    [
        (20, False, 100, (0, 0), True),
        (21, False, 100, (0, 0), False),
        (20, False, 30, (0, 0), False),
        (10, False, 10, (0, 0), True),
        (100, True, 100, (0, 0), True),
        (101, True, 100, (0, 0), True),
        (101, True, 1, (0, 0), False),
        (101, True, 200, (0, 0), False),
        (150, True, 1, (140, 200), True),
        (150, True, 1, (100, 160), False),
    ],
)
def test_merge_overlaps_limits_cluster_size(chain_length, is_strong, label_size, earlier_range, is_merged):
    indices, overlaps = np.arange(200), np.zeros(chain_length - 1, OVERLAP_DTYPE)
    overlaps["pair"], overlaps["is_strong"] = indices[: chain_length - 1, None] + [0, 1], is_strong
    roots = merge_overlaps(indices, overlaps, indices // label_size, np.isin(indices, range(*earlier_range)))
    assert list_clusters(roots) == ([list(range(chain_length))] if is_merged else [])


@pytest.mark.parametrize("include_thumbnails", [False, True])
def test_stored_fingerprints_match_without_originals_or_cache(
    save_images, tmp_path, monkeypatch, include_thumbnails
):
    def index_files(paths):
        return {image.digest: (path, ()) for image, path in zip(inspect_images(paths), paths, strict=True)}

    scenes, stored_path = [make_scene(seed) for seed in range(4)], tmp_path / "fingerprints.npz"
    originals = index_files(save_images(scenes[:3], quality=90))
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "evicted-cache"))
    write_fingerprints(stored_path, originals, include_thumbnails=include_thumbnails)
    with np.load(stored_path) as archive:
        extra_fields = set(archive["fingerprints"].dtype.names) - {"detection_size", "keypoints"}
    assert bool(extra_fields) == include_thumbnails

    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "empty-cache"))
    current = index_files(save_images([scenes[0], scenes[1].rotate(10), scenes[3]], quality=60))
    clusters = cluster_with_missing_files(current, originals, {}, [stored_path])
    duplicate_ids, near_duplicate_ids = zip(
        *(clusters[digest] for digest in originals | current), strict=True
    )
    assert list_clusters(near_duplicate_ids) == [[0, 3], [1, 4]]
    assert list_clusters(duplicate_ids) == ([[0, 3]] if include_thumbnails else [])


def test_truncated_fingerprint_file_is_ignored(save_images, tmp_path):
    [path], stored_path = save_images([make_scene(0)]), tmp_path / "fingerprints.npz"
    files = {inspect_images([path])[0].digest: (path, ())}
    write_fingerprints(stored_path, files, include_thumbnails=True)
    assert [image.digest for image in read_fingerprints(stored_path, files)] == list(files)
    stored_path.write_bytes(stored_path.read_bytes()[:-100])
    assert read_fingerprints(stored_path, files) == []
