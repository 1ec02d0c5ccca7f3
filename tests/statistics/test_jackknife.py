import numpy as np
import pytest

from mtl_core.statistics.jackknife import Jackknife


@pytest.mark.parametrize(("group_size", "max_row_count"), [(1, 1000), (1, 100), (10, 1000), (10, 300)])
def test_jackknife_variance_of_a_mean_is_unbiased(group_size, max_row_count):
    group_count = 1000 // group_size
    samples = np.random.default_rng(0).normal(size=(group_count, 500)).repeat(group_size, axis=0)
    jackknife = Jackknife.from_groups(np.arange(1000) // group_size, max_row_count)
    means = np.array([samples[rows].mean(axis=0) for rows in jackknife.replicates])
    variances = np.square(jackknife.compute_deviations(means)).sum(axis=0)
    assert variances.mean() == pytest.approx(1 / group_count, rel=0.08)


@pytest.mark.parametrize("groups", [[0], [3, 3, 3], [0, 1]])
def test_jackknife_replicates_are_never_empty(groups):
    assert all(map(len, Jackknife.from_groups(np.array(groups), 100).replicates))
