"""Choosing the strata of a split: every column that could be a task, so that `--tasks` moves no row."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np

from mtl_core.data.readers.column_roles import TASK_CANDIDATE_ROLES, ColumnRole, infer_column_role
from mtl_core.data.readers.label_normalization import SPREADSHEET_ERRORS
from mtl_core.data.readers.number_parsing import parse_number_cells
from mtl_core.data.readers.subject_detection import infer_task_subject_certainty
from mtl_core.data.readers.table_layout import AUGMENT_SPLIT_COLUMN
from mtl_core.data.readers.tag_parsing import format_tags, split_tags
from mtl_core.data.records import NOT_AUGMENTED, Inventory
from mtl_core.data.splits.groups import GroupIds
from mtl_core.data.splits.stratification import ColumnStrata
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices
from mtl_core.runtime.text_normalization import (
    find_frequent_case_variants,
    is_letter_case_significant,
    normalize_preserving_case,
    normalize_text,
)
from mtl_core.tasks import get_task_type_by_name

_MAX_COLUMN_COUNT = 64  # Further columns would cost time, and find every row already assigned.
_MAX_SINGLE_GROUP_FRACTION = 0.2
_MIN_ROWS_PER_VALUE = 10  # Integers that repeat this often are strata themselves. Other numbers are binned.


def compute_task_strata(inventory: Inventory, rows: Indices) -> list[ColumnStrata]:
    """Compute the strata of `rows` in each task."""
    columns = zip(*(inventory.rows[row].labels for row in rows), strict=True)
    return [
        get_task_type_by_name(type_name).assign_strata(cells)
        for type_name, cells in zip(inventory.task_types, columns, strict=True)
    ]


def compute_column_strata(inventory: Inventory, rows: Indices, groups: GroupIds) -> list[ColumnStrata]:
    """Compute the strata of `rows` in each suitable column of the training table. There may be none."""
    table_row_count = len(next(iter(inventory.columns.values()), ()))
    original_rows = np.flatnonzero(inventory.source_ids[:table_row_count] == NOT_AUGMENTED).tolist()
    original_cells = {
        name: [cells[row] for row in original_rows]
        for name, cells in islice(inventory.columns.items(), _MAX_COLUMN_COUNT)
        if name != AUGMENT_SPLIT_COLUMN
    }
    type_names = {
        name: type_name for name, cells in original_cells.items() if (type_name := _infer_task_type(cells))
    }
    strata: list[ColumnStrata] = []
    for name, type_name in type_names.items():
        other_columns = [original_cells[other_name] for other_name in type_names if other_name != name]
        if (
            other_columns
            and infer_task_subject_certainty(name, original_cells[name], other_columns) == "likely"
        ):
            continue
        cells = _normalize_cells(type_name, [inventory.columns[name][row] for row in rows])
        if any(cells) and _can_stratify(
            column_strata := get_task_type_by_name(type_name).assign_strata(cells), groups
        ):
            strata.append(column_strata)
    return strata


def _infer_task_type(cells: Sequence[str]) -> str | None:
    role = infer_column_role(cells)
    if role is ColumnRole.CONSTANT:  # A column with one value and empty cells is a binary flag.
        return "label" if any(cells) and not all(cells) else None
    if role is ColumnRole.NUMBERS_OR_LABELS and len(cells) >= _MIN_ROWS_PER_VALUE * len(set(cells)):
        return "label"
    return role.task_types[0] if role in TASK_CANDIDATE_ROLES - {ColumnRole.HIGH_CARDINALITY} else None


def _normalize_cells(type_name: str, cells: Sequence[str]) -> Sequence[str]:
    """Convert `cells` to the form that the task type reads, or return () if they can't be parsed.

    A column that isn't a task may hold anything, and must never fail a run.
    """
    if type_name == "number":
        try:
            return parse_number_cells("", cells, str)[0]
        except MtlError:
            return ()
    if type_name == "set":
        normalized = {
            cell: format_tags(map(normalize_text, tags)) for cell, tags in split_tags(cells).items()
        }
    else:
        normalize = (
            normalize_preserving_case
            if is_letter_case_significant(cells) or find_frequent_case_variants(cells)
            else normalize_text
        )
        normalized = {
            cell: normalize(cell) for cell in set(cells) if normalize_text(cell) not in SPREADSHEET_ERRORS
        }
    return [normalized.get(cell, "") for cell in cells]


def _can_stratify(column_strata: ColumnStrata, groups: GroupIds) -> bool:
    """Return whether few enough rows are in a stratum that lies within one group.

    Such a stratum keeps its group in training, so a column of names or subjects would keep too many there.
    """
    stratum_group_pairs = {
        (stratum, group)
        for row_strata, group in zip(column_strata, groups.tolist(), strict=True)
        for stratum in row_strata
    }
    group_counts = Counter(stratum for stratum, _ in stratum_group_pairs)
    single_group_row_count = sum(
        any(group_counts[stratum] == 1 for stratum in row_strata) for row_strata in column_strata
    )
    return single_group_row_count <= _MAX_SINGLE_GROUP_FRACTION * sum(map(bool, column_strata))
