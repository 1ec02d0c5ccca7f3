"""Convert Label Studio's JSON, JSON-MIN and CSV exports to a sheet with one row per image."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from mtl_core.data.readers.image_paths import ImageLocator
from mtl_core.data.readers.label_studio_annotations import (
    Record,
    Value,
    compute_majority_vote,
    fill_empty_selections,
    join_nested_choices,
    parse_annotations,
    parse_flat_cell,
)
from mtl_core.data.readers.table_formats import SCHEMA_LINE_NUMBER, Line, Sheet, convert_to_text
from mtl_core.data.readers.tag_parsing import format_tags, parse_list
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_count

_NESTED_EXPORT_FIELDS = {"data", "annotations"}  # JSON
_FLAT_EXPORT_FIELDS = {"annotation_id", "annotator"}  # JSON-MIN and CSV
_METADATA_FIELDS = {
    *_FLAT_EXPORT_FIELDS,
    *("id", "created_at", "updated_at", "lead_time", "agreement", "was_cancelled"),
}
_SERVER_URL_PATTERN = re.compile(
    r"(?:https?://[^?]*?)?/data/(?:local-files/?\?d=/?(?P<local_file>.+)|(?P<upload>upload/.+))"
)
_SHADOWED_DATA_PREFIX = "_data_"  # of a data key that has the name of a control, in a flat export
_SAMPLE_SIZE = 200


@dataclass
class _LabellingTask:
    line_number: int
    data: Record = field(default_factory=dict)
    annotations: list[Record] = field(default_factory=list)

    def get_value(self, name: str) -> Value | None:
        """Return the vote of the annotations, None for a tie, or the data key if none of them has a value."""
        vote = compute_majority_vote(record[name] for record in self.annotations if name in record)
        return self.data.get(name) or vote if vote == "" else vote


def is_label_studio_export(sheet: Sheet) -> bool:
    """Return whether `sheet` has the fields of an export, or the URLs of Label Studio's local storage."""
    cells = (cell for line in sheet.lines[:_SAMPLE_SIZE] for cell in line.cells)
    return _has_export_fields(sheet) or any(
        (match := _SERVER_URL_PATTERN.fullmatch(cell)) and match["local_file"] for cell in cells
    )


def _has_export_fields(sheet: Sheet) -> bool:
    if not sheet.lines:
        return False
    header = sheet.lines[0]
    is_nested = header.number == SCHEMA_LINE_NUMBER and _NESTED_EXPORT_FIELDS.issubset(header.cells)
    return is_nested or _FLAT_EXPORT_FIELDS.issubset(header.cells)


def flatten_label_studio_export(sheet: Sheet, file: Path, locator: ImageLocator) -> Sheet:
    """Return one row per Label Studio task, with the majority vote of its annotations in each column."""
    notes = [f"Read {file.name} as an export of Label Studio."]
    if not _has_export_fields(sheet):
        return replace(
            sheet, lines=_convert_cells(sheet, locator), is_label_studio_export=True, notes=(*notes,)
        )
    is_nested = not _FLAT_EXPORT_FIELDS.issubset(sheet.lines[0].cells)
    tasks = _parse_tasks(sheet, file, is_nested=is_nested)
    annotations = [annotation for task in tasks for annotation in task.annotations]
    controls = dict.fromkeys(name for annotation in annotations for name in annotation)
    for name in () if is_nested else controls:
        join_nested_choices(annotations, name)
    notes += [
        f"Took {name} as conditional on {parent}: it is missing, not empty, for the values of {parent} "
        "that never have it."
        for name, parent in fill_empty_selections(annotations, controls).items()
    ]

    data_names = dict.fromkeys(name for task in tasks for name in task.data)
    names = list(data_names | controls) if is_nested else _get_flat_names(sheet.lines[0].cells)
    votes = [[task.get_value(name) for task in tasks] for name in names]
    if tie_count := sum(None in row for row in zip(*votes, strict=True)):
        notes.append(
            f"Took an answer as missing on {format_count(tie_count, 'image')} where the annotators are tied."
        )
    columns = [_resolve_server_urls(_format_column(values), locator) for values in votes]
    rows = zip(tasks, zip(*columns, strict=True), strict=False)
    return Sheet(
        [Line(SCHEMA_LINE_NUMBER, names), *(Line(task.line_number, list(cells)) for task, cells in rows)],
        is_label_studio_export=True,
        annotation_columns=tuple(controls) if is_nested else (),
        notes=tuple(notes),
    )


