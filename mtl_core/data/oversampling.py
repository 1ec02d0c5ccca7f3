"""Oversampling rare label pairs that contradict a near-hierarchy, as a few blue circles among red ones."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.hierarchy import MAX_ERROR_RATE, MAX_ERROR_RATIO_TO_BASELINE, MIN_SUPPORT
from mtl_core.inference.task import Indices
from mtl_core.tasks import get_task_type

_MAX_REPEAT_COUNT = 30

type _LabelPair = tuple[str, str]  # (child, parent)


def compute_repeat_counts(dataset: Dataset) -> Indices:
    """Compute how often each row occurs in an epoch. Without repeats, a tail ignores the rare pairs."""
    repeat_counts, train_rows = (
        np.ones(len(dataset.images), np.int64),
        dataset.get_split_rows("train").tolist(),
    )
    multiclass_columns = [
        cells
        for task, cells in zip(dataset.tasks, dataset.cells, strict=True)
        if get_task_type(task).is_single_label
    ]
    for child_labels, parent_labels in permutations(multiclass_columns, 2):
        rows = [row for row in train_rows if child_labels[row] and parent_labels[row]]
        pairs = [(child_labels[row], parent_labels[row]) for row in rows]
        repeats_by_pair = _compute_pair_repeats(pairs, dataset.groups[rows].tolist())
        repeat_counts[rows] = np.maximum(
            repeat_counts[rows], [repeats_by_pair.get(pair, 1) for pair in pairs]
        )
    return repeat_counts


def _compute_pair_repeats(pairs: Sequence[_LabelPair], groups: Sequence[int]) -> dict[_LabelPair, int]:
    """Compute the repeat count of each pair that is too frequent to be a labeling error.

    The result is empty unless the child label almost determines the parent label.
    """
    row_counts = Counter(pairs)
    majority_counts: dict[str, int] = {}  # by child label
    for (child, _), row_count in row_counts.most_common():
        majority_counts.setdefault(child, row_count)
    error_count = len(pairs) - sum(majority_counts.values())
    baseline_error_count = len(pairs) - max(Counter(parent for _, parent in pairs).values(), default=0)
    if error_count > min(MAX_ERROR_RATE * len(pairs), MAX_ERROR_RATIO_TO_BASELINE * baseline_error_count):
        return {}
    group_counts = Counter(pair for pair, _ in set(zip(pairs, groups, strict=True)))
    return {
        pair: min(majority_counts[pair[0]] // row_count, _MAX_REPEAT_COUNT)
        for pair, row_count in row_counts.items()
        if row_count >= MIN_SUPPORT and group_counts[pair] > 1
    }
