"""Stratified, grouped folds for cross-validation."""

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices
from mtl_core.tasks import get_task_type


def assign_folds(dataset: Dataset, rows: Indices, fold_count: int, seed: int) -> tuple[Indices, ...]:
    """Partition `rows` into folds. Each group, in order of stratum, joins the currently smallest fold."""
    rows_by_group: dict[int, list[int]] = {}
    for row in np.random.default_rng(seed).permutation(rows).tolist():
        rows_by_group.setdefault(int(dataset.groups[row]), []).append(row)
    if len(rows_by_group) < fold_count:
        raise MtlError(
            f"folds is {fold_count}; expected at most {len(rows_by_group)}, "
            "the number of independent groups outside the test split."
        )
    strata_by_task = [
        get_task_type(task).assign_strata(cells)
        for task, cells in zip(dataset.tasks, dataset.cells, strict=True)
    ]
    folds: list[list[int]] = [[] for _ in range(fold_count)]
    for group in sorted(
        rows_by_group.values(), key=lambda group: [strata[group[0]] for strata in strata_by_task]
    ):
        min(folds, key=len).extend(group)
    return tuple(np.sort(fold) for fold in folds)
