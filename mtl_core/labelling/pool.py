"""Load the labelled data and the pool as one inventory, and find the rows that are worth labelling."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from mtl_core.data.inventory_builder import format_unreadable_error, inspect_records
from mtl_core.data.loading import load_inventory
from mtl_core.data.readers.combination import combine_listings
from mtl_core.data.readers.image_paths import has_image_suffix, walk_images
from mtl_core.data.readers.listing import ImageEntry, Listing
from mtl_core.data.readers.locations import read_location, validate_location
from mtl_core.data.readers.sources import LabelledRows
from mtl_core.data.readers.task_specs import parse_task_spec
from mtl_core.data.records import ImageRecord, Inventory, SubjectColumn
from mtl_core.data.splits.groups import compute_groups
from mtl_core.data.staging.labelled import read_staged
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices
from mtl_core.labelling.source_tables import TableHeader
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.data import NO_GROUP, SourceSettings
from mtl_core.settings.selection import SelectSettings
from mtl_core.settings.types import list_locations

_DEFAULT_TASK_NAME = "label"


def load_pool_inventory(settings: SelectSettings, headers: Sequence[TableHeader | None]) -> Inventory:
    """Return the rows of the data, followed by those of `pool` that it lacks. `headers` are the data's.

    `Inventory.columns` covers every row.
    """
    if _has_labels(settings, headers):
        inventory = load_inventory(settings)
        if not inventory.get_readable_indices():
            raise MtlError(format_unreadable_error(inventory))
        if not settings.pool:
            return inventory
        data = LabelledRows(
            name=inventory.name,
            task_names=inventory.task_names,
            task_types=inventory.task_types,
            rows=list(inventory.rows),
            errors=inventory.errors,
            subject_columns=inventory.subject_columns,
            notes=list(inventory.notes),
            columns=inventory.columns,
        )
    else:
        data = _declare_tasks(settings, headers)
        data = _append_rows(data, settings, "data")
    inventory = inspect_records(_append_rows(data, settings, "pool"))
    return replace(inventory, notes=tuple(dict.fromkeys(inventory.notes)))


def find_candidates(inventory: Inventory, notes: list[str]) -> Indices:
    """Return one unlabelled row of each set of near-duplicates that is new, in order of content.

    A row that an earlier batch listed is not new. Nor is one that is related to the user's held-out rows,
    since training would have to leave it out. Appends to `notes`.
    """
    if inventory.errors:
        paths = format_list((inventory.rows[row].raw_path for row in inventory.errors), 3)
        notes.append(f"Left out {format_count(len(inventory.errors), 'unreadable image')}: {paths}.")
    rows = np.array(sorted(inventory.get_readable_indices(), key=inventory.digests.__getitem__), np.intp)
    if not len(rows):
        raise MtlError(format_unreadable_error(inventory))
    records = [inventory.rows[row] for row in rows]
    is_held_out = np.array([record.split in ("val", "test") for record in records])
    is_labeled = np.array([any(record.labels) or bool(record.augmented_from) for record in records])
    is_listed = np.array([bool(record.selected_by) for record in records]) & ~is_labeled
    clusters = compute_groups(inventory, rows, include_near_duplicates=True, subject_column_indices=())
    # Under a fixed camera most frames are near-duplicates, and differ in what is to be labelled.
    has_fixed_camera = np.bincount(clusters).max() > len(rows) / 2
    if has_fixed_camera:
        clusters = compute_groups(inventory, rows, subject_column_indices=())
    groups = compute_groups(
        inventory,
        rows,
        include_near_duplicates=not has_fixed_camera,
        subject_column_indices=inventory.get_subject_column_indices("named", "likely"),
    )
    is_new = ~is_labeled & ~is_listed & ~np.isin(groups, groups[is_held_out])
    indices = np.flatnonzero(is_new & ~np.isin(clusters, clusters[is_labeled | is_listed]))
    indices = np.sort(indices[np.unique(clusters[indices], return_index=True)[1]])
    skipped_counts = {
        "left blank in an earlier batch": is_listed.sum(),
        "in or related to your held-out splits": (~is_labeled & ~is_listed & ~is_new).sum(),
        "with a duplicate in the data or the pool": is_new.sum() - len(indices),
    }
    notes += [
        f"Skipped {format_count(int(count), 'unlabelled image')} {reason}."
        for reason, count in skipped_counts.items()
        if count
    ]
    return np.asarray(rows[indices])


def _has_labels(settings: SelectSettings, headers: Sequence[TableHeader | None]) -> bool:
    """Return False only if every source of the data is a table whose task columns are empty."""
    tables = [header for header in headers if header]
    if len(tables) < len(headers):
        return True
    filled = {normalize_name(name) for table in tables for name in table.filled_columns}
    filled -= {"split", *map(normalize_name, settings.group)}
    if not settings.tasks:
        return bool(filled)
    empty = {normalize_name(name) for table in tables for name in table.empty_columns} - filled
    return bool(filled) and not empty >= {
        normalize_name(parse_task_spec(text, ()).name) for text in settings.tasks
    }


def _declare_tasks(settings: SelectSettings, headers: Sequence[TableHeader | None]) -> LabelledRows:
    """Return no rows, with the tasks that `tasks` names, or else the data's empty columns."""
    group_names = () if settings.group == NO_GROUP else settings.group
    reserved_keys = {"split", *map(normalize_name, group_names)}
    empty_columns = [name for header in headers if header for name in header.empty_columns]
    names = [name for name in dict.fromkeys(empty_columns) if normalize_name(name) not in reserved_keys]
    specs = [parse_task_spec(text, names) for text in settings.tasks or names or [_DEFAULT_TASK_NAME]]
    return LabelledRows(
        name="",
        task_names=tuple(spec.name for spec in specs),
        task_types=tuple(spec.task_type or "label" for spec in specs),
        rows=[],
        errors={},
        subject_columns=tuple(SubjectColumn(name, "named") for name in group_names),
        notes=[],
        columns={name: [] for name in (*(spec.name for spec in specs), *group_names)},
    )


