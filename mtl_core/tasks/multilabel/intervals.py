"""Confidence intervals of the means over tags: mAP and macro F1.

The bootstrap gives only their variance. Both omit the tags that a sample lacks. For a tag with few positives,
average precision is biased upward, and F1 downward.
"""

from functools import partial

import numpy as np

from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.runtime.formatting import format_count
from mtl_core.statistics.intervals import Statistic, compute_proportion_interval, evaluate_unweighted
from mtl_core.tasks.multilabel.metrics import compute_macro_f1, compute_mean_average_precision

_MAX_ABSENT_FRACTION = 0.5  # With more of the tags absent, an interval would span most of 0 to 1.
_MAX_F1_BIAS = 0.2  # divided by the support, by the delta method for F1 = 2 J / (1 + J) of the Jaccard index


def describe_missing_interval(targets: Mask, model_tag_count: int) -> str | None:
    """Return why a mean over the tags of `targets` has no interval, or None if it has one.

    The columns of `targets` after the first `model_tag_count` are tags that don't occur in training.
    """
    occurs = targets.any(axis=0)
    if unseen_count := int(occurs[model_tag_count:].sum()):
        return (
            f"mAP and macro F1 have no interval. These images have {format_count(unseen_count, 'tag')} not "
            "seen in training. More images would add more, and lower any mean over tags. Use F1."
        )
    if (occurring_count := int(occurs.sum())) < (1 - _MAX_ABSENT_FRACTION) * model_tag_count:
        return (
            f"mAP and macro F1 have no interval. These images have only {occurring_count:,} of the model's "
            f"{model_tag_count:,} tags. Use F1, or score more images."
        )
    return None


def compute_map_interval(scores: Floats, targets: Mask, groups: Indices) -> tuple[float, float]:
    """Compute the 95% interval of the mAP over all columns of `targets`, of which one must occur."""
    statistic = partial(compute_mean_average_precision, scores, targets)
    bias = evaluate_unweighted(statistic, len(targets)) - compute_out_of_group_map(scores, targets, groups)
    return _compute_macro_interval(statistic, targets, groups, upward_bias=max(bias, 0.0))


def compute_macro_f1_interval(predictions: Mask, targets: Mask, groups: Indices) -> tuple[float, float]:
    """Compute the 95% interval of the macro F1 over all columns of `targets`, of which one must occur."""
    occurs = targets.any(axis=0)
    statistic = partial(compute_macro_f1, predictions[:, occurs], targets[:, occurs])
    bias = float(np.mean(_MAX_F1_BIAS / targets[:, occurs].sum(axis=0)))
    return _compute_macro_interval(statistic, targets, groups, downward_bias=bias)


def _compute_macro_interval(
    statistic: Statistic, targets: Mask, groups: Indices, upward_bias: float = 0.0, downward_bias: float = 0.0
) -> tuple[float, float]:
    """Extend the interval of a mean over the tags that occur to all tags. An absent one may score 0 to 1."""
    support = targets.sum(axis=0)[targets.any(axis=0)]
    # A mean over tags has the variance of a proportion of this many trials. The rarest tags dominate it.
    sample_size = len(support) ** 2 / (1 / support).sum()
    low, high = compute_proportion_interval(statistic, groups, sample_size, targets.size)
    occurring_fraction = len(support) / targets.shape[1]
    low, high = max(low - upward_bias, 0.0), min(high + downward_bias, 1.0)
    return low * occurring_fraction, 1 - (1 - high) * occurring_fraction


def compute_out_of_group_map(scores: Floats, targets: Mask, groups: Indices) -> float:
    """Compute the mAP with each positive's own group excluded from its precision.

    A positive counts itself as a true positive, which is the upward bias of average precision. Its precision
    here is unbiased, except that it is taken as 1/2 if no other group scores as high.
    """
    group_offsets = np.unique(groups, return_inverse=True)[1] * len(groups)
    average_precisions = []
    for tag in np.flatnonzero(targets.any(axis=0)):
        ranks, is_positive = np.unique(-scores[:, tag], return_inverse=True)[1], targets[:, tag]
        true_positives, row_counts = (
            _count_higher_in_other_groups(ranks[rows], group_offsets[rows], is_positive[rows])
            for rows in (is_positive, slice(None))
        )
        precisions = np.where(row_counts > 0, true_positives / np.maximum(row_counts, 1), 0.5)
        average_precisions.append(precisions.mean())
    return float(np.mean(average_precisions))


def _count_higher_in_other_groups(ranks: Indices, group_offsets: Indices, is_query: Mask) -> Indices:
    """Count, for each row that `is_query`, the rows of other groups whose rank is at most its own."""
    keys = group_offsets + ranks
    sorted_keys = np.sort(keys)
    in_group_counts = np.searchsorted(sorted_keys, keys[is_query], side="right") - np.searchsorted(
        sorted_keys, group_offsets[is_query]
    )
    return np.asarray(np.searchsorted(np.sort(ranks), ranks[is_query], side="right") - in_group_counts)
