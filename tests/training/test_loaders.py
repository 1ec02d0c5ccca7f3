import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.training.loaders import sample_patches


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 20), st.integers(0, 4), st.integers(1, 5))
def test_sampled_patches_are_sorted_unique_and_in_range(grid_size, register_count, image_count):
    patch_count = grid_size and grid_size**2 + register_count
    samples = sample_patches(np.random.default_rng(0), image_count, patch_count, (grid_size, grid_size))
    assert len(samples) == image_count
    assert all(list(indices) == sorted(set(indices) & set(range(patch_count))) for indices in samples)


@pytest.mark.parametrize(("grid_size", "expected_count"), [(3, 9), (8, 48), (16, 96)])
def test_small_grids_keep_larger_fraction_of_patches(grid_size, expected_count):
    samples = sample_patches(np.random.default_rng(0), 2, grid_size**2, (grid_size, grid_size))
    assert samples.shape == (2, expected_count)


def test_sampled_patches_are_clustered_and_cover_grid():
    samples = sample_patches(np.random.default_rng(0), 2000, 256, (16, 16))
    uniform_std = np.arange(16).std()
    assert max((samples // 16).std(axis=1).mean(), (samples % 16).std(axis=1).mean()) < 0.9 * uniform_std
    assert np.bincount(samples.ravel(), minlength=256).min() > 200
