"""The splits that `mtl augment` records, so that its output table is split like its input."""

from dataclasses import replace

import numpy as np

from mtl_core.data.dataset import SPLITS
from mtl_core.data.records import Inventory
from mtl_core.data.splits.assignment import assign_splits
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import validate_settings


def compute_recorded_splits(inventory: Inventory, rows: list[int], group: tuple[str, ...]) -> dict[int, str]:
    """Return the cell to record for each of `rows`, or {} if the output table is split the same without.

    That table has only the task columns, and so lacks the other columns that the input is stratified by. A
    cell is an index into `SPLITS`, because a split's name would be read as a user-defined split.
    """
    sorted_rows = np.array(sorted(rows, key=inventory.digests.__getitem__))

    def draw_cells(source: Inventory) -> dict[int, str]:
        assignment = assign_splits(
            source, sorted_rows, validate_settings(DataSettings, {"group": group}), EMPTY_SPLIT_HISTORY, []
        )
        return {
            int(row): str(SPLITS.index(split))
            for row, split in zip(assignment.rows, assignment.splits, strict=True)
        }

    task_columns = {
        task_name: [record.labels[task_index] for record in inventory.rows]
        for task_index, task_name in enumerate(inventory.task_names)
    }
    try:
        input_cells, output_cells = (
            draw_cells(inventory),
            draw_cells(replace(inventory, columns=task_columns)),
        )
    except MtlError:  # A training run will report the error, or will be passed --val.
        return {}
    return {} if input_cells == output_cells else input_cells
