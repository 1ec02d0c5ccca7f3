"""Report data for a regression task: predictions against targets, and the errors by target range."""

from dataclasses import dataclass, replace

import numpy as np

from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.runtime.chart_layout import Chart, Series, build_linear_axis, build_log_axis
from mtl_core.runtime.formatting import format_significant_digits

_MAX_SCATTER_POINTS = 400
_MAX_RANGES = 5
_MIN_LOG_AXIS_RATIO = 30  # of the largest value to the smallest


@dataclass(frozen=True, kw_only=True)
class RangeMetrics:
    name: str
    image_count: int
    mae: float
    bias: float  # the median of prediction minus target
    coverage: float  # of the prediction intervals


@dataclass(frozen=True)
class RegressionDetails:
    chart: Chart
    ranges: list[RangeMetrics]  # in ascending order of the targets


def build_regression_details(predictions: Floats, targets: Floats, is_covered: Mask) -> RegressionDetails:
    """Build the report data. `is_covered` marks the targets that lie inside their prediction intervals."""
    residuals = predictions - targets
    ranges = [
        RangeMetrics(
            name=name,
            image_count=int(mask.sum()),
            mae=float(np.abs(residuals[mask]).mean()),
            bias=float(np.median(residuals[mask])),
            coverage=float(is_covered[mask].mean()),
        )
        for name, mask in split_into_ranges(targets).items()
    ]
    return RegressionDetails(_build_scatter_chart(predictions, targets, is_covered), ranges)


def split_into_ranges(values: Floats) -> dict[str, Mask]:
    """Return the mask of each quantile range of `values`, by the range's display name."""
    bins = assign_quantile_bins(values, _MAX_RANGES)
    masks = {}
    for mask in (bins == index for index in np.unique(bins)):
        low, high = (
            format_significant_digits(float(values[mask].min()), 12),
            format_significant_digits(float(values[mask].max()), 12),
        )
        masks[low if low == high else f"{low} to {high}"] = mask
    return masks


def assign_quantile_bins(values: Floats, bin_count: int) -> Indices:
    """Assign values to bins of about equal size. Equal values share a bin, so a bin may stay empty."""
    return np.searchsorted(np.sort(values), values) * bin_count // max(len(values), 1)


def _build_scatter_chart(predictions: Floats, targets: Floats, is_covered: Mask) -> Chart:
    sample = np.random.default_rng(0).permutation(len(targets))[:_MAX_SCATTER_POINTS]
    values = [*targets[sample].tolist(), *predictions[sample].tolist()]
    axis = (
        build_log_axis(values)
        if 0 < _MIN_LOG_AXIS_RATIO * min(values) < max(values)
        else build_linear_axis(values)
    )
    axis = replace(axis, ticks=[(tick, format_significant_digits(tick)) for tick, _ in axis.ticks])
    series = [Series("guide", [(axis.low, axis.low, ""), (axis.high, axis.high, "")], line=True)]
    for style, rows in (("val", sample[is_covered[sample]]), ("train", sample[~is_covered[sample]])):
        markers = [
            (
                target,
                prediction,
                f"{format_significant_digits(target, 12)} answered as "
                f"{format_significant_digits(prediction)}",
            )
            for target, prediction in zip(targets[rows].tolist(), predictions[rows].tolist(), strict=True)
        ]
        series.append(Series(style, markers, radii=[2.5] * len(markers)))
    return Chart("Answer by true value", "true value", axis, axis, series)
