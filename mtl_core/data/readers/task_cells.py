"""Convert the raw cells of each task to canonical form: a label, a JSON list of tags, or `repr(float)`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from mtl_core.data.readers.cell_text import EmptySelection
from mtl_core.data.readers.label_normalization import (
    apply_label_names,
    check_label_count,
    find_test_placeholder,
    merge_spellings,
    parse_label_names,
)
from mtl_core.data.readers.limits import check_row_count
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.number_parsing import parse_number_cells
from mtl_core.data.readers.tag_parsing import (
    find_malformed_cells,
    format_tags,
    split_tags,
    unwrap_singleton_lists,
)
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.settings.data import LabelCase, SourceSettings
from mtl_core.tasks import get_task_type


@dataclass(frozen=True)
class _RawColumn:
    """The raw cells of one task across several listings, and the options for reading them."""

    task: Task  # has labels only if it comes from a model
    listings: Sequence[Listing]
    cells_by_listing: Sequence[Sequence[str]]
    label_names: Mapping[str, str]
    label_case: LabelCase

    @cached_property
    def cells(self) -> list[str]:
        return [cell for cells in self.cells_by_listing for cell in cells]

    @cached_property
    def splits(self) -> list[str]:
        return [entry.split or "train" for listing in self.listings for entry in listing.entries]

    def locate_cell(self, cell: str) -> str:
        """Return the location of the first row whose raw cell is `cell`."""
        pairs = zip(self.listings, self.cells_by_listing, strict=True)
        return next(listing.format_location(cells.index(cell)) for listing, cells in pairs if cell in cells)


def parse_task_columns(
    listings: Sequence[Listing],
    raw_columns: Sequence[Mapping[str, Sequence[str]]],
    tasks: Sequence[Task],
    settings: SourceSettings,
    notes: list[str],
) -> dict[Task, list[str]]:
    """Return the canonical cells of each task, concatenated over `listings`.

    `raw_columns` maps task names to raw cells, once per listing; an absent task gets missing values.
    Appends to `notes`.
    """
    check_row_count(sum(len(listing.entries) for listing in listings), listings[0].source)
    # The labels of a model already determine which case variants are distinct.
    label_case = "keep" if any(task.labels for task in tasks) else settings.label_case
    label_names = parse_label_names(settings.label_names, [task.name for task in tasks], label_case)
    cells_by_task = {}
    for task in tasks:
        cells_by_listing = [
            columns.get(task.name, [""] * len(listing.entries))
            for listing, columns in zip(listings, raw_columns, strict=True)
        ]
        column = _RawColumn(task, listings, cells_by_listing, label_names.get(task.name, {}), label_case)
        cells_by_task[task], task_notes = _parse_column(column)
        notes += task_notes
    return cells_by_task


def _parse_column(column: _RawColumn) -> tuple[list[str], list[str]]:
    task = column.task
    match task.type_name:
        case "label":
            return _parse_multiclass_column(column)
        case "set":
            return _parse_multilabel_column(column)
        case "number" if column.label_names:
            raise MtlError(f"--label-names has the key {task.name!r}, which is a regression task. Remove it.")
        case "number":
            return parse_number_cells(task.name, column.cells, column.locate_cell)
        case _:
            return get_task_type(task).normalize_cells(task.name, column.cells), []


def _parse_multiclass_column(column: _RawColumn) -> tuple[list[str], list[str]]:
    labels = [label for cells in column.cells_by_listing for label in unwrap_singleton_lists(cells)]
    labels, notes = _normalize_labels(column, labels, range(len(labels)))
    if placeholder := find_test_placeholder(labels, column.splits, column.task.labels):
        labels = ["" if label == placeholder else label for label in labels]
        notes.append(
            f"Took {placeholder!r} in {column.task.name} as missing: it is all that the test rows have."
        )
    return labels, notes


def _parse_multilabel_column(column: _RawColumn) -> tuple[list[str], list[str]]:
    cells = ["[]" if isinstance(cell, EmptySelection) else cell for cell in column.cells]
    tags_by_cell = split_tags(cells, column.task.labels)
    if malformed_cells := find_malformed_cells(tags_by_cell, column.task.labels):
        raise MtlError(
            f"{column.locate_cell(malformed_cells[0])}: {column.task.name} has cells that are not flat lists "
            f"of tags, or 0/1 vectors of one length: {format_list(map(repr, malformed_cells), 3)}. "
            'Write the tags as a|b or ["a", "b"].'
        )
    raw_tags = [tag for cell in cells for tag in tags_by_cell.get(cell, ())]
    row_indices = [index for index, cell in enumerate(cells) for _ in tags_by_cell.get(cell, ())]
    normalized_tags, notes = _normalize_labels(column, raw_tags, row_indices)
    spellings = dict(zip(raw_tags, normalized_tags, strict=True))
    canonical_cells = {
        cell: format_tags(spellings[tag] for tag in tags) for cell, tags in tags_by_cell.items()
    }
    if missing_count := sum(cell not in canonical_cells for cell in cells):
        notes.append(
            f"Took {column.task.name} as unknown on {format_count(missing_count, 'row')} "
            "with an empty cell. For an image that has no tags, write []."
        )
    return [canonical_cells.get(cell, "") for cell in cells], notes


def _normalize_labels(
    column: _RawColumn, labels: list[str], row_indices: Sequence[int]
) -> tuple[list[str], list[str]]:
    """Apply `--label-names` and merge spellings. `row_indices` holds the row of each label or tag."""
    task = column.task
    if column.label_names:
        named_labels, unmapped = apply_label_names(labels, column.label_names)
        if unmapped:
            location = column.locate_cell(column.cells[row_indices[labels.index(unmapped[0])]])
            raise MtlError(
                f"{location}: --label-names has no name for {format_list(map(repr, unmapped))} in "
                f"{task.name}. A list names the labels 0, 1, 2, ...; for other numbers use a mapping: "
                "{1: rabbits, 2: rats}."
            )
        labels = named_labels
    known_labels: Collection[str] = task.labels or column.label_names.values()
    training_labels = [
        label for label, index in zip(labels, row_indices, strict=True) if column.splits[index] == "train"
    ]
    labels, notes = merge_spellings(task.name, labels, known_labels, training_labels, column.label_case)
    check_label_count(task.name, labels)
    return labels, notes
