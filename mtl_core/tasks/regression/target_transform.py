"""Robust standardization of regression targets, whatever their unit, skew or outliers."""

import numpy as np

from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.inference.task import Floats

_SKEWNESS_TOLERANCE = 0.2
# Widths of the asinh transform's linear region, as fractions of the 5-95% range. The weakest comes first.
_RELATIVE_LINEAR_WIDTHS = 4.0 ** -np.arange(1, 9)
_NORMAL_RANGE = 3.29  # the 5-95% range of the standard normal distribution


def fit_target_transform(values: Floats) -> TargetTransform:
    """Fit the target transform to the 5th, 50th and 95th percentiles, which are robust to outliers.

    It is the weakest asinh transform whose skewness is within tolerance, or else the least skewed one.
    """
    quantiles = np.quantile(values, [0.05, 0.5, 0.95], method="nearest")
    low, median, high = quantiles.tolist()
    minimum, maximum = float(values.min()), float(values.max())
    if low == high:
        return TargetTransform(median, 0.0, 0.0, float(values.std()) or 1.0, minimum, maximum)
    origin = low if _compute_skewness(quantiles) > 0 else high
    linear_widths = [0.0]  # no asinh
    if low < median < high:  # No transform separates a median that is tied with an outer quantile.
        linear_widths += (_RELATIVE_LINEAR_WIDTHS * (high - low)).tolist()
    scale = min(
        (TargetTransform(origin, linear_width, 0.0, 1.0, minimum, maximum) for linear_width in linear_widths),
        key=lambda candidate: max(abs(_compute_skewness(candidate.apply(quantiles))), _SKEWNESS_TOLERANCE),
    )
    low, median, high = scale.apply(quantiles).tolist()
    return TargetTransform(origin, scale.linear_width, median, (high - low) / _NORMAL_RANGE, minimum, maximum)


def _compute_skewness(quantiles: Floats) -> float:
    """Compute the quantile skewness, between -1 and 1, from the lower quantile, median and upper quantile."""
    low, median, high = quantiles
    return float((high + low - 2 * median) / (high - low))
