"""Risk-coverage curves, in simulations where the true accuracy above each threshold is known."""

import re

import numpy as np
import pytest

from mtl_core.inference.selective_prediction import RiskCoverageCurve
from mtl_core.tasks.risk_coverage import compute_accuracy_bounds, fit_risk_coverage_curve
from tests.statistics.simulations import simulate_bound_failures

SIMULATION_COUNT = 500
MAX_VIOLATIONS = 0.12 * SIMULATION_COUNT
TARGET_ACCURACY = 0.95
# The probability of a correct prediction, given a confidence that is uniform between 0 and 1.
ACCURACY_FUNCTIONS = {
    "monotonic": lambda confidence: 1 - 0.5 * (1 - confidence) ** 3,
    "noisy labels": lambda confidence: 0.975 - 0.2 * (1 - confidence) ** 2,
    "just below target": lambda confidence: np.full_like(confidence, 0.949),
    "overconfident": lambda confidence: np.where(confidence > 0.9, 0.75, 0.97),
}


def is_target_violated(curve, accuracy_function=ACCURACY_FUNCTIONS["just below target"]):
    """Return whether the predictions that `curve` accepts have a true accuracy below the target."""
    threshold = curve.get_threshold(TARGET_ACCURACY)
    if threshold >= 1:
        return False
    return accuracy_function(np.linspace(max(threshold, 0), 1, 2001)).mean() < TARGET_ACCURACY


def simulate_curve(rng, accuracy_function, row_count):
    confidences = rng.random(row_count)
    is_correct = rng.random(row_count) < accuracy_function(confidences)
    return fit_risk_coverage_curve(confidences, is_correct, np.arange(row_count))


@pytest.mark.parametrize("row_count", [90, 900])
@pytest.mark.parametrize("accuracy_function", ACCURACY_FUNCTIONS.values(), ids=ACCURACY_FUNCTIONS)
def test_target_accuracy_is_rarely_violated(accuracy_function, row_count):
    rng = np.random.default_rng(0)
    curves = (simulate_curve(rng, accuracy_function, row_count) for _ in range(SIMULATION_COUNT))
    assert sum(is_target_violated(curve, accuracy_function) for curve in curves) <= MAX_VIOLATIONS


def test_bounds_hold_for_correlated_rows_only_with_their_groups():
    rng, grouped_violations, ungrouped_violations = np.random.default_rng(0), 0, 0
    for _ in range(SIMULATION_COUNT):
        groups = np.arange(100).repeat(rng.integers(1, 12, 100))
        confidences, is_correct = rng.random(100)[groups], (rng.random(100) < 0.949)[groups]
        grouped_violations += is_target_violated(fit_risk_coverage_curve(confidences, is_correct, groups))
        ungrouped_violations += is_target_violated(
            fit_risk_coverage_curve(confidences, is_correct, np.arange(len(groups)))
        )
    assert grouped_violations <= MAX_VIOLATIONS < ungrouped_violations


def test_bounds_hold_after_model_selection_only_with_stricter_level():
    """The best of 30 equally accurate models is selected. Two of them differ on about a third of the rows."""
    rng, groups, strict_violations, default_violations = np.random.default_rng(0), np.arange(300), 0, 0
    for _ in range(SIMULATION_COUNT):
        is_independent = rng.random((30, 300)) < 1 / 6
        is_correct = np.where(is_independent, rng.random((30, 300)), rng.random(300)) < 0.949
        selected, confidences = is_correct[is_correct.sum(axis=1).argmax()], rng.random(300)
        strict_violations += is_target_violated(fit_risk_coverage_curve(confidences, selected, groups, True))
        default_violations += is_target_violated(
            fit_risk_coverage_curve(confidences, selected, groups, False)
        )
    assert strict_violations <= MAX_VIOLATIONS < default_violations


@pytest.fixture(scope="module")
def large_sample_curve():
    return simulate_curve(np.random.default_rng(0), ACCURACY_FUNCTIONS["monotonic"], 100_000)


def test_large_sample_has_near_optimal_coverage(large_sample_curve):
    assert 1 - large_sample_curve.get_threshold(TARGET_ACCURACY) == pytest.approx(0.4 ** (1 / 3), abs=0.04)


def test_threshold_is_monotonic_in_target_accuracy(large_sample_curve):
    thresholds = [large_sample_curve.get_threshold(target) for target in np.linspace(0.5, 0.9999, 200)]
    assert thresholds == sorted(thresholds)
    assert thresholds[0] < 0


def test_threshold_count_is_bounded(large_sample_curve):
    assert len(large_sample_curve.thresholds) <= 300


@pytest.mark.parametrize("target", [0.9, 0.95, 0.99])
@pytest.mark.parametrize("is_selection_data", [False, True])
def test_sample_size_in_note_suffices_for_target(target, is_selection_data):
    def fit_without_errors(row_count):
        confidences, is_correct = np.linspace(0.5, 1, row_count), np.ones(row_count, bool)
        return fit_risk_coverage_curve(confidences, is_correct, np.arange(row_count), is_selection_data)

    assert fit_without_errors(20).get_threshold(target) == np.inf
    sample_size = 20 + int(
        re.search(r"(\d+) more", fit_without_errors(20).describe_target_accuracy("t", target))[1]
    )
    assert fit_without_errors(sample_size).get_threshold(target) < 0.5
    assert fit_without_errors(sample_size // 3).get_threshold(target) == np.inf
    assert bool(fit_without_errors(sample_size).describe_target_accuracy("t", target)) == is_selection_data


def test_note_gives_best_accuracy_if_target_is_unreachable():
    curve = fit_risk_coverage_curve(np.zeros(500), np.arange(500) % 5 > 0, np.arange(500))
    assert "80.0%" in curve.describe_target_accuracy("t", TARGET_ACCURACY)


def test_accuracy_bounds_hold_for_all_thresholds_together():
    assert 0.01 < simulate_bound_failures(lambda confidence: confidence, 2000, repeats=300) <= 0.1


def test_accuracy_bound_uses_groups_at_or_above_its_threshold():
    confidences = np.repeat([0.9, 0.6], 40)
    bounds = compute_accuracy_bounds(confidences, confidences > 0.6, np.arange(80) // 4)
    assert bounds[0.9] == pytest.approx((0.1 / 7) ** (1 / 10))
    assert bounds[0] == bounds[0.5] < 0.5
    assert bounds[0.95] is None


def test_curve_without_rows_asks_for_test_split():
    curve = fit_risk_coverage_curve(np.zeros(0), np.zeros(0, bool), np.arange(0))
    assert curve == RiskCoverageCurve()
    assert "no held-out image" in curve.describe_target_accuracy("t", TARGET_ACCURACY)
