"""Confidence intervals of the MAE and of R².

A few rare rows decide both if the targets are skewed, and a bootstrap can't draw a row that the sample lacks.
So each bound is computed with a pseudo-group: an extreme row, as large as the training targets allow.
"""

import numpy as np

from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.inference.task import Floats, Indices
from mtl_core.statistics.intervals import compute_log_scale_interval

# A smaller sample and a training split of 70 / 15 times its size both lack an outlier that occurs in 1% of
# the rows over 5% of the time. No interval can allow for one of unknown size.
_MIN_ROW_COUNT = 50
# R² gets an interval mainly from samples without such an outlier, so it needs more rows for equal coverage.
_MIN_R2_ROW_COUNT = 80
# With fewer groups, Student's t of the logarithm spans orders of magnitude.
_MIN_GROUP_COUNT = 5
# The weight of the MAE's pseudo-group, as in the Jeffreys prior. R² sums squares, and needs a whole group.
_MAE_PSEUDO_COUNT = 0.5
# A heavy tail multiplies the MAE's extreme error, by the ratio of the largest error to the one of this rank.
_TAIL_RANK, _MAX_TAIL_FACTOR = 10, 8.0
# A skewed target may exceed the training range: up to this standard score, and this multiple of the range.
_EXTREME_STANDARD_SCORE = 4.0
_MAX_RANGE_FACTOR = 2.0


def compute_r2(predictions: Floats, targets: Floats) -> float:
    """Compute R². For constant targets it is 1 without errors, and otherwise 0."""
    if not np.ptp(targets):
        return float((predictions == targets).all())
    return float(1 - np.mean((predictions - targets) ** 2) / targets.var())


def compute_mae_interval(
    predictions: Floats, targets: Floats, groups: Indices, transform: TargetTransform
) -> tuple[float, float] | None:
    """Compute the 95% interval of the MAE, or None if there are too few rows or `groups`."""
    if not _has_enough_data(groups, _MIN_ROW_COUNT):
        return None
    ends, errors = np.array([transform.minimum, transform.maximum]), np.abs(predictions - targets)
    tail_ratio = errors.max() / max(
        np.partition(errors, -_TAIL_RANK)[-_TAIL_RANK], 1e-300 + errors.max() / 100
    )
    tail_factor = np.clip(1.5 * (tail_ratio - 1), 1, _MAX_TAIL_FACTOR)
    extreme_error = tail_factor * _estimate_extreme_error(predictions, targets, transform, ends)
    pseudo_rows = _MAE_PSEUDO_COUNT * np.array([[0, 1], [extreme_error, 1]])
    return _compute_ratio_interval(errors, np.ones(len(targets)), groups, pseudo_rows)


def compute_r2_interval(
    predictions: Floats, targets: Floats, groups: Indices, transform: TargetTransform
) -> tuple[float, float] | None:
    """Compute the 95% interval of R², or None if rows or `groups` are few, or one extreme outweighs them."""
    if not _has_enough_data(groups, _MIN_R2_ROW_COUNT):
        return None
    ends = np.array([transform.minimum, transform.maximum])
    if transform.linear_width:  # The long tail is on the side of `center`.
        tail = transform.invert(np.copysign([_EXTREME_STANDARD_SCORE], transform.center))
        tail = tail.clip(
            ends[1] - _MAX_RANGE_FACTOR * np.ptp(ends), ends[0] + _MAX_RANGE_FACTOR * np.ptp(ends)
        )
        ends = np.array([min(ends[0], *tail), max(ends[1], *tail)])
    squared_deviations, extreme_square = (targets - targets.mean()) ** 2, np.max((ends - targets.mean()) ** 2)
    if not np.ptp(targets) or extreme_square > squared_deviations.sum():
        return None
    extreme_error = _estimate_extreme_error(predictions, targets, transform, ends)
    pseudo_rows = np.array([[0, extreme_square], [extreme_error**2, squared_deviations.mean()]])
    low, high = _compute_ratio_interval((predictions - targets) ** 2, squared_deviations, groups, pseudo_rows)
    return 1 - high, 1 - low


def _has_enough_data(groups: Indices, min_row_count: int) -> bool:
    return len(groups) >= min_row_count and len(np.unique(groups)) >= _MIN_GROUP_COUNT


def _estimate_extreme_error(
    predictions: Floats, targets: Floats, transform: TargetTransform, ends: Floats
) -> float:
    """Estimate the error of a row that is too rare to be in the sample.

    It is the largest of the observed errors, the distances from the predictions to the targets' two `ends`,
    and the errors that the largest standardized residual would cause there.
    """
    residual = np.abs(transform.apply(predictions) - transform.apply(targets)).max()
    end_predictions = transform.invert(transform.apply(ends) + np.array([residual, -residual]))
    end_predictions = end_predictions.clip(predictions.min(), predictions.max())
    return float(max(np.abs(predictions - targets).max(), np.abs(end_predictions - ends).max()))


def _compute_ratio_interval(
    numerators: Floats, denominators: Floats, groups: Indices, pseudo_rows: Floats
) -> tuple[float, float]:
    """Compute the interval of a ratio of sums.

    `pseudo_rows` holds a (numerator, denominator) pair for each bound. It fills one group of the mean size.
    """
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sums = np.column_stack(
        [np.bincount(group_indices, values) for values in (numerators, denominators)]
    )

    def compute_interval(pseudo_row: Floats) -> tuple[float, float]:
        sums = np.vstack([group_sums, pseudo_row * len(groups) / len(group_sums)])
        return compute_log_scale_interval(
            lambda weights: (weights @ sums[:, 0]) / (weights @ sums[:, 1]), np.arange(len(sums))
        )

    (low, _), (_, high) = map(compute_interval, pseudo_rows)
    estimate = float(numerators.sum() / denominators.sum())
    return min(low, estimate), max(high, estimate)