def _append_rows(data: LabelledRows, settings: SelectSettings, key: str) -> LabelledRows:
    """Append, without labels, the images in the setting `key` that `data` doesn't list."""
    if not (locations := getattr(settings, key)):
        return data
    update = {"data": locations, "val": None, "test": None}
    source = read_staged(settings.model_copy(update=update), partial(_read_unlabelled_rows, data, f"--{key}"))
    resolve_directory = cache(
        Path.resolve
    )  # The two sources may reach one directory through different links.
    known_paths = {resolve_directory(record.path.parent) / record.path.name for record in data.rows}
    indices = [
        index
        for index, record in enumerate(source.rows)
        if resolve_directory(record.path.parent) / record.path.name not in known_paths
    ]
    errors = {
        row: source.errors[index]
        for row, index in enumerate(indices, len(data.rows))
        if index in source.errors
    }
    return replace(
        data,
        name=data.name or source.name,
        rows=[*data.rows, *(source.rows[index] for index in indices)],
        errors=data.errors | errors,
        columns={
            name: [
                *cells,
                *[""] * (len(data.rows) - len(cells)),
                *(source.columns[name][index] for index in indices),
            ]
            for name, cells in data.columns.items()
        },
    )


def _read_unlabelled_rows(data: LabelledRows, option: str, settings: SourceSettings) -> LabelledRows:
    """Read `settings.data` as rows without labels, and with the other columns and the subjects of `data`."""
    paths = [validate_location(path, option, settings) for path in list_locations(settings.data)]
    listing = combine_listings([_list_images(path, option, settings) for path in paths])
    # The directory levels of another source don't correspond to those of the data.
    subjects = [
        [""] * len(listing.entries) if column.is_directory_level else listing.get_group_cells(column.name)
        for column in data.subject_columns
    ]
    rows = [
        ImageRecord(
            source=entry.table or listing.source,
            line=entry.line,
            raw_path=entry.raw_path,
            path=entry.path,
            labels=("",) * len(data.task_names),
            split=entry.split,
            subjects=tuple(cells[index] for cells in subjects),
            selected_by=entry.selected_by,
        )
        for index, entry in enumerate(listing.entries)
    ]
    return replace(
        data,
        name=(paths[0] if paths[0].is_dir() else paths[0].parent).name or "model",
        rows=rows,
        errors={index: entry.error for index, entry in enumerate(listing.entries) if entry.error},
        columns={
            name: listing.columns[column] if (column := listing.find_column(name)) else [""] * len(rows)
            for name in data.columns
        },
    )


def _list_images(path: Path, option: str, settings: SourceSettings) -> Listing:
    """List a table's rows, or the images in a directory, whose subdirectories are not labels."""
    if not (path.is_dir() or has_image_suffix(path.name)):
        return replace(read_location(path, settings), has_header=True)
    images = list(walk_images(path)) if path.is_dir() else [path]
    if not images:
        raise MtlError(f"{option} {path} contains no images. Pass a directory of images, or a table of them.")
    entries = [ImageEntry(None, image.relative_to(path.parent).as_posix(), image) for image in images]
    return Listing(source=path, entries=entries, columns={}, has_header=True)
