"""Platt scaling and decision thresholds. The parameters of a rare tag are shrunk to those of all tags."""

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.postprocessing.multilabel import compute_log_odds
from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task

_SLOPE_BOUNDS = (0.05, 20.0)
_TAG_SHIFT_STD = 0.5  # the prior standard deviation of a tag's shift around the shared one, in log odds
_F1_PRIOR_SUPPORT = 30  # At this support, a tag's F1 and the micro F1 have equal weight in its threshold.
_CANDIDATE_THRESHOLDS = np.linspace(0.1, 0.5, 9)


def fit_platt_scaling(task: Task, outputs: Floats, targets: Mask) -> Calibration:
    """Fit one slope, and a shift for each tag, to (rows, tags) arrays, under Gaussian priors.

    Platt's smoothed targets keep the probabilities away from 0 and 1 when there are no errors.
    """
    positive_count = targets.sum()
    negative_count = targets.size - positive_count
    smoothed_targets = np.where(
        targets, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)
    )
    # The parameters are the log slope, the shared shift, and the deviation of each tag's shift from it.
    prior_precisions = np.array([1.0, 1.0, *np.full(targets.shape[1], _TAG_SHIFT_STD**-2)])

    def to_calibration(parameters: Floats) -> Calibration:
        return {"slope": float(np.exp(parameters[0])), "shifts": (parameters[1] + parameters[2:]).tolist()}

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        logits = compute_log_odds(task, outputs, to_calibration(parameters))
        softplus = np.logaddexp(0, logits)
        residuals = np.exp(logits - softplus) - smoothed_targets
        loss = (softplus - smoothed_targets * logits).sum() + prior_precisions @ parameters**2 / 2
        slope_gradient = np.exp(parameters[0]) * (residuals * outputs).sum()
        gradient = np.array([slope_gradient, residuals.sum(), *residuals.sum(axis=0)])
        return loss, gradient + prior_precisions * parameters

    result = scipy.optimize.minimize(
        compute_loss_and_gradient,
        np.zeros(len(prior_precisions)),
        jac=True,
        bounds=[np.log(_SLOPE_BOUNDS), *((None, None) for _ in prior_precisions[1:])],
        options={"maxiter": 60},
    )
    return to_calibration(result.x)


def fit_thresholds(probabilities: Floats, targets: Mask) -> Floats:
    """Return the (tags,) thresholds that maximize F1, from calibrated (rows, tags) `probabilities`.

    The optimal threshold is half of the optimal F1 (Lipton et al., 2014). From few rows, a tag's F1 has a
    much lower variance than its empirically best threshold.
    """

    def count_f1_terms(threshold: float) -> tuple[Indices, Indices]:
        predictions = probabilities >= threshold
        return 2 * (predictions & targets).sum(axis=0), predictions.sum(axis=0) + targets.sum(axis=0)

    numerators, denominators = max(
        map(count_f1_terms, _CANDIDATE_THRESHOLDS),
        key=lambda terms: int(terms[0].sum()) / max(int(terms[1].sum()), 1),
    )
    micro_f1 = (numerators.sum() + 1) / (denominators.sum() + 1)
    tag_f1 = (numerators + 2 * _F1_PRIOR_SUPPORT * micro_f1) / (denominators + 2 * _F1_PRIOR_SUPPORT)
    return np.asarray(np.maximum(tag_f1 / 2, _CANDIDATE_THRESHOLDS[0]))
