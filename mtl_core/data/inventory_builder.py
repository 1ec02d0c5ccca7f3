"""Building an inventory from the listed images, and reporting those that are unreadable."""

import os
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.inspection import inspect_images
from mtl_core.data.readers.diagnosis import describe_conversion, format_suffix_counts
from mtl_core.data.readers.sources import LabelledRows
from mtl_core.data.records import NOT_AUGMENTED, ImageRecord, Inventory
from mtl_core.data.splits.subject_agreement import compute_appearance
from mtl_core.data.splits.subject_selection import add_detected_subjects
from mtl_core.runtime.formatting import format_count, format_list

_MAX_LISTED_ROWS = 100
# If no image of a file is readable there is a single cause, which a long list would hide.
_MAX_LISTED_ROWS_IF_ALL_UNREADABLE = 5


def inspect_records(data: LabelledRows) -> Inventory:
    """Inspect each file that `data` lists once, and detect the duplicates and subjects among them.

    The sources of augmented rows are included, because a duplicate of one may be in another split.
    """
    paths, file_index_by_path = _index_files(data.rows)
    row_files = [file_index_by_path[str(record.path)] for record in data.rows]
    missing_files = {row_files[row] for row in data.errors}
    existing_files = [file for file in range(len(paths)) if file not in missing_files]
    images = dict(zip(existing_files, inspect_images([paths[file] for file in existing_files]), strict=True))
    readable_files = [file for file, image in images.items() if not image.error]

    # An unreadable file keeps its index as a unique ID, so the IDs of the clusters start after those.
    duplicate_ids, near_duplicate_ids = np.arange(len(paths)), np.arange(len(paths))
    if readable_files:
        labels_by_file = {file: record.labels for file, record in zip(row_files, data.rows, strict=True)}
        clusters = find_duplicates(
            [images[file] for file in readable_files],
            [labels_by_file.get(file, ()) for file in readable_files],
            [paths[file] for file in readable_files],
        )
        duplicate_ids[readable_files] = len(paths) + clusters.duplicate_ids
        near_duplicate_ids[readable_files] = len(paths) + clusters.near_duplicate_ids
    source_ids = [
        duplicate_ids[file_index_by_path[str(record.augmented_from)]]
        if record.augmented_from
        else NOT_AUGMENTED
        for record in data.rows
    ]

    errors, levels_by_row, blank_paths = {}, {}, []
    for row, file in enumerate(row_files):
        if file in missing_files:
            errors[row] = data.errors.get(row, "no such file")
        elif error := images[file].error:
            errors[row] = error
        else:
            if levels := images[file].levels:
                levels_by_row[row] = levels
            if images[file].is_blank:
                blank_paths.append(data.rows[row].raw_path)
    notes = list(data.notes)
    if blank_paths:
        notes.append(
            f"Found {format_count(len(blank_paths), 'image')} that the model sees as all black or all white: "
            f"{format_list(blank_paths, 3)}. A white cut-out needs a background."
        )
    inventory = Inventory(
        name=data.name,
        task_names=data.task_names,
        task_types=data.task_types,
        rows=tuple(data.rows),
        errors=errors,
        intensity_levels=levels_by_row,
        digests=tuple("" if row in errors else images[file].digest for row, file in enumerate(row_files)),
        duplicate_ids=duplicate_ids[row_files],
        near_duplicate_ids=near_duplicate_ids[row_files],
        source_ids=np.array(source_ids, np.int64),
        subject_columns=data.subject_columns,
        columns=data.columns,
        item_schema=data.item_schema,
        notes=tuple(notes),
    )
    if not (data.subject_candidates and readable_files):
        return inventory
    appearance = FingerprintReader([images[file] for file in readable_files]).map(compute_appearance)
    # The rows of unreadable files get an arbitrary descriptor, which is never used.
    row_appearance = appearance.take(np.searchsorted(readable_files, row_files), axis=0, mode="clip")
    return add_detected_subjects(inventory, data.subject_candidates, row_appearance)


def format_unreadable_error(inventory: Inventory) -> str:
    """Return an error message that lists the unreadable rows of each table or directory, and the fix."""
    if any(inventory.digests) and not inventory.get_readable_indices():
        fix = "Provide images with the bit depth that the model was trained on."
    elif len(inventory.errors) == len(inventory.rows) and os.path.isfile(path := inventory.rows[0].path):  # noqa: PTH113
        suffixes = format_suffix_counts(record.path for record in inventory.rows)
        advice = describe_conversion(path.suffix, path.parent)
        fix = f"The files exist ({suffixes}), but none can be decoded. {advice}"
    elif len(inventory.errors) == len(inventory.rows):
        fix = "Fix these rows, or pass --root with the directory that the paths are relative to."
    else:
        fix = "Fix these rows, or pass --skip-unreadable to continue without them."
    return "\n".join([*_format_unreadable_rows(inventory), fix])


def _index_files(records: Sequence[ImageRecord]) -> tuple[list[Path], dict[str, int]]:
    """Return the distinct paths of the images and of their augmentation sources, and each one's index."""
    paths: list[Path] = []
    index_by_path: dict[str, int] = {}
    for path in (*(record.path for record in records), *(record.augmented_from for record in records)):
        if path and str(path) not in index_by_path:
            index_by_path[str(path)] = len(paths)
            paths.append(path)
    return paths, index_by_path


def _format_unreadable_rows(inventory: Inventory) -> Iterator[str]:
    file_names = [file.name for file in {record.source for record in inventory.rows}]
    for file, file_rows in groupby(inventory.errors, lambda row: inventory.rows[row].source):
        rows, total_count = list(file_rows), sum(record.source == file for record in inventory.rows)
        display_name = file.name if file_names.count(file.name) == 1 else file
        yield f"{len(rows):,} of {format_count(total_count, 'image')} in {display_name} can't be read."
        limit = _MAX_LISTED_ROWS if len(rows) < total_count else _MAX_LISTED_ROWS_IF_ALL_UNREADABLE
        for row in rows[:limit]:
            record = inventory.rows[row]
            fields = [f"line {record.line}" if record.line else "", record.raw_path, inventory.errors[row]]
            yield "  " + ": ".join(filter(None, fields))
        if len(rows) > limit:
            # A row with a digest was rejected for its bit depth. `mtl check` has no model, so it can't tell.
            hint = "" if inventory.digests[rows[limit]] else "; mtl check --json lists them all"
            yield f"  and {len(rows) - limit:,} more{hint}."
