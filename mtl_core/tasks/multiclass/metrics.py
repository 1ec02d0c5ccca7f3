"""Multiclass metrics, on rows that all have a label.

A target index beyond the model's classes is a label that doesn't occur in training. It counts as an error.
"""

from collections.abc import Callable, Mapping

import numpy as np

from mtl_core.inference.task import Floats, Indices

_MAX_LOG_LOSS = 30.0  # A class that a hierarchy rules out has probability 0, and would make a mean infinite.


def count_by_class(predictions: Indices, targets: Indices) -> tuple[Indices, Indices, Indices]:
    """Count the true positives, the predictions and the support of each class."""
    class_count = max(predictions.max(), targets.max()) + 1
    return (
        np.bincount(predictions[predictions == targets], minlength=class_count),
        np.bincount(predictions, minlength=class_count),
        np.bincount(targets, minlength=class_count),
    )


def compute_accuracy(predictions: Indices, targets: Indices) -> float:
    """Compute the fraction of correct predictions."""
    return float(np.mean(predictions == targets))


def compute_balanced_accuracy(predictions: Indices, targets: Indices) -> float:
    """Compute the mean recall of the classes that occur in `targets`."""
    true_positives, _, support = count_by_class(predictions, targets)
    return float(np.mean(true_positives[support > 0] / support[support > 0]))


def compute_macro_f1(predictions: Indices, targets: Indices) -> float:
    """Compute the mean F1 of the classes that occur in `predictions` or `targets`."""
    true_positives, predicted_counts, support = count_by_class(predictions, targets)
    totals = predicted_counts + support
    return float(np.mean(2 * true_positives[totals > 0] / totals[totals > 0]))


def compute_log_loss(logits: Floats, targets: Indices, temperature: float) -> float:
    """Compute the mean NLL of the rows whose class the model has.

    Each row's loss is capped at `_MAX_LOG_LOSS`, which is also the result if there is no such row.
    """
    rows = np.flatnonzero(targets < logits.shape[1])
    if len(rows) == 0:
        return _MAX_LOG_LOSS
    margins = (logits[rows] - logits[rows].max(axis=1, keepdims=True)) / temperature
    losses = np.log(np.exp(margins).sum(axis=1)) - margins[np.arange(len(rows)), targets[rows]]
    return float(np.fmin(losses, _MAX_LOG_LOSS).mean(dtype=np.float64))


# By value of the `score` setting.
SELECTION_METRICS: Mapping[str, Callable[[Indices, Indices], float]] = {
    "accuracy": compute_accuracy,
    "balanced_accuracy": compute_balanced_accuracy,
    "macro_f1": compute_macro_f1,
}
