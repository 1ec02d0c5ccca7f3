"""The probe that scores a trunk without training: stacked kernel ridge regressions on pooled features."""

from collections.abc import Collection, Sequence

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.data.dataset import Dataset
from mtl_core.inference.task import Floats, Indices
from mtl_core.statistics.kernel_ridge import predict_leave_one_group_out
from mtl_core.tasks import get_task_type
from mtl_core.tasks.base import LabeledOutputs


def shuffle_rows(dataset: Dataset, balanced_tasks: Collection[str], seed: int) -> Indices:
    """Return the training and validation rows in a seeded order, of which each prefix is a sample.

    Rows with a rare label of one of `balanced_tasks` come sooner, or a sample would have too few of them.
    """
    is_eligible = dataset.splits != "test"
    is_eligible[list(dataset.augmented_rows)] = False
    rows = np.flatnonzero(is_eligible)
    weights = np.zeros(len(rows))
    for task, all_targets in zip(dataset.tasks, dataset.targets, strict=True):
        is_labeled = (targets := all_targets[rows]).is_labeled
        if task.name in balanced_tasks:
            weights[is_labeled] += get_task_type(task).compute_balancing_weights(targets.values[is_labeled])
        else:
            weights += is_labeled
    rows, weights = rows[weights > 0], weights[weights > 0]
    return rows[np.argsort(np.random.default_rng(seed).standard_exponential(len(rows)) / weights)]


def compute_probe_scores(feature_sets: Sequence[Floats], dataset: Dataset, rows: Indices) -> Floats:
    """Return the (rows, tasks) scores of leave-one-group-out predictions, and NaN where a label is missing.

    Each of the (rows, width) `feature_sets` has its own regression. Each task then weights their predictions,
    as an ensemble weights its tails.
    """
    row_scores = np.full((len(rows), len(dataset.tasks)), np.nan)
    standardized = [(features - features.mean(0)) / (features.std(0) + 1e-6) for features in feature_sets]
    is_labeled = np.array([targets.is_labeled[rows] for targets in dataset.targets])
    for mask in np.unique(is_labeled[is_labeled.any(axis=1)], axis=0):  # Tasks with equal masks share a fit.
        task_indices, labeled_rows = np.flatnonzero((is_labeled == mask).all(axis=1)), rows[mask]
        tasks = [(dataset.tasks[index], dataset.targets[index][labeled_rows]) for index in task_indices]
        encoded = [
            get_task_type(task).probe_head.encode_targets(task, targets.values) for task, targets in tasks
        ]
        predictions = np.stack(
            [
                _predict_held_out(features[mask], np.hstack(encoded), dataset.groups[labeled_rows])
                for features in standardized
            ],
            axis=2,
        )
        by_task = np.split(predictions, np.cumsum([values.shape[1] for values in encoded])[:-1], axis=1)
        for index, (task, targets), values, task_predictions in zip(
            task_indices, tasks, encoded, by_task, strict=True
        ):
            task_type = get_task_type(task)
            outputs = task_type.probe_head.compute_outputs(task, _stack_predictions(task_predictions, values))
            labeled = LabeledOutputs(task, task_type, np.flatnonzero(mask), outputs, targets, {})
            row_scores[mask, index] = task_type.compute_row_scores(labeled)
    return row_scores


def _predict_held_out(features: Floats, targets: Floats, groups: Indices) -> Floats:
    predictions = np.empty_like(targets)
    for batch, scores in predict_leave_one_group_out(features, targets.__getitem__, groups):
        predictions[batch] = scores
    return predictions


def _stack_predictions(predictions: Floats, targets: Floats) -> Floats:
    """Combine (rows, outputs, feature sets) `predictions` by non-negative least squares on `targets`."""
    weights = scipy.optimize.nnls(predictions.reshape(targets.size, -1), targets.ravel())[0]
    return np.asarray(predictions @ weights, np.float32)
