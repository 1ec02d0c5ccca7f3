"""Multilabel metrics, from (rows, tags) arrays.

For the bootstrap, a metric takes (draws, rows) `weights` and returns (draws,) values.
"""

import numpy as np

from mtl_core.inference.task import Floats, Mask


def compute_average_precision(scores: Floats, targets: Mask, weights: Floats) -> Floats:
    """Compute the average precision of one tag, from (rows,) arrays with at least one positive target.

    Rows with equal scores share one threshold.
    """
    order = np.argsort(-scores, kind="stable")
    sort_keys, positive_ranks = -scores[order], np.flatnonzero(targets[order])
    tie_ends = np.searchsorted(sort_keys, sort_keys[positive_ranks], side="right") - 1
    positive_weights = weights[:, order[positive_ranks]]
    last_positives = np.searchsorted(positive_ranks, tie_ends, side="right") - 1
    true_positives = positive_weights.cumsum(axis=1)[:, last_positives]
    precisions = true_positives / weights[:, order].cumsum(axis=1)[:, tie_ends]
    return np.asarray((positive_weights * precisions).sum(axis=1) / positive_weights.sum(axis=1))


def compute_mean_average_precision(scores: Floats, targets: Mask, weights: Floats) -> Floats:
    """Compute the mAP over the tags that occur in `targets`, or 0 if none does."""
    tags = np.flatnonzero(targets.any(axis=0))
    if not len(tags):
        return np.zeros(len(weights))
    average_precisions = [compute_average_precision(scores[:, tag], targets[:, tag], weights) for tag in tags]
    return np.asarray(np.mean(average_precisions, axis=0))


def compute_micro_f1(predictions: Mask, targets: Mask, weights: Floats) -> Floats:
    """Compute the F1 of all tags pooled, or 0 if no tag occurs or is predicted."""
    true_positives = weights @ (predictions & targets).sum(axis=1)
    totals = weights @ (predictions.sum(axis=1) + targets.sum(axis=1))
    return np.asarray(2 * true_positives / np.where(totals > 0, totals, 1))


def compute_macro_f1(predictions: Mask, targets: Mask, weights: Floats) -> Floats:
    """Compute the mean F1 of the tags that occur or are predicted, or 0 if there is none."""
    is_present = (predictions | targets).any(axis=0)
    if not is_present.any():
        return np.zeros(len(weights))
    predictions, targets = predictions[:, is_present], targets[:, is_present]
    true_positives = weights @ (predictions & targets)
    return np.asarray(np.mean(2 * true_positives / (weights @ predictions + weights @ targets), axis=1))


def compute_chance_map(targets: Mask) -> float:
    """Compute the expected mAP of a random ranking. It is slightly above the mean prevalence of the tags."""
    row_count, support = len(targets), targets.sum(axis=0)
    if row_count == 1 or not support.any():
        return float(support.any())
    support = support[support > 0]
    harmonic_number = (1 / np.arange(1, row_count + 1)).sum()
    return float(np.mean(support - 1 + (row_count - support) * harmonic_number / row_count) / (row_count - 1))
