import numpy as np
import pytest

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.tasks.regression import Regression
from mtl_core.tasks.scoring import (
    align_outputs,
    calibrate_decoder,
    compute_gain,
    compute_validation_score,
    is_better_than_chance,
)
from tests.statistics.simulations import simulate_regression

REGRESSION = Regression()
METRICS = {"x": "accuracy"}  # Regression ignores the `score` setting.
# Each maps a standard normal latent variable to targets.
DISTRIBUTIONS = {
    "normal": lambda latent, rng: 50 + 10 * latent,
    "right-skewed": lambda latent, rng: np.exp(5 + 1.5 * latent),
    "left-skewed": lambda latent, rng: -np.exp(latent),
    "outliers": lambda latent, rng: np.where(rng.random(len(latent)) < 0.03, 1e6, 50 + 10 * latent),
    "counts": lambda latent, rng: np.floor(np.exp(1.5 + latent)),
}


def to_cells(values):
    return list(map(repr, np.asarray(values, float).tolist()))


def make_task(training_values):
    return REGRESSION.create_task("x", to_cells(training_values))


def make_labeled_outputs(task, predictions, values, *, calibrated=False):
    decoder, targets = Decoder((task,)), [REGRESSION.build_targets(task, to_cells(values))]
    outputs = TargetTransform(*task.constants).apply(np.asarray(predictions, float))[:, None]
    return align_outputs(
        calibrate_decoder(decoder, outputs, targets) if calibrated else decoder, outputs, targets
    )


def simulate_interval_coverage(distribution, calibration_size, repeats):
    """Return the mean coverage of 200 new values by intervals calibrated on `calibration_size` rows."""
    rng, coverages = np.random.default_rng(0), []
    train, test, val = slice(200), slice(200, 400), slice(400, None)
    for _ in range(repeats):
        latent = rng.normal(size=400 + calibration_size)
        values = DISTRIBUTIONS[distribution](latent + 0.5 * rng.standard_t(5, len(latent)), rng)
        predictions = DISTRIBUTIONS[distribution.replace("outliers", "normal")](latent, rng)
        task = make_task(values[train])
        (val_outputs,) = make_labeled_outputs(task, predictions[val], values[val], calibrated=True)
        (test_outputs,) = make_labeled_outputs(task, predictions[test], values[test])
        served = Decoder((task,), (), {"x": val_outputs.calibration}).decode(test_outputs.outputs)
        low, high = served.x_low.to_numpy(), served.x_high.to_numpy()
        coverages.append(np.mean((low <= values[test]) & (values[test] <= high)))
    return np.mean(coverages)


@pytest.mark.parametrize(("calibration_size", "repeats"), [(4, 100), (15, 100), (200, 20)])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_prediction_interval_has_nominal_coverage(distribution, calibration_size, repeats):
    assert 0.86 < simulate_interval_coverage(distribution, calibration_size, repeats) < 0.94


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_encoded_targets_and_validation_score_are_unit_invariant(distribution):
    rng = np.random.default_rng(0)
    values, predictions = DISTRIBUTIONS[distribution](rng.normal(size=400), rng).reshape(2, -1)
    results = []
    for unit in (1, 1e-6, 1e9):
        task = make_task(values * unit)
        validation = compute_validation_score(
            make_labeled_outputs(task, predictions * unit, values * unit), METRICS
        )
        results.append([validation.score, validation.loss, *REGRESSION.encode_targets(task, values * unit)])
    np.testing.assert_allclose(results[1:], results[:1] * 2, atol=1e-4)
    assert np.abs(np.quantile(results[0][2:], [0.1, 0.9])) == pytest.approx([1.3, 1.3], abs=0.5)


def test_nearly_constant_targets_are_encoded_finitely():
    values = np.array([5.0] * 99 + [6.0])
    encoded = REGRESSION.encode_targets(make_task(values), values)
    assert encoded[0] == 0 < encoded[-1] < np.inf


def test_skill_score_separates_models_despite_outlier():
    values = np.r_[np.arange(99.0), 1e9]
    task = make_task(values)
    better, worse = (make_labeled_outputs(task, np.arange(100.0) + bias, values) for bias in (2, 10))
    assert (
        compute_validation_score(better, METRICS).score > compute_validation_score(worse, METRICS).score + 0.2
    )


def test_models_far_below_baseline_are_still_ranked_and_compared():
    values = 50 + np.random.default_rng(0).normal(size=50)
    task = make_task(range(100))
    worse, better = (make_labeled_outputs(task, values + bias, values) for bias in (5, 3))
    assert (
        -np.inf
        < compute_validation_score(worse, METRICS).objective_value
        < compute_validation_score(better, METRICS).objective_value
        < -1
    )
    assert not is_better_than_chance(better, METRICS)
    difference = compute_gain(worse, better, np.arange(50))
    assert difference.interval[0] <= difference.value <= difference.interval[1] < -1


def test_predictions_of_non_negative_targets_are_non_negative():
    task = make_task([0] * 70 + [1, 2, 3] * 10)
    served = Decoder((task,)).decode(np.array([[-50.0], [0.0], [1e30]]))
    assert (list(served.x), served.x_low.min()) == ([0, 0, 3], 0)


@pytest.mark.parametrize("values", [[7.0], [0.0, 0.0], [1.0, 2.0]])
def test_scores_of_few_rows_are_finite(values):
    (labeled,) = make_labeled_outputs(make_task([0, 9]), np.full(len(values), 3), values, calibrated=True)
    scores = REGRESSION.compute_scores(labeled, np.zeros(len(values), int))
    assert np.isfinite([scores.mae, scores.r2, scores.median_mae, scores.coverage]).all()
    assert (scores.mae_interval, scores.r2_interval) == (None, None)
    assert scores.no_interval_reason


def test_skewed_targets_get_covering_mae_interval_and_no_r2_interval():
    results = simulate_regression("log-normal", 80, repeats=100)
    assert results["mae"][0] >= 0.92
    assert results["r2"][1] < 0.1


def test_intervals_of_normal_targets_are_narrow():
    values, noise = np.random.default_rng(0).normal(size=(2, 1000))
    (labeled,) = make_labeled_outputs(make_task(values[200:]), (values + 0.5 * noise)[:200], values[:200])
    scores = REGRESSION.compute_scores(labeled, np.arange(200))
    assert scores.mae_interval == pytest.approx((0.89 * scores.mae, 1.13 * scores.mae), rel=0.03)
    assert scores.r2 - 0.15 < scores.r2_interval[0] < scores.r2 < scores.r2_interval[1] < scores.r2 + 0.1
    assert scores.no_interval_reason is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "row_count", "group_size"), [("exponential", 500, 1), ("uniform", 200, 5)]
)
def test_mae_and_r2_intervals_cover_population_scores(distribution, row_count, group_size):
    for coverage, reported_fraction in simulate_regression(distribution, row_count, group_size).values():
        assert coverage >= 0.92
        assert reported_fraction > 0.5
