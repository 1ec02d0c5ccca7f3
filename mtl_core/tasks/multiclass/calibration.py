"""Temperature scaling, and measures of calibration."""

import math

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.postprocessing.multiclass import compute_probabilities
from mtl_core.inference.task import Calibration, Floats, Indices, Mask

_LOG_TEMPERATURE_BOUNDS = (math.log(0.1), math.log(10.0))
_LOG_TEMPERATURE_TOLERANCE = 1e-6
_BIN_COUNT = 10


def fit_temperature(logits: Floats, targets: Indices) -> float:
    """Fit the temperature to n rows by minimizing NLL, with label smoothing 1 / (n + 2).

    Without errors, the unsmoothed minimum is at temperature 0, where every confidence is 1. So, as in Platt
    scaling, each target gives 1 / (n + 2) of its mass to the strongest other class. Returns 1 if no row's
    loss depends on the temperature.
    """
    margins = logits - logits.max(axis=1, keepdims=True)
    rows = np.flatnonzero(targets < margins.shape[1])
    # A class that a hierarchy rules out has probability 0 at every temperature.
    rows = rows[np.isfinite(margins[rows, targets[rows]])]
    margins, row_count = margins[rows].astype(np.float64), len(rows)
    feasible_margins = margins[:, np.isfinite(margins).all(axis=0)]
    if not feasible_margins.any():
        return 1.0

    is_target = targets[rows, None] == np.arange(margins.shape[1])
    competitor_margins = np.where(is_target, -np.inf, margins).max(axis=1)
    smoothing = 1 / (row_count + 2)
    target_margin = np.mean((1 - smoothing) * margins[is_target] + smoothing * competitor_margins)

    def compute_nll(log_temperature: float) -> float:
        inverse_temperature = math.exp(-log_temperature)
        log_partition = np.log(np.exp(inverse_temperature * feasible_margins).sum(axis=1))
        return float(log_partition.mean() - inverse_temperature * target_margin)

    # The loss is convex in the inverse temperature, so the local minimum is the global one.
    result = scipy.optimize.minimize_scalar(
        compute_nll, bounds=_LOG_TEMPERATURE_BOUNDS, options={"xatol": _LOG_TEMPERATURE_TOLERANCE}
    )
    # An estimate from few rows is noisy, so it is shrunk towards temperature 1.
    return math.exp(result.x * row_count / (row_count + 2))


def compute_confidences(logits: Floats, calibration: Calibration) -> Floats:
    """Compute the calibrated probability of each row's predicted class."""
    return np.asarray(compute_probabilities(logits, calibration).max(axis=1))


def compute_reliability_curve(confidences: Floats, is_correct: Mask) -> tuple[Floats, Floats, Indices]:
    """Compute the mean confidence, the accuracy and the row count of each non-empty bin of width 0.1."""
    bins = np.minimum((confidences * _BIN_COUNT).astype(np.int64), _BIN_COUNT - 1)
    is_occupied = np.bincount(bins) > 0
    row_counts = np.bincount(bins)[is_occupied]
    mean_confidences = np.bincount(bins, confidences)[is_occupied] / row_counts
    accuracies = np.bincount(bins, is_correct)[is_occupied] / row_counts
    return mean_confidences, accuracies, row_counts


def compute_calibration_error(confidences: Floats, is_correct: Mask) -> float:
    """Compute the expected calibration error (ECE): the mean gap between confidence and accuracy."""
    mean_confidences, accuracies, row_counts = compute_reliability_curve(confidences, is_correct)
    return float(np.average(np.abs(mean_confidences - accuracies), weights=row_counts))


def compute_coverage_curve(confidences: Floats, is_correct: Mask) -> tuple[Floats, Floats]:
    """Compute the coverage and the accuracy of the rows at or above each distinct confidence, descending."""
    _, ranks, tie_counts = np.unique(-confidences, return_inverse=True, return_counts=True)
    covered_counts = tie_counts.cumsum()
    return covered_counts / len(is_correct), np.bincount(ranks, is_correct).cumsum() / covered_counts
