import numpy as np
import pytest

from mtl_core.statistics.ood import fit_ood_detector
from tests.statistics.simulations import simulate_false_flags

WIDTH = 64


def sample_features(rng, row_count):
    """Sample features with a high variance along the first four axes, and a low one along the others."""
    return 5 + rng.standard_normal((row_count, WIDTH)) * np.where(np.arange(WIDTH) < 4, 4, 0.3)


def test_false_positive_rate_is_two_percent():
    rng, is_flagged = np.random.default_rng(0), []
    for _ in range(60):
        detector = fit_ood_detector(sample_features(rng, 100), sample_features(rng, 99), np.arange(99))
        is_flagged.append(detector.compute_scores(sample_features(rng, 300)) > 1)
    assert np.mean(is_flagged) == pytest.approx(0.02, abs=0.006)


@pytest.mark.parametrize(("group_size", "is_trunk_frozen"), [(1, True), (4, True), (4, False)])
def test_false_positive_rate_holds_with_80_rows(group_size, is_trunk_frozen):
    rates = simulate_false_flags(80, group_size, is_trunk_frozen, repeats=60)
    assert 0.001 < rates.mean() <= 0.02
    assert np.quantile(rates, 0.9) < 0.05


def test_displacement_is_flagged_only_along_low_variance_axis():
    rng = np.random.default_rng(0)
    detector = fit_ood_detector(sample_features(rng, 300), sample_features(rng, 100), np.arange(100))
    high_variance_score, low_variance_score = detector.compute_scores(5 + 6 * np.eye(WIDTH)[[0, 9]])
    assert high_variance_score < 1 < low_variance_score


@pytest.mark.parametrize("row_count", [2, 9, 40, 400])
def test_detector_cannot_reconstruct_any_training_row(row_count):
    rng = np.random.default_rng(row_count)
    features = rng.standard_normal((row_count, 512)) + 5
    features[0] = rng.standard_normal(512)  # an outlier
    detector = fit_ood_detector(features, features[1:], np.arange(1, row_count))

    basis = np.column_stack([detector.mean, detector.principal_components])
    residuals = features.T - basis @ np.linalg.lstsq(basis, features.T)[0]
    relative_errors = np.linalg.norm(residuals, axis=0) / np.linalg.norm(features, axis=1)
    assert relative_errors[0] > 0.5
    assert relative_errors.min() > 0.1


def test_scores_are_finite_for_identical_training_rows():
    detector = fit_ood_detector(np.ones((30, 8)), np.ones((1, 8)), np.array([30]), np.arange(30))
    identical, different, zero = detector.compute_scores(np.array([np.ones(8), np.arange(8), np.zeros(8)]))
    assert identical <= 1 < min(different, zero) < np.inf
