import numpy as np
import pytest

from mtl_core.tasks.regression.intervals import compute_mae_interval, compute_r2_interval
from mtl_core.tasks.regression.target_transform import fit_target_transform
from tests.statistics.simulations import simulate_regression


@pytest.mark.parametrize(
    ("compute_interval", "min_row_count"), [(compute_mae_interval, 50), (compute_r2_interval, 80)]
)
def test_interval_needs_minimum_row_and_group_counts(compute_interval, min_row_count):
    def has_interval(row_count, group_count):
        targets, groups = np.arange(row_count, dtype=float), np.arange(row_count) % group_count
        return compute_interval(targets + 1, targets, groups, fit_target_transform(targets)) is not None

    assert has_interval(min_row_count, 5)
    assert not has_interval(min_row_count - 1, min_row_count)
    assert not has_interval(200, 4)
    assert not has_interval(200, 1)


@pytest.mark.parametrize("wrong_count", [0, 1, 60])
def test_mae_interval_is_finite_and_contains_mae(wrong_count):
    rows = np.arange(60)
    low, high = compute_mae_interval(
        rows + (rows < wrong_count), 1.0 * rows, rows, fit_target_transform(1.0 * rows)
    )
    assert 0 <= low <= wrong_count / 60 <= high < np.inf


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "row_count", "train_count"), [("1% outliers", 50, None), ("log-normal", 200, 50)]
)
def test_mae_interval_covers_heavy_tailed_errors(distribution, row_count, train_count):
    assert simulate_regression(distribution, row_count, train_count=train_count)["mae"][0] >= 0.92
