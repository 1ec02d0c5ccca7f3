import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.data.augmentation.transforms import TRANSFORMS, augment_pixels


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_is_seeded_and_changes_image(name):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    result, same_seed_result, other_seed_result = (
        augment_pixels(pixels, [name], np.random.default_rng(seed)) for seed in (1, 1, 2)
    )
    assert np.array_equal(result, same_seed_result)
    assert not np.array_equal(result, other_seed_result)
    assert not np.array_equal(result, pixels)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 255), st.integers(0, 999))
def test_transforms_preserve_shape_without_overflow_or_black_borders(height, width, value, seed):
    pixels = np.full((height, width, 3), value, np.uint8)
    result = augment_pixels(pixels, TRANSFORMS, np.random.default_rng(seed))
    assert (result.shape, result.dtype) == (pixels.shape, np.uint8)
    assert np.abs(result.astype(int) - value).max() <= 50
