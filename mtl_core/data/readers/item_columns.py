"""Resolve `--item` and `--inputs` to columns, and read each row's item and inputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mtl_core.data.readers.image_lists import ROW_ITEM_COLUMN
from mtl_core.data.readers.label_normalization import merge_spellings
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.number_parsing import MISSING_NUMBER_MARKERS, NUMBER_PATTERN, parse_number_cells
from mtl_core.data.readers.subject_columns import SubjectCells, read_named_subjects
from mtl_core.data.readers.task_specs import format_task_specs
from mtl_core.data.records import SubjectColumn
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import CATEGORY, NUMBER, ItemSchema
from mtl_core.inference.table_encoder import normalize_category
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.settings.data import SourceSettings, get_item_settings

_REQUEST_ITEM_COLUMN = "item"  # in a request, if a part of the path identified the items in training
_MIN_NUMERIC_FRACTION = 0.8  # of a column's values. It is then a number, and any other value is an error.


@dataclass(frozen=True)
class ItemCells:
    """The item and the inputs of each entry of the concatenated listings."""

    schema: ItemSchema
    items: list[str]  # "" if the image is an item by itself
    inputs: dict[str, list[str]]  # by column

    @property
    def subjects(self) -> SubjectCells:
        """The items as a subject column, so that each stays in one split."""
        name = self.schema.item_source if self.schema.item_column else ROW_ITEM_COLUMN
        return {SubjectColumn(name, "named"): self.items} if any(self.items) else {}

    @property
    def column_names(self) -> list[str]:
        """The columns that are no candidates for subject detection."""
        return [*(column.name for column in self.subjects), ROW_ITEM_COLUMN, *self.inputs]


def resolve_item_schema(listing: Listing, settings: SourceSettings) -> ItemSchema:
    """Return the schema of training data from its settings. Its `item_tasks` are still to be found."""
    item, inputs = get_item_settings(settings)
    source = _require_column(listing, item, "--item") if item else ""
    input_types: dict[str, str] = {}
    for text in inputs:
        name, _, input_type = text.rpartition(":")
        if listing.find_group_column(text) or not listing.find_group_column(name):
            name, input_type = text, ""
        elif (input_type := normalize_text(input_type)) not in (NUMBER, CATEGORY):
            raise MtlError(f"--inputs has {text!r}, whose type is unknown. Use {NUMBER} or {CATEGORY}.")
        name = _require_column(listing, name, "--inputs")
        if name == source or name in input_types:
            raise MtlError(f"--inputs names {name!r}, which is already the item or an input. Remove it.")
        input_types[name] = input_type or _infer_input_type(listing.get_group_cells(name))
    is_column = source in listing.columns | listing.metadata_columns
    return ItemSchema(
        item_source=source or (ROW_ITEM_COLUMN if listing.image_columns else ""),
        item_column=source if is_column or not source else _REQUEST_ITEM_COLUMN,
        image_columns=listing.image_columns,
        input_types=input_types,
    )


def merge_item_schemas(first: ItemSchema, second: ItemSchema) -> ItemSchema:
    """Return a schema that reads the columns of two models. A task of items in either is one in it."""
    if first.item_column and second.item_column and first.item_source != second.item_source:
        raise MtlError(
            f"One model has the item {first.item_source!r}, and the other {second.item_source!r}, so their "
            "predictions can't be paired. Run `mtl evaluate` on each."
        )
    # A number can serve as a category, but not the reverse.
    numbers = {name: input_type for name, input_type in first.input_types.items() if input_type == NUMBER}
    return replace(
        first if first.item_column or not second.item_tasks else second,
        item_tasks=tuple(dict.fromkeys([*first.item_tasks, *second.item_tasks])),
        input_types={**first.input_types, **second.input_types, **numbers},
    )


def reject_task_columns(schema: ItemSchema, listing: Listing, task_names: Collection[str]) -> None:
    """Raise if the item or an input is a task, or is one of the columns that were merged into a task."""
    for name in filter(None, [schema.item_column and schema.item_source, *schema.input_types]):
        if name in task_names or not listing.find_group_column(name):
            option = "--inputs" if name in schema.input_types else "--item"
            raise MtlError(
                f"{option} names {name!r}, which holds the labels of a task. Remove it from {option}, or "
                "name the other tasks with --tasks."
            )


def read_item_cells(listings: Sequence[Listing], schema: ItemSchema, notes: list[str]) -> ItemCells:
    """Read the columns of `schema`, which every listing must have, and append to `notes`."""
    items = [cell for listing in listings for cell in listing.get_group_cells(ROW_ITEM_COLUMN)]
    for listing in listings:
        has_row_items = bool(listing.image_columns) or not schema.item_column
        for name in (*([] if has_row_items else [schema.item_source]), *schema.input_types):
            _require_model_column(listing, name)
    if schema.item_column and listings[0].find_group_column(schema.item_source):
        [cells] = read_named_subjects(listings, [schema.item_source]).values()
        items = [cell or row_item for cell, row_item in zip(cells, items, strict=True)]
    inputs = {name: _read_input_cells(listings, name, schema, notes) for name in schema.input_types}
    return ItemCells(schema, items, inputs)


def find_item_tasks(
    cells: ItemCells, cells_by_task: Mapping[Task, Sequence[str]], notes: list[str]
) -> ItemCells:
    """Return `cells` with the tasks that are constant within every item in its schema."""
    item_tasks = []
    for task, labels in cells_by_task.items() if any(cells.items) else ():
        labels_by_item = _collect_item_labels(cells.items, labels)
        if varying_items := [item for item, distinct in labels_by_item.items() if len(distinct) > 1]:
            notes.append(
                f"{task.name} is predicted for each image, since it varies within {len(varying_items):,} of "
                f"{format_count(len(labels_by_item), 'item')}."
            )
        else:
            item_tasks.append(task.name)
    if item_tasks:
        notes.append(f"Predicted for each item, from all of its images: {format_list(item_tasks, 20)}.")
    if input_types := cells.schema.input_types:
        notes.append(f"Inputs: {format_task_specs(map(':'.join, input_types.items()))}.")
    return replace(cells, schema=replace(cells.schema, item_tasks=tuple(item_tasks)))


def fill_item_labels(cells: ItemCells, cells_by_task: Mapping[Task, list[str]]) -> dict[Task, list[str]]:
    """Give the unlabeled images of an item its label, in each item task."""
    filled = dict(cells_by_task)
    for task, labels in cells_by_task.items():
        if task.name in cells.schema.item_tasks:
            labels_by_item = _collect_item_labels(cells.items, labels)
            filled[task] = [
                label or min(labels_by_item.get(item, [""]))
                for item, label in zip(cells.items, labels, strict=True)
            ]
    return filled


def _collect_item_labels(items: Sequence[str], labels: Sequence[str]) -> dict[str, set[str]]:
    labels_by_item = defaultdict(set)
    for item, label in zip(items, labels, strict=True):
        if item and label:
            labels_by_item[item].add(label)
    return labels_by_item


def _format_columns(listing: Listing) -> str:
    return format_list(listing.columns | listing.metadata_columns | listing.directory_levels, 30) or "none"


def _require_column(listing: Listing, name: str, option: str) -> str:
    if (column := listing.find_group_column(name)) and any(listing.get_group_cells(column)):
        return column
    raise MtlError(
        f"{option} names {name!r}, but that column is missing or empty in {listing.source}. "
        f"Choose from: {_format_columns(listing)}."
    )


def _require_model_column(listing: Listing, name: str) -> None:
    if not (
        listing.find_group_column(name) or normalize_name(name) in map(normalize_name, listing.empty_columns)
    ):
        raise MtlError(
            f"{listing.source} has no column {name!r}, which the model reads. Its columns are: "
            f"{_format_columns(listing)}. Add the column; a cell may be empty."
        )


def _infer_input_type(cells: Sequence[str]) -> str:
    values = [value for value in map(normalize_text, cells) if value not in MISSING_NUMBER_MARKERS]
    is_numeric = {value: bool(NUMBER_PATTERN.fullmatch(value)) for value in set(values)}
    return (
        NUMBER if sum(map(is_numeric.__getitem__, values)) > _MIN_NUMERIC_FRACTION * len(values) else CATEGORY
    )


def _read_input_cells(
    listings: Sequence[Listing], name: str, schema: ItemSchema, notes: list[str]
) -> list[str]:
    raw_cells = [cell for listing in listings for cell in listing.get_group_cells(name)]
    if schema.input_types[name] == CATEGORY:
        category_by_cell = {cell: normalize_category(cell) for cell in set(raw_cells)}
        return merge_spellings(name, [category_by_cell[cell] for cell in raw_cells])[0]
    cells, parsing_notes = parse_number_cells(
        name, raw_cells, partial(_locate_cell, listings, name), f"declare the input as {name}:{CATEGORY}"
    )
    notes += parsing_notes
    return cells


def _locate_cell(listings: Sequence[Listing], name: str, cell: str) -> str:
    listing = next(listing for listing in listings if cell in listing.get_group_cells(name))
    return listing.format_location(listing.get_group_cells(name).index(cell))
