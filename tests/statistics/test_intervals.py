import numpy as np
import pytest

from mtl_core.statistics.intervals import compute_accuracy_interval, compute_paired_gain

SIMULATION_COUNT = 200


def simulate_accuracy_coverage(accuracy, group_count, group_size, simulation_count=SIMULATION_COUNT):
    """Return how often the interval contains `accuracy`, with a correlation of 1/3 within each group."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(group_count), group_size)
    covered_count = 0
    for _ in range(simulation_count):
        group_accuracies = rng.beta(2 * accuracy, 2 * (1 - accuracy), group_count)
        low, high = compute_accuracy_interval(rng.random(len(groups)) < group_accuracies[groups], groups)
        covered_count += low <= accuracy <= high
    return covered_count / simulation_count


def simulate_gain_coverage(win_rate, loss_rate, group_count, group_size, simulation_count=SIMULATION_COUNT):
    """Return how often the interval contains the gain over two tasks, which agree on every second row."""
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(group_count), group_size)
    concentrations = 2 * np.array([win_rate, loss_rate, 1 - win_rate - loss_rate])
    covered_count = 0
    for _ in range(simulation_count):
        cumulative_rates = rng.dirichlet(concentrations, group_count).cumsum(axis=1)
        outcomes = (rng.random((len(groups), 2, 1)) > cumulative_rates[groups, None]).sum(axis=2)
        outcomes[::2, 1] = outcomes[::2, 0]
        low, high = compute_paired_gain((outcomes == 0).astype(float) - (outcomes == 1), groups).interval
        covered_count += low <= win_rate - loss_rate <= high
    return covered_count / simulation_count


def compute_gain_from_counts(win_count, loss_count, group_size=1):
    """Compute the gain on 200 rows, of which the first are wins and the last are losses."""
    rows = np.arange(200)
    differences = (rows < win_count).astype(float) - (rows >= 200 - loss_count)
    return compute_paired_gain(differences[:, None], rows // group_size)


def test_accuracy_interval_of_independent_rows_is_wilson_interval():
    assert compute_accuracy_interval(np.arange(80) < 69, np.arange(80)) == pytest.approx(
        (0.7703, 0.9215), abs=1e-4
    )


def test_accuracy_interval_is_not_narrowed_by_duplicate_rows():
    is_correct = np.arange(40) < 30
    with_duplicates = compute_accuracy_interval(np.repeat(is_correct, 20), np.repeat(np.arange(40), 20))
    assert with_duplicates == pytest.approx(compute_accuracy_interval(is_correct, np.arange(40)), abs=0.015)


@pytest.mark.parametrize(
    ("group_size", "min_low", "max_low"), [(1, 0.96, 0.97), (10, 0.7, 0.8), (100, 0, 0.2)]
)
def test_accuracy_interval_without_errors_widens_with_group_size(group_size, min_low, max_low):
    low, high = compute_accuracy_interval(np.ones(100, bool), np.arange(100) // group_size)
    assert min_low < low < max_low
    assert high == 1


@pytest.mark.parametrize(
    ("accuracy", "group_count", "group_size"), [(0.9, 80, 1), (0.9, 20, 10), (0.98, 20, 10)]
)
def test_accuracy_interval_has_nominal_coverage(accuracy, group_count, group_size):
    assert 0.92 <= simulate_accuracy_coverage(accuracy, group_count, group_size) < 1


@pytest.mark.parametrize(
    ("win_rate", "loss_rate", "group_count", "group_size"), [(0.02, 0.02, 300, 1), (0.1, 0.04, 20, 10)]
)
def test_gain_interval_has_nominal_coverage(win_rate, loss_rate, group_count, group_size):
    assert 0.92 <= simulate_gain_coverage(win_rate, loss_rate, group_count, group_size) < 1


@pytest.mark.parametrize(
    ("win_count", "loss_count", "is_significant"),
    [(0, 0, False), (5, 0, False), (6, 0, True), (0, 6, True), (7, 1, False), (8, 1, True), (30, 20, False)],
)
def test_gain_significance_matches_exact_sign_test(win_count, loss_count, is_significant):
    result = compute_gain_from_counts(win_count, loss_count)
    assert (result.better, result.worse, result.within_noise) == (win_count, loss_count, not is_significant)
    assert result.interval[0] < result.value < result.interval[1]
    assert result.value == pytest.approx((win_count - loss_count) / 200)


def test_gain_within_two_groups_is_not_significant():
    assert not compute_gain_from_counts(20, 0).within_noise
    assert compute_gain_from_counts(20, 0, group_size=10).within_noise


def test_gain_weights_tasks_equally_and_skips_missing_labels():
    differences = np.full((5, 3), np.nan)
    differences[:4, 0], differences[0, 1] = [0, 1, 0, 0], 1
    assert compute_paired_gain(differences, np.arange(5)).value == pytest.approx((0.25 + 1) / 2)


def test_gain_without_labels_has_widest_interval():
    result = compute_paired_gain(np.full((5, 2), np.nan), np.arange(5))
    assert (result.value, result.interval, result.within_noise) == (0, (-1, 1), True)
