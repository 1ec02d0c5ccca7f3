"""Normalized split conformal prediction intervals, whose width is a smooth function of the prediction."""

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Calibration, Floats

_COVERAGE = 0.9
_MIN_ROWS_FOR_SCALES = 20
_KNOT_QUANTILES = (0.02, 0.25, 0.5, 0.75, 0.98)
# Prior standard deviations of the first and second differences of the log scale, from knot to knot.
_SLOPE_DEVIATION, _CURVATURE_DEVIATION = 0.6, 0.25
_MAX_RELATIVE_ERROR = (
    4.0  # times the scale. A larger error counts as this large, so that outliers can't bend it.
)
_ITERATIONS = 30


def fit_prediction_intervals(predictions: Floats, errors: Floats) -> Calibration:
    """Fit 90% intervals to standardized `predictions` and their absolute `errors`.

    The half-width is `radius` times the interpolation of `scales` between `knots`. A new normalized error is
    below the k-th smallest of n with probability k / (n + 1). If even k = n gives too little coverage, the
    errors are assumed to be normal.
    """
    if len(errors) + 1 < 1 / (1 - _COVERAGE) - 1e-9:
        t_quantile = scipy.special.stdtrit(len(errors), (1 + _COVERAGE) / 2)
        return {"radius": float(t_quantile * np.sqrt(np.mean(errors**2)))}
    knots, shape = np.unique(np.quantile(predictions, _KNOT_QUANTILES).round(4)), {}
    if len(errors) >= _MIN_ROWS_FOR_SCALES and len(knots) > 1 and np.median(errors) > 0:
        scales, leave_one_out_scales = _fit_scales(predictions, errors / np.median(errors), knots)
        errors, shape = errors / leave_one_out_scales, {"knots": knots.tolist(), "scales": scales.tolist()}
    return {"radius": float(np.quantile(errors, _COVERAGE, method="weibull")), **shape}


def _fit_scales(predictions: Floats, errors: Floats, knots: Floats) -> tuple[Floats, Floats]:
    """Return the scale at each knot, and that of each row if it had been left out of the fit.

    It is a penalized gamma regression with a log link, by Fisher scoring. A row would pull its own scale
    towards its error, and the intervals would be too narrow.
    """
    identity = np.eye(len(knots))
    design = np.column_stack([np.interp(predictions, knots, column) for column in identity])
    differences = np.vstack(
        [np.diff(identity, axis=0) / _SLOPE_DEVIATION, np.diff(identity, 2, axis=0) / _CURVATURE_DEVIATION]
    )
    penalty = differences.T @ differences
    covariance, log_scales = np.linalg.inv(design.T @ design + penalty), np.zeros(len(knots))
    for _ in range(_ITERATIONS):
        residuals = np.minimum(errors / np.exp(design @ log_scales), _MAX_RELATIVE_ERROR) - 1
        log_scales += covariance @ (design.T @ residuals - penalty @ log_scales)
    leverages = ((design @ covariance) * design).sum(axis=1)
    scales = np.exp(log_scales)
    return scales, design @ scales * np.exp(-residuals * leverages / (1 - leverages))
