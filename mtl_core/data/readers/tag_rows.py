"""Tables in long format, which have one row for each tag of an image."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtl_core.data.readers.column_roles import ColumnRole, infer_column_role
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.tag_parsing import format_tags, parse_list, split_tags
from mtl_core.inference.task import Task
from mtl_core.runtime.text_normalization import normalize_text

# Fewer images with several values are annotation errors, which are reported as label conflicts.
_MIN_MULTI_VALUE_FRACTION = 0.05
_MIN_MULTI_VALUE_COUNT = 3


def is_long_format(listing: Listing, cells: Sequence[str]) -> bool:
    """Return whether many images have several rows with different values in `cells`."""
    if not listing.has_repeated_images:
        return False
    values_by_image = _collect_values(listing, cells)
    count = sum(
        len(values) > 1 and len(set(map(normalize_text, values))) > 1 for values in values_by_image.values()
    )
    return count >= max(_MIN_MULTI_VALUE_FRACTION * len(values_by_image), _MIN_MULTI_VALUE_COUNT)


def merge_tag_rows(
    listing: Listing, cells_by_task: Mapping[str, Sequence[str]], tasks: Sequence[Task], notes: list[str]
) -> tuple[list[int], dict[str, list[str]]]:
    """Give each image the union of its rows' tags. Return the rows to keep, and each task's cells in them.

    Rows of one image remain separate only if they differ in their split or in another task.
    Appends to `notes`.
    """
    columns = {task.name: list(cells_by_task[task.name]) for task in tasks if task.name in cells_by_task}
    multilabel_tasks = {task.name for task in tasks if task.type_name == "set"}
    indices = list(range(len(listing.entries)))
    if not multilabel_tasks or not listing.has_repeated_images:
        return indices, columns
    for name in columns.keys() & multilabel_tasks:
        columns[name] = _merge_cells(listing, columns[name])
    first_index_by_row: dict[object, int] = {}
    for index, (entry, *cells) in enumerate(zip(listing.entries, *columns.values(), strict=True)):
        first_index_by_row.setdefault(index if entry.error else (entry.path, entry.split, *cells), index)
    indices = list(first_index_by_row.values())
    if len(indices) < len(listing.entries):
        notes.append(
            f"Merged {len(listing.entries):,} rows of {listing.source.name} into {len(indices):,}, by image."
        )
    return indices, {name: [cells[index] for index in indices] for name, cells in columns.items()}


def _collect_values(listing: Listing, cells: Sequence[str]) -> dict[Path, set[str]]:
    values_by_image: dict[Path, set[str]] = defaultdict(set)
    for entry, cell in zip(listing.entries, cells, strict=True):
        if cell and not entry.error:
            values_by_image[entry.path].add(cell)
    return values_by_image


def _merge_cells(listing: Listing, cells: list[str]) -> list[str]:
    values_by_image = _collect_values(listing, cells)
    if all(len(values) == 1 for values in values_by_image.values()):
        return [
            next(iter(values_by_image.get(entry.path, [cell])))
            for entry, cell in zip(listing.entries, cells, strict=True)
        ]
    role = infer_column_role(cells)
    has_sets = role is ColumnRole.TAGS or ("set" in role.task_types and not is_long_format(listing, cells))
    tags_by_cell = split_tags(cells)  # It omits the cells that are missing values.
    if not has_sets:
        tags_by_cell = {
            cell: [cell] if parse_list(cell) is None else tags for cell, tags in tags_by_cell.items()
        }
    cell_by_image = {
        path: format_tags(tag for value in values for tag in tags_by_cell.get(value, ()))
        for path, values in values_by_image.items()
        if any(value in tags_by_cell for value in values)
    }
    return [cell_by_image.get(entry.path, cell) for entry, cell in zip(listing.entries, cells, strict=True)]
