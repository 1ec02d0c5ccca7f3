import hashlib
import json
from functools import cache
from itertools import permutations

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mtl_core.data.image_ref import ImageRef
from mtl_core.data.intensity import fit_intensity
from mtl_core.features.view import ImageView
from mtl_core.inference.images import BitDepthError, load_pixels, open_image, read_levels
from mtl_core.inference.intensity import EIGHT_BIT, UNCHECKED, IntensityMapping, IntensityRange

pytestmark = pytest.mark.filterwarnings("error")

IMAGE_SIZE = 48
ENCODINGS = {
    "8-bit": (0, 255, np.uint8),
    "10-bit": (0, 1023, np.uint16),
    "12-bit": (0, 4095, np.uint16),
    "14-bit": (0, 16383, np.uint16),
    "16-bit": (0, 65535, np.uint16),
    "thermal": (7900, 400, np.uint16),
    "centikelvin": (29000, 2000, np.uint16),
    "celsius": (-5, 45, np.float32),
    "unit": (0, 1, np.float32),
    "tiny": (1e-9, 1e-8, np.float32),
    "hounsfield": (-3000, 2000, np.int32),
}


def make_scene(seed):
    """Return a smooth rng image with values from 0 to 1."""
    knots = np.random.default_rng(seed).uniform(-0.1, 1.1, (6, 6)).astype(np.float32)
    return np.asarray(
        Image.fromarray(knots).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    ).clip(0, 1)


def encode_scene(encoding, seed):
    low, span, dtype = ENCODINGS[encoding]
    return (low + span * make_scene(seed)).astype(dtype)


def fit_on_images(images):
    return fit_intensity([read_levels(image) for image in images])


@cache
def fit_on_encoding(encoding):
    return fit_on_images(encode_scene(encoding, seed) for seed in range(30))


def compute_scene_error(image, intensity, seed):
    return np.abs(load_pixels(image, IMAGE_SIZE, intensity)[..., 0] - 255 * make_scene(seed)).mean()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_maps_to_same_pixels(encoding):
    intensity = IntensityMapping.from_dict(json.loads(json.dumps(fit_on_encoding(encoding).to_dict())))
    assert max(compute_scene_error(encode_scene(encoding, seed), intensity, seed) for seed in range(60)) < 2


def test_other_encoding_is_mapped_correctly_or_rejected():
    mappings, converted = {encoding: fit_on_encoding(encoding) for encoding in ENCODINGS}, set()
    for trained_encoding, encoding in permutations(ENCODINGS, 2):
        for seed in range(100, 105):
            try:
                assert (
                    compute_scene_error(encode_scene(encoding, seed), mappings[trained_encoding], seed) < 2
                ), (trained_encoding, encoding)
                converted.add((trained_encoding, encoding))
            except BitDepthError as rejection:
                fitted_range = mappings[trained_encoding].fitted_range
                assert (f"{fitted_range.white:g}" if fitted_range else "8-bit") in str(rejection)
    assert converted == set(permutations(("8-bit", "16-bit", "unit"), 2))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.sampled_from([7900, 500, -40, 20_000]),
    st.lists(st.sampled_from([0, 65535, -9999, np.nan, np.inf, -3.4e38]), min_size=1, max_size=3),
    st.integers(0, 12),
    st.sampled_from([0, 0.001, 0.02]),
)
def test_range_ignores_hot_pixels_and_nodata(low, nodata, rows, hot_fraction):
    rng, images = np.random.default_rng(0), [low + 400 * make_scene(seed) for seed in range(20)]
    for image in images:
        image[: rows * len(nodata)] = np.repeat(nodata, rows)[:, None]
        is_hot = rng.random(image.shape) < hot_fraction
        image[is_hot] = rng.uniform(30_000, 65_000, is_hot.sum())
    intensity = fit_on_images(images)
    assert (intensity.fitted_range.black, intensity.fitted_range.white) == pytest.approx(
        (low, low + 400), abs=25
    )
    assert (
        np.abs(load_pixels(images[0], IMAGE_SIZE, intensity)[36:, :, 0] - 255 * make_scene(0)[36:]).mean()
        < 12
    )


def test_range_ignores_unusual_nodata_and_outlier_image():
    images = [encode_scene("thermal", seed) for seed in range(20)]
    for image in images:
        image[:30] = 16383
    fitted = fit_on_images([*images, encode_scene("14-bit", 0), np.zeros((9, 9), np.uint16)]).fitted_range
    assert (fitted.black, fitted.white) == pytest.approx((7900, 8300), abs=10)


@pytest.mark.parametrize("levels", [(7900, 8000, 8300), (300, 3000)])
def test_range_preserves_absolute_levels_across_images(levels):
    images = [(level + 40 * make_scene(seed)).astype(np.uint16) for seed in range(9) for level in levels]
    intensity = fit_on_images(images)
    means = [load_pixels(image, 8, intensity).mean() for image in images[: len(levels)]]
    assert means[0] < 30 and means[-1] > 225 and means == sorted(means)