def _convert_cells(sheet: Sheet, locator: ImageLocator) -> list[Line]:
    """Convert the URLs and choices of an export without annotation fields. Each line stays one row."""
    cells = [_format_column([parse_flat_cell(cell)])[0] for line in sheet.lines for cell in line.cells]
    converted = iter(_resolve_server_urls(cells, locator))
    return [Line(line.number, [next(converted) for _ in line.cells]) for line in sheet.lines]


def _parse_tasks(sheet: Sheet, file: Path, *, is_nested: bool) -> list[_LabellingTask]:
    header, *lines = sheet.lines
    tasks: dict[str, _LabellingTask] = {}
    for line in lines:
        fields = dict(zip(header.cells, line.cells, strict=False))
        if not is_nested and fields.get("was_cancelled", "").lower() == "true":
            continue
        try:
            data, annotations = _parse_nested_row(fields) if is_nested else _parse_flat_row(fields)
        except ValueError, TypeError, KeyError, AttributeError:
            raise MtlError(
                f"{file} line {line.number} is not a valid Label Studio task. Export the project again."
            ) from None
        task = tasks.setdefault(fields.get("id") or f"line {line.number}", _LabellingTask(line.number))
        task.data |= data
        task.annotations += annotations
    return list(tasks.values())


def _parse_nested_row(fields: dict[str, str]) -> tuple[Record, list[Record]]:
    data: Record = {name: convert_to_text(value) for name, value in json.loads(fields["data"]).items()}
    return data, parse_annotations(fields["annotations"])


def _parse_flat_row(fields: dict[str, str]) -> tuple[Record, list[Record]]:
    """Return the row's data and its annotation. Only shadowed data keys are distinguishable from controls."""
    values = {name: parse_flat_cell(cell) for name, cell in fields.items() if name not in _METADATA_FIELDS}
    record = {name: value for name, value in values.items() if value}
    data = {
        name.removeprefix(_SHADOWED_DATA_PREFIX): record.pop(name)
        for name in list(record)
        if name.startswith(_SHADOWED_DATA_PREFIX)
    }
    is_submitted = any(fields.get(name) for name in _FLAT_EXPORT_FIELDS)
    return (data, [record]) if is_submitted else (data | record, [])


def _get_flat_names(header: list[str]) -> list[str]:
    names = (name.removeprefix(_SHADOWED_DATA_PREFIX) for name in header if name not in _METADATA_FIELDS)
    return list(dict.fromkeys(names))


def _format_column(values: list[Value | None]) -> list[str]:
    """Format as multilabel cells if any value is a set: flat exports write a single choice as text."""
    has_sets = any(isinstance(value, frozenset) for value in values)

    def format_value(value: Value | None) -> str:
        if isinstance(value, frozenset):
            return format_tags(value)
        if value and has_sets:
            items = parse_list(value) if value.startswith("[") else None  # a data key may be a list
            return format_tags([value] if items is None else items)
        return "" if value is None else value

    return list(map(format_value, values))


def _resolve_server_urls(cells: list[str], locator: ImageLocator) -> list[str]:
    """Convert Label Studio URLs to paths. Those of local files become absolute, for `locator` to rebase."""
    matches = {cell: match for cell in cells if (match := _SERVER_URL_PATTERN.fullmatch(cell))}
    paths = {cell: "/" + unquote(match["local_file"] or match["upload"]) for cell, match in matches.items()}
    # The server gives an upload a random prefix, which the user's copy of the file lacks.
    original_names = {
        cell: re.sub(r"^.*/([0-9a-f]{8}-)?", "", paths[cell])
        for cell, match in matches.items()
        if match["upload"]
    }
    name_counts = Counter(original_names.values())
    for cell, original_name in original_names.items():
        candidates = [paths[cell].removeprefix("/"), paths[cell].rpartition("/")[2]]
        if name_counts[original_name] == 1:
            candidates.append(original_name)
        paths[cell] = next((path for path in candidates if not locator.locate(path)[1]), candidates[0])
    return [paths.get(cell, cell) for cell in cells]
