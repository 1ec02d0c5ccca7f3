"""The batch: a CSV file with the data's own columns to fill in, and suggestions in reserved columns."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mtl_core.data.readers.batch_columns import (
    CURRENT_LABEL_PREFIX,
    SELECTED_BY_COLUMN,
    SOURCE_COLUMNS_COLUMN,
    SUGGESTION_PREFIX,
    TILE_COLUMN,
)
from mtl_core.data.readers.listing import SELECTED_BY_CHECK
from mtl_core.data.readers.tag_parsing import detect_tag_separator, parse_list
from mtl_core.data.records import Inventory
from mtl_core.data.spreadsheet import encode_csv
from mtl_core.data.staging.origins import find_origin, get_source_name
from mtl_core.errors import MtlError
from mtl_core.labelling.source_tables import TableHeader
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.tasks import get_task_type_by_name

_PATH_COLUMN_NAMES = ("path", "image_path", "file_path", "photo_path")


@dataclass(frozen=True, kw_only=True)
class BatchRow:
    index: int  # in the inventory
    tile_number: int  # on the contact sheet
    path_cell: str
    selected_by: str
    suggestions: Mapping[str, str]  # canonical cells, by task


@dataclass(frozen=True, kw_only=True)
class BatchColumns:
    """The columns that a batch shares with the data."""

    path: str
    labels: list[str]  # left empty
    copied: list[str]  # with the row's cells, such as its subject
    source_names: dict[str, str]  # for data without a header: the generated column that each task renames


def resolve_batch_path(out: Path | None, default_stem: str, suffixes: Sequence[str]) -> Path:
    """Return `out`, or else the first of STEM.csv, STEM-2.csv, ... that is unused with all `suffixes`."""
    if out is None:
        stems = itertools.chain([default_stem], (f"{default_stem}-{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if not any(Path(stem + suffix).exists() for suffix in suffixes))
        return Path(f"{stem}.csv").absolute()
    if out.suffix.lower() != ".csv":
        raise MtlError(f"--out is {out}; expected a .csv file, such as {default_stem}.csv.")
    return out


def format_path_cell(image: Path, batch_path: Path, root: Path | str | None) -> str | None:
    """Return the cell that locates `image` when the batch is read with `root`, or None if none can.

    An image from an archive or a bucket can be named only relative to that source.
    """
    if find_origin(image):
        source_name, prefix = get_source_name(image), f"{root}/"
        return source_name.removeprefix(prefix) if root and source_name.startswith(prefix) else None
    base_directory = (Path(root) if root else batch_path.parent).resolve()
    is_relative = base_directory.drive == image.drive and (not root or base_directory.is_dir())
    return Path(os.path.relpath(image, base_directory) if is_relative else image).as_posix()


def find_batch_columns(
    inventory: Inventory, headers: Sequence[TableHeader | None], rows: Sequence[int]
) -> BatchColumns:
    """Choose the columns of a batch of the inventory's `rows`. `headers` are those of the data."""
    label_columns: list[str] = []
    source_names: dict[str, str] = {}
    for task_index, task_name in enumerate(inventory.task_names):
        if task_name in inventory.columns:
            label_columns.append(task_name)
            continue
        cells = [record.labels[task_index] for record in inventory.rows]
        labels = get_task_type_by_name(inventory.task_types[task_index]).count_labels(cells)
        if labels.keys() <= inventory.columns.keys():  # indicator columns
            label_columns += [name for name in inventory.columns if name in labels]
            continue
        label_columns.append(task_name)
        if not any(headers):
            source_names[task_name] = _find_source_column(inventory.columns, cells, source_names.values())
    subject_names = {column.name for column in inventory.subject_columns if not column.is_directory_level}
    header_keys = {
        normalize_name(name)
        for header in headers
        if header
        for name in (*header.filled_columns, *header.empty_columns)
    }
    copied_columns = [
        name
        for name, cells in inventory.columns.items()
        if name not in label_columns
        and (
            name in subject_names
            or (normalize_name(name) in header_keys and any(_get_cell(cells, row) for row in rows))
        )
    ]
    used_keys = set(map(normalize_name, (*label_columns, *copied_columns)))
    path_names = (*(header.path_column for header in headers if header), *_PATH_COLUMN_NAMES)
    return BatchColumns(
        path=next(name for name in path_names if name and normalize_name(name) not in used_keys),
        labels=label_columns,
        copied=copied_columns,
        source_names=source_names,
    )


def get_shared_cells(inventory: Inventory, columns: BatchColumns, row: BatchRow) -> dict[str, str]:
    """Return the cells that a row needs to be read back, apart from its labels."""
    cells = {columns.path: row.path_cell}
    cells |= {name: _get_cell(inventory.columns[name], row.index) for name in columns.copied}
    cells[SELECTED_BY_COLUMN] = row.selected_by
    if columns.source_names:
        cells[SOURCE_COLUMNS_COLUMN] = "|".join(map("=".join, columns.source_names.items()))
    return cells


def format_batch(inventory: Inventory, columns: BatchColumns, rows: Sequence[BatchRow]) -> bytes:
    """Return the CSV file. The rows of `mtl check` also show their current labels."""
    separators = [
        _find_tag_separator(inventory, task_index) for task_index in range(len(inventory.task_names))
    ]
    table = []
    for row in rows:
        shared_cells = get_shared_cells(inventory, columns, row)
        cells = {columns.path: row.path_cell} | dict.fromkeys(columns.labels, "")
        cells |= {name: shared_cells[name] for name in columns.copied}
        for task_index, task_name in enumerate(inventory.task_names):
            labels = {SUGGESTION_PREFIX: row.suggestions.get(task_name, "")}
            if row.selected_by == SELECTED_BY_CHECK:
                labels = {CURRENT_LABEL_PREFIX: inventory.rows[row.index].labels[task_index]} | labels
            cells |= {
                prefix + task_name: _format_cell(cell, separators[task_index])
                for prefix, cell in labels.items()
            }
        table.append(cells | {TILE_COLUMN: str(row.tile_number)} | shared_cells)
    return encode_csv(list(table[0]), (list(cells.values()) for cells in table))


def _get_cell(cells: Sequence[str], row: int) -> str:
    return cells[row] if row < len(cells) else ""  # The rows of --val and --test have no cells.


def _find_source_column(
    columns: Mapping[str, Sequence[str]], labels: Sequence[str], used_names: Collection[str]
) -> str:
    """Return the unused column whose cells correspond most nearly one to one with `labels`."""

    def count_mismatches(name: str) -> int:
        pairs = {(cell, label) for cell, label in zip(columns[name], labels, strict=False) if label}
        return 2 * len(pairs) - len({cell for cell, _ in pairs}) - len({label for _, label in pairs})

    return min((name for name in columns if name not in used_names), key=count_mismatches)


def _find_tag_separator(inventory: Inventory, task_index: int) -> str | None:
    """Return the separator with which the data writes a multilabel task's tags, or None for lists."""
    raw_cells = inventory.columns.get(inventory.task_names[task_index], ())
    pairs = {
        (cell, record.labels[task_index]) for cell, record in zip(raw_cells, inventory.rows, strict=False)
    }
    joined_cells = [
        cell for cell, label in pairs if len(parse_list(label) or ()) > 1 and parse_list(cell) is None
    ]
    return (detect_tag_separator(joined_cells) or " ") if joined_cells else None


def _format_cell(cell: str, separator: str | None) -> str:
    """Write a canonical cell as the data would, so that a user can copy it into the task's column."""
    tags = parse_list(cell) if separator else None
    return separator.join(tags) if separator and tags and not any(separator in tag for tag in tags) else cell