def test_range_includes_slightly_darker_image():
    images = [7910 + 390 * make_scene(seed) for seed in range(20)] + [7900 + 400 * make_scene(0)]
    assert fit_on_images(images).fitted_range.black == 7900


def test_full_range_image_equals_its_8_bit_version():
    grey = [(3 + 252 * make_scene(seed)).astype(np.uint8) for seed in range(9)]
    deep = [(image / 255 * 4095).astype(np.uint16) for image in grey]
    assert np.array_equal(load_pixels(deep[0], 16, fit_on_images(deep)), load_pixels(grey[0], 16))


def test_drifted_image_is_accepted():
    images = [7900 + drift + 50 * make_scene(drift) for drift in (*range(0, 300, 10), 550)]
    assert fit_on_images(images).get_rejection_reason(read_levels(images[-1])) is None


def test_bright_subject_on_usual_background_is_accepted():
    images = [100 + 20 * make_scene(seed) for seed in range(20)]
    for image in images[:8]:
        image[:12, :12] *= 100
    intensity = fit_on_images(images)
    assert [intensity.get_rejection_reason(read_levels(image)) for image in images] == [None] * 20


@pytest.mark.parametrize(
    ("majority", "minority", "minority_count", "is_rejected"),
    [
        ("8-bit", "12-bit", 15, False),
        ("8-bit", "16-bit", 1, False),
        ("8-bit", "12-bit", 1, True),
        ("thermal", "8-bit", 1, True),
        ("16-bit", "12-bit", 15, True),
        ("12-bit", "16-bit", 15, True),
    ],
)
def test_mixed_bit_depths_accept_or_reject_minority(majority, minority, minority_count, is_rejected):
    first, second = (
        [encode_scene(majority, seed) for seed in range(25)],
        [encode_scene(minority, seed) for seed in range(minority_count)],
    )
    intensity = fit_on_images(first + second)
    assert compute_scene_error(first[0], intensity, 0) < 2
    assert {bool(intensity.get_rejection_reason(read_levels(image))) for image in second} == {is_rejected}
    assert is_rejected or compute_scene_error(second[0], intensity, 0) < 2


@pytest.mark.parametrize(
    ("suffix", "options"), [(".png", []), (".tiff", []), (".tiff", [cv2.IMWRITE_TIFF_COMPRESSION, 1])]
)
@pytest.mark.parametrize("channels", [3, 4])
def test_sixteen_bit_colour_keeps_low_bytes(suffix, options, channels):
    planes = [encode_scene("thermal", seed) for seed in (2, 1, 0)] + [
        np.full((IMAGE_SIZE, IMAGE_SIZE), 65535, np.uint16)
    ]
    content = cv2.imencode(suffix, np.dstack(planes[:channels]), options)[1].tobytes()
    pixels = load_pixels(content, IMAGE_SIZE, fit_on_images([content]))
    assert np.abs(pixels - 255 * np.dstack([make_scene(seed) for seed in range(3)])).mean() < 2
    assert np.array_equal(load_pixels(content, IMAGE_SIZE, UNCHECKED), np.dstack(planes[2::-1]) >> 8)


@pytest.mark.parametrize("value", [0, 7, 65535, np.nan])
@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (9, 9)])
def test_constant_and_tiny_images_load(value, shape):
    image = np.full(shape, value, np.float32)
    intensity = fit_on_images([image] if value == 7 else [image, encode_scene("12-bit", 0)])
    assert np.ptp(load_pixels(image, 4, intensity)) == 0
    assert np.ptp(load_pixels(image, 4)) == 0


def test_image_is_stretched_without_intensity_mapping():
    assert np.ptp(open_image(encode_scene("thermal", 0))) == 255


def test_unchecked_mapping_uses_full_scale():
    counts, degrees = encode_scene("12-bit", 0), encode_scene("celsius", 0)
    assert np.array_equal(load_pixels(counts, IMAGE_SIZE, UNCHECKED)[..., 0], counts >> 8)
    expected = 255 * (degrees - degrees.min()) / np.ptp(degrees)
    assert np.abs(load_pixels(degrees, IMAGE_SIZE, UNCHECKED)[..., 0] - expected).max() < 0.51


def test_cache_key_depends_only_on_fitted_range():
    def get_key(intensity):
        return ImageView(ImageRef("a.png", "ab"), intensity=intensity).cache_key

    assert get_key(EIGHT_BIT) == get_key(UNCHECKED) == hashlib.sha256(b"ab/False").digest()[:16]
    ranges = [IntensityMapping(False, IntensityRange(0, white, 1, 9, 1)) for white in (8, 9)]
    assert len({get_key(intensity) for intensity in (EIGHT_BIT, *ranges)}) == 3


def test_intensity_mapping_round_trips_with_stored_keys():
    intensity = IntensityMapping(False, IntensityRange(1, 2, 3, 4, 5))
    stored_range = {"black": 1, "white": 2, "least": 3, "most": 4, "flattest": 5}
    stored = {"eight_bit": False, "deep": stored_range, "checked": True}
    assert intensity.to_dict() == stored
    assert IntensityMapping.from_dict(stored) == intensity
