import numpy as np
import pytest

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.task import Task
from mtl_core.tasks.multiclass.calibration import (
    compute_calibration_error,
    compute_confidences,
    compute_coverage_curve,
    fit_temperature,
)
from mtl_core.tasks.scoring import calibrate_decoder


@pytest.mark.parametrize("true_temperature", [0.4, 1, 3])
def test_fit_temperature_recovers_true_temperature(true_temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(5000, 5)) * 2
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    logits *= true_temperature

    temperature = fit_temperature(logits, targets)

    assert temperature == pytest.approx(true_temperature, rel=0.05)
    confidences = compute_confidences(logits, {"temperature": temperature})
    assert compute_calibration_error(confidences, logits.argmax(axis=1) == targets) < 0.03


@pytest.mark.parametrize(
    ("row_count", "low", "high"), [(2, 0.7, 0.9), (80, 0.97, 0.99), (1000, 0.995, 0.9995)]
)
def test_confidence_without_errors_grows_with_row_count(row_count, low, high):
    targets = np.arange(row_count) % 5
    logits = np.log(0.9 * np.eye(5)[targets] + 0.02)
    calibration = {"temperature": fit_temperature(logits, targets)}
    assert low < compute_confidences(logits, calibration).mean() < high


@pytest.mark.parametrize(("margin", "expected"), [(0.01, 0.1), (-5, 10)])
def test_fit_temperature_stops_at_its_bounds(margin, expected):
    logits = np.tile([margin, 0.0], (5000, 1))
    assert fit_temperature(logits, np.zeros(5000, int)) == pytest.approx(expected, rel=0.01)


def test_fit_temperature_is_one_for_uniform_logits():
    assert fit_temperature(np.zeros((20, 3)), np.arange(20) % 3) == 1


def test_fit_temperature_ignores_a_class_that_is_ruled_out():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(50, 3)), rng.integers(3, size=50)
    logits[np.arange(50), targets] += 2
    with_ruled_out_class = np.column_stack([logits, np.full(50, -np.inf)])
    assert fit_temperature(with_ruled_out_class, targets) == fit_temperature(logits, targets)


def test_calibrate_decoder_keeps_temperature_one_without_usable_rows(make_targets):
    tasks = (Task("unlabeled", ("x", "y")), Task("unseen", ("x", "y")), Task("ruled out", ("x", "y")))
    decoder = Decoder(tasks, (HierarchyEdge(0, 2, (0, 0)),))
    calibrated = calibrate_decoder(decoder, np.eye(2, 6), make_targets([[-1, 2, 1], [-1, 3, 0]]))
    assert calibrated.calibrations == {"unseen": {"temperature": 1}, "ruled out": {"temperature": 1}}


def test_coverage_curve_has_one_point_for_tied_confidences():
    curve = compute_coverage_curve(np.array([0.6, 0.9, 0.6, 0.5]), np.array([True, True, False, False]))
    np.testing.assert_allclose(curve, [[0.25, 0.75, 1], [1, 2 / 3, 0.5]])
