"""The table that `mtl augment` writes: each original row, followed by its augmented images."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mtl_core.data.readers.batch_columns import SELECTED_BY_COLUMN
from mtl_core.data.readers.column_roles import ColumnRole, infer_column_role
from mtl_core.data.readers.table_layout import (
    AUGMENT_GROUP_COLUMN,
    AUGMENT_SPLIT_COLUMN,
    AUGMENT_TASKS_COLUMN,
    AUGMENTED_FROM_COLUMN,
)
from mtl_core.data.readers.task_specs import TaskSpec, format_task_specs
from mtl_core.data.records import ImageRecord, Inventory
from mtl_core.data.spreadsheet import encode_csv
from mtl_core.runtime.text_normalization import normalize_name

_PATH_COLUMN_NAMES = ("path", "image_path", "file_path", "photo_path")


def format_augmented_table(
    inventory: Inventory,
    row_indices: Sequence[int],
    *,
    output_directory: Path,
    augmented_names: Mapping[int, Sequence[str]],
    copied_names: Mapping[Path, str],
    recorded_splits: Mapping[int, str],
) -> bytes:
    """Return a CSV file that reads back with the source's tasks, groups and splits, without any option.

    `augmented_names` and `recorded_splits` are keyed by row index. `copied_names` maps the staged originals
    to their copies. Names are relative to `output_directory`.
    """
    rows = {index: inventory.rows[index] for index in row_indices}
    has_splits = any(row.split for row in rows.values())
    has_selected_rows = any(row.is_training_only for row in rows.values())
    group_names = [
        inventory.subject_columns[index].name for index in inventory.get_subject_column_indices("named")
    ]
    # An inferred directory level needs no column, since it is inferred again from the paths.
    subject_indices = {
        column.name: index
        for index, column in enumerate(inventory.subject_columns)
        if column.name not in inventory.task_names
        and (column.name in group_names or not column.is_directory_level)
    }
    setting_columns = {AUGMENT_GROUP_COLUMN: ",".join(group_names)} if group_names else {}
    if subject_indices.keys() - set(group_names) or not _can_infer_tasks(inventory, list(rows.values())):
        declarations = map(TaskSpec, inventory.task_names, inventory.task_types, strict=True)
        setting_columns[AUGMENT_TASKS_COLUMN] = format_task_specs(declarations)
    used_names = {normalize_name(name) for name in (*inventory.task_names, *subject_indices)}
    header = [
        next(name for name in _PATH_COLUMN_NAMES if normalize_name(name) not in used_names),
        *inventory.task_names,
        *subject_indices,
        *setting_columns,
        *(["split"] if has_splits else []),
        *([SELECTED_BY_COLUMN] if has_selected_rows else []),
        AUGMENTED_FROM_COLUMN,
        *([AUGMENT_SPLIT_COLUMN] if recorded_splits else []),
    ]

    def format_path(path: Path | None) -> str:
        return (copied_names.get(path) or _make_relative(path, output_directory)) if path else ""

    def iter_table_rows() -> Iterator[list[str]]:
        for index, row in rows.items():
            inherited_cells = [
                *row.labels,
                *(row.subjects[subject_index] for subject_index in subject_indices.values()),
                *setting_columns.values(),
                *([row.split or "train"] if has_splits else []),
                *([row.selected_by] if has_selected_rows else []),
            ]
            recorded_cells = [recorded_splits.get(index, "")] if recorded_splits else []
            original_path = format_path(row.path)
            yield [original_path, *inherited_cells, format_path(row.augmented_from), *recorded_cells]
            for name in augmented_names.get(index, ()):
                yield [name, *inherited_cells, original_path, *recorded_cells]

    return encode_csv(header, iter_table_rows())


def _can_infer_tasks(inventory: Inventory, rows: Sequence[ImageRecord]) -> bool:
    """Return whether every task is multiclass, and would be recognized as such from its cells."""
    roles = {infer_column_role(cells) for cells in zip(*(row.labels for row in rows), strict=True)}
    return roles == {ColumnRole.LABELS} and set(inventory.task_types) == {"label"}


def _make_relative(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` if both are on one drive, so that they can be moved together."""
    return Path(os.path.relpath(path, directory) if path.drive == directory.drive else path).as_posix()
