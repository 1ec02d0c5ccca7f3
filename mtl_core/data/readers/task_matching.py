"""Match the columns of a validation, test or scoring source to tasks that are already defined."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from mtl_core.data.readers.indicator_columns import (
    combine_indicator_columns,
    find_one_hot_groups,
    parse_booleans,
)
from mtl_core.data.readers.listing import Listing
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text


def match_tasks(
    listing: Listing, labels_by_task: Mapping[str, Collection[str]], notes: list[str], *, by_name: bool
) -> tuple[dict[str, Sequence[str]], list[str]]:
    """Return the raw cells of each task that `listing` has, and the columns that they come from.

    Columns are matched by name if `by_name`, and otherwise by label overlap. Appends to `notes`.
    """
    if by_name:
        column_by_task = {task: column for task in labels_by_task if (column := listing.find_column(task))}
    else:
        column_by_task = _match_by_label_overlap(listing, labels_by_task)
        pairs = format_list((f"{column} as {task}" for task, column in column_by_task.items()), 20)
        notes.append(f"Matched {listing.source.name} by its labels: {pairs}.")
    cells_by_task: dict[str, Sequence[str]] = {
        task: listing.columns[column] for task, column in column_by_task.items()
    }
    used_columns = list(column_by_task.values())
    for task, labels in labels_by_task.items():
        if task not in cells_by_task and (
            indicators := _find_indicator_columns(listing, labels, used_columns)
        ):
            cells_by_task[task] = combine_indicator_columns(listing, indicators)
            used_columns += indicators
    if not cells_by_task:
        raise MtlError(
            f"{listing.source} has labels for none of the tasks {format_list(labels_by_task, 20)}. "
            f"Its columns are: {format_list(listing.columns, 20) or 'none'}. "
            "Use the tasks' names as column names, and their labels as values."
        )
    if missing_tasks := [task for task in labels_by_task if task not in cells_by_task]:
        notes.append(f"{listing.source.name} has no labels for {format_list(missing_tasks, 20)}.")
    return cells_by_task, used_columns


def _find_indicator_columns(
    listing: Listing, labels: Collection[str], used_columns: Collection[str]
) -> list[str]:
    """Return the indicator columns named after `labels`, or the one-hot group that contains them all."""
    label_keys = set(map(normalize_name, labels))
    unused = {name: cells for name, cells in listing.columns.items() if name not in used_columns}
    names = [
        name for name, cells in unused.items() if normalize_name(name) in label_keys and parse_booleans(cells)
    ]
    if not names:
        return []
    return next((group for group in find_one_hot_groups(unused).values() if set(group) >= set(names)), names)


def _match_by_label_overlap(
    listing: Listing, labels_by_task: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """Return {task: column}, assigned greedily by the fraction of a column's cells that are task labels."""
    candidates = []
    for column_index, (column, cells) in enumerate(listing.columns.items()):
        counts = Counter(cells)
        for task_index, (task, labels) in enumerate(labels_by_task.items()):
            label_keys = set(map(normalize_text, labels)) - {""}
            if shared_values := {value for value in counts if normalize_text(value) in label_keys}:
                cell_fraction = sum(counts[value] for value in shared_values) / (len(cells) - counts[""])
                label_fraction = len(shared_values) / len(label_keys)
                priority = (-cell_fraction, -label_fraction, column != task, column_index, task_index)
                candidates.append((priority, task, column))
    column_by_task: dict[str, str] = {}
    for _, task, column in sorted(candidates):
        if task not in column_by_task and column not in column_by_task.values():
            column_by_task[task] = column
    # Regression and multilabel cells match no label, but a headerless table keeps its column order.
    unmatched_tasks = [task for task in labels_by_task if task not in column_by_task]
    unmatched_columns = [column for column in listing.columns if column not in column_by_task.values()]
    if not listing.is_image_directory and len(unmatched_tasks) == len(unmatched_columns):
        column_by_task |= dict(zip(unmatched_tasks, unmatched_columns, strict=True))
    return column_by_task
