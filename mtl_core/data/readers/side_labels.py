"""Find labels in the side files of an image directory that its directory names don't determine."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from mtl_core.data.readers.column_roles import (
    CATEGORICAL_ROLES,
    ColumnRole,
    infer_column_role,
    is_identifier_name,
)
from mtl_core.data.readers.diagnosis import describe_label_files, find_label_files
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.side_splits import get_list_split, is_split_column
from mtl_core.data.readers.side_tables import SideTable
from mtl_core.data.readers.subject_detection import infer_task_subject_certainty
from mtl_core.data.readers.task_specs import TaskSpec, format_task_specs, parse_task_spec
from mtl_core.errors import AmbiguousDataError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name

_LABEL_ROLES = CATEGORICAL_ROLES | {
    ColumnRole.TAGS_OR_LABELS,
    ColumnRole.LABELS_OR_NUMBERS,
    ColumnRole.NUMBERS_OR_LABELS,
    ColumnRole.NUMBERS,
}
_MAX_OFFERED_COLUMNS = 6


def apply_side_labels(
    listing: Listing, tables: Sequence[SideTable], entry_images: Sequence[int], tasks: Sequence[str]
) -> Listing:
    """Add the side columns that `tasks` names. Without `tasks`, raise if a file may hold other labels."""
    level_labels = list(zip(*listing.columns.values(), strict=True))
    cells_by_name: dict[str, dict[int, str]] = {}
    for table in tables:
        for name, cells in table.columns.items():
            if not is_split_column(table, name):
                cells_by_name.setdefault(name, {}).update(cells)
    columns = {
        name: [cells.get(image, "") for image in entry_images]
        for name, cells in cells_by_name.items()
        if 2 * len(cells) > len(entry_images) and not listing.find_column(name)
    }
    columns = {name: cells for name, cells in columns.items() if not _is_determined(cells, level_labels)}
    if not tasks:
        _reject_unused_labels(listing, tables, columns)
        return listing
    keys = {normalize_name(parse_task_spec(text, columns).name) for text in tasks}
    if not keys <= set(map(normalize_name, listing.columns | columns)):  # They rename the levels.
        return listing
    named_columns = {name: cells for name, cells in columns.items() if normalize_name(name) in keys}
    notes = [f"Took {name} from {_format_files(tables, name)}." for name in named_columns]
    return replace(listing, columns=listing.columns | named_columns, notes=[*listing.notes, *notes])


def _is_determined(cells: Sequence[str], labels: Sequence[Hashable]) -> bool:
    """Return whether `cells` is a function of `labels`, apart from its missing values."""
    pairs = {(label, cell) for label, cell in zip(labels, cells, strict=True) if cell}
    return len(pairs) == len({label for label, _ in pairs})


def _reject_unused_labels(
    listing: Listing, tables: Sequence[SideTable], columns: Mapping[str, list[str]]
) -> None:
    levels = {name: cells for name, cells in listing.columns.items() if len(set(cells) - {""}) > 1}
    if listing.tables and not levels:  # The error for missing labels suggests the tables as --data.
        return
    roles = {
        name: role
        for name, cells in columns.items()
        if (role := infer_column_role(cells)) in _LABEL_ROLES
        and not is_identifier_name(name)
        and infer_task_subject_certainty(name, cells, list(levels.values())) != "likely"
    }
    lines = [
        f"  {_format_files(tables, name)}: {name} ({role.description})"
        for name, role in list(roles.items())[:_MAX_OFFERED_COLUMNS]
    ]
    if not (levels or roles):
        return
    lines += [
        f"  {table.path}: names {len(table.images):,} of the images, in a format that is not read"
        for table in tables
        if not table.is_parsed
        and 2 * len(table.images) > len(listing.entries)
        and not get_list_split(table.path)
    ]
    label_files = find_label_files([entry.path for entry in listing.entries])
    directories = [file.parent for file in label_files]
    if label_files and not _is_determined(list(label_files.values()), directories):
        lines.append(describe_label_files(listing.source, next(iter(label_files))))
    if not lines:
        return
    choices = {format_task_specs(levels): "to use the directory names"} if levels else {}
    specs = [TaskSpec(name, role.task_types[0]) for name, role in roles.items()]
    for spec in specs[:_MAX_OFFERED_COLUMNS]:
        choices[format_task_specs([spec])] = f"to use only {spec.name}"
    if specs and len(choices) > 1:
        choices[format_task_specs([*levels, *specs[:_MAX_OFFERED_COLUMNS]])] = "to use all of them"
    heading = f"The labels of {listing.source} may be its directory names, or be in these files:"
    raise AmbiguousDataError("\n".join([heading, *lines]), "tasks", choices)


def _format_files(tables: Sequence[SideTable], column: str) -> str:
    return format_list((table.path.name for table in tables if column in table.columns), 3)
