"""Risk-coverage curves: lower bounds on the accuracy of the most confident predictions, for any task type.

Each bound is a Clopper-Pearson bound. For one target accuracy, they hold simultaneously by fixed-sequence
testing: thresholds are tested in order of decreasing confidence until one fails. One early error would end
the sequence, so there are several starts, which split the significance level. A sequence that reaches the
next start passes its part of the level on (Wiens' fallback procedure).
"""

import math

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.postprocessing import get_confidences, get_postprocessor
from mtl_core.inference.selective_prediction import ACCEPT_ALL_THRESHOLD, RiskCoverageCurve
from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.tasks.base import LabeledOutputs

REPORTED_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)  # the rows of the report's confidence table

_ALPHA = 0.1
_ALPHA_AFTER_SELECTION = 0.02  # Rows that selected one model of many overestimate its accuracy.
_MAX_THRESHOLDS = 300
_MAX_STARTS = 5
_TYPICAL_TARGET = 0.95  # The first start is the sample size at which zero errors demonstrate this accuracy.


def fit_task_risk_coverage_curve(
    labeled: LabeledOutputs, groups: Indices, is_usable: Mask, used_for_selection: bool
) -> RiskCoverageCurve:
    """Fit the risk-coverage curve of one task on its usable rows.

    `groups` and `is_usable` cover all rows that the model was run on. A row is correct if its error severity
    is 0, as in the report's gallery.
    """
    return fit_risk_coverage_curve(*select_usable_rows(labeled, groups, is_usable), used_for_selection)


def select_usable_rows(
    labeled: LabeledOutputs, groups: Indices, is_usable: Mask
) -> tuple[Floats, Mask, Indices]:
    """Return the confidence, the correctness and the group of each labeled row that `is_usable`."""
    columns = get_postprocessor(labeled.task).build_columns(
        labeled.task, labeled.outputs, labeled.calibration, 0, False
    )
    is_correct, mask = labeled.task_type.compute_error_severity(labeled) == 0, is_usable[labeled.rows]
    return get_confidences(columns)[mask], is_correct[mask], groups[labeled.rows][mask]


def compute_accuracy_bounds(
    confidence: Floats, is_correct: Mask, groups: Indices, used_for_selection: bool = False
) -> dict[float, float | None]:
    """Bound the accuracy at or above each of `REPORTED_THRESHOLDS`. A bound is None if it would be 0.

    A curve's bounds hold only for one target accuracy at a time. These hold together (Bonferroni).
    """
    level = (_ALPHA_AFTER_SELECTION if used_for_selection else _ALPHA) / len(REPORTED_THRESHOLDS)
    bounds: dict[float, float | None] = dict.fromkeys(REPORTED_THRESHOLDS)
    for threshold in REPORTED_THRESHOLDS:
        if is_correct[is_accepted := confidence >= threshold].any():
            sample_size = _compute_effective_sample_sizes(groups[is_accepted])[-1]
            successes = is_correct[is_accepted].mean() * sample_size
            bounds[threshold] = float(scipy.special.betaincinv(successes, sample_size - successes + 1, level))
    return bounds


def fit_risk_coverage_curve(
    confidence: Floats, is_correct: Mask, groups: Indices, used_for_selection: bool = False
) -> RiskCoverageCurve:
    """Fit a risk-coverage curve to (rows,) arrays. Rows that selected the model get stricter bounds."""
    row_count = len(is_correct)
    if not row_count:
        return RiskCoverageCurve()
    order = np.argsort(-confidence, kind="stable")
    next_confidence = np.append(confidence[order][1:], ACCEPT_ALL_THRESHOLD)
    boundaries = np.flatnonzero(next_confidence < confidence[order])  # No threshold separates a tie.
    prefix_lengths = np.geomspace(1, row_count, _MAX_THRESHOLDS).round()
    last_indices = boundaries[np.unique(np.searchsorted(boundaries + 1, prefix_lengths))]
    accuracies = is_correct[order].cumsum()[last_indices] / (last_indices + 1)
    sample_sizes = _compute_effective_sample_sizes(groups[order])[last_indices]
    alpha = _ALPHA_AFTER_SELECTION if used_for_selection else _ALPHA
    return RiskCoverageCurve(
        thresholds=tuple(next_confidence[last_indices].tolist()),
        accuracy_bounds=tuple(_compute_lower_bounds(accuracies, sample_sizes, alpha).tolist()),
        accuracies=tuple(accuracies.tolist()),
        effective_sample_sizes=tuple(sample_sizes.tolist()),
        image_count=row_count,
        min_significance_level=alpha / _MAX_STARTS,
        used_for_selection=used_for_selection,
    )


def _compute_effective_sample_sizes(groups: Indices) -> Floats:
    """Compute Kish's effective sample size of each prefix, if the rows of a group are fully correlated."""
    order = np.argsort(groups, kind="stable")
    rank_in_group = np.empty(len(groups))
    rank_in_group[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return np.asarray(np.arange(1, len(groups) + 1) ** 2 / (2 * rank_in_group + 1).cumsum())


def _compute_lower_bounds(accuracies: Floats, sample_sizes: Floats, alpha: float) -> Floats:
    """Compute, for each threshold, the highest target accuracy at which some test sequence reaches it."""
    starts = _choose_starts(sample_sizes, alpha)
    successes = np.maximum(accuracies * sample_sizes, 1e-9)
    failures = sample_sizes - successes
    bounds = np.zeros(len(sample_sizes))
    for index, start in enumerate(starts):
        starts_passed = np.searchsorted(starts[index:], np.arange(start, len(sample_sizes)), side="right")
        levels = alpha * starts_passed / len(starts)
        pointwise_bounds = scipy.special.betaincinv(successes[start:], failures[start:] + 1, levels)
        bounds[start:] = np.maximum(bounds[start:], np.minimum.accumulate(pointwise_bounds))
    return bounds


def _choose_starts(sample_sizes: Floats, alpha: float) -> Indices:
    """Return the threshold indices at which test sequences start, spaced geometrically in sample size."""

    def compute_first_size(start_count: int) -> int:
        return math.ceil(math.log(alpha / start_count) / math.log(_TYPICAL_TARGET))

    total_size = sample_sizes[-1]
    start_count = int(np.clip(2 + np.log2(total_size / compute_first_size(2)), 1, _MAX_STARTS))
    start_sizes = np.geomspace(min(compute_first_size(start_count), total_size), total_size, start_count)
    return np.unique([*(np.argmax(sample_sizes >= size) for size in start_sizes[:-1]), len(sample_sizes) - 1])
