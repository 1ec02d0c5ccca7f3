"""Validating inferred subject columns: splitting by a wrong guess must be harmless."""

import shlex
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mtl_core.data.records import Inventory
from mtl_core.data.splits.groups import compute_subject_groups
from mtl_core.data.splits.singletons import find_singleton_groups
from mtl_core.data.splits.strata import compute_task_strata
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices
from mtl_core.runtime.formatting import format_list, format_percent
from mtl_core.settings.data import split_name_pattern
from mtl_core.tasks import get_task_type_by_name

MAX_GROUP_FRACTION = 0.5
_MIN_SCORED_LABEL_SIZE = 4  # A label with fewer rows may stay entirely in training, even without groups.


def validate_inferred_subjects(inventory: Inventory, rows: Indices) -> None:
    """Raise an error that lists the `--group` options, unless `rows` can be split by all inferred columns."""
    column_indices = inventory.get_subject_column_indices("likely", "ambiguous")
    if not column_indices or not (risk := _describe_grouping_risk(inventory, rows, column_indices)):
        return
    likely_indices = inventory.get_subject_column_indices("likely")
    if likely_indices and all(_is_indivisible(inventory, rows, index) for index in likely_indices):
        names = format_list([inventory.subject_columns[index].name for index in likely_indices], 20)
        raise MtlError(
            f"By {names}, the training rows of {inventory.rows[0].source} have only one subject, such as a "
            "video or a patient, for each label. Held-out images of the same subjects would inflate the "
            "scores. Add other subjects, or run the command again with one of these:\n"
            "  --val DATA    images of other subjects\n"
            "  --group none  if rows that share a value are independent, or the subjects are the labels"
        )
    safe_names = [
        inventory.subject_columns[index].name
        for index in likely_indices
        if not _describe_grouping_risk(inventory, rows, [index])
    ]
    raise build_grouping_error(inventory, risk, safe_names)


def build_grouping_error(inventory: Inventory, risk: str, safe_names: Sequence[str] = ()) -> MtlError:
    """Build an error with the `risk` of grouping by the inferred columns, and the `--group` options."""
    column_indices = inventory.get_subject_column_indices("likely", "ambiguous")
    column_names = [inventory.subject_columns[index].name for index in column_indices]
    return MtlError(
        f"{format_list(column_names, 20)} in {inventory.rows[0].source} may identify subjects, such as "
        f"patients, whose images must share a split. But {risk}. Run the command again with one of these:\n"
        + _format_group_options(column_names, safe_names)
    )


def _is_indivisible(inventory: Inventory, rows: Indices, column_index: int) -> bool:
    """Return whether no subject can be held out: there is only one, or each is the only one of a label."""
    groups = compute_subject_groups(inventory, rows, [column_index])
    singletons = [find_singleton_groups(strata, groups) for strata in compute_task_strata(inventory, rows)]
    return len(rows) > int(groups.max()) + 1 and bool(
        np.isin(groups, np.concatenate(singletons)).all() or not groups.any()
    )


def _describe_grouping_risk(inventory: Inventory, rows: Indices, column_indices: Sequence[int]) -> str | None:
    """Return why grouping `rows` by these subject columns may be harmful, or None if it is safe."""
    for column in (inventory.subject_columns[index] for index in column_indices):
        if column.certainty == "ambiguous":
            return f"{column.name} may hold labels or categories instead"
    groups = compute_subject_groups(inventory, rows, column_indices)
    max_group_size = np.bincount(groups).max()
    if max_group_size > max(MAX_GROUP_FRACTION * len(rows), 1):
        return (
            f"that would join {max_group_size:,} of {len(rows):,} rows "
            f"({format_percent(max_group_size / len(rows))}) in one group"
        )
    for task_index, task_name in enumerate(inventory.task_names):
        task_type = get_task_type_by_name(inventory.task_types[task_index])
        label_group_pairs = [
            (label, group)
            for row, group in zip(rows, groups.tolist(), strict=True)
            for label in task_type.parse_labels(inventory.rows[row].labels[task_index])
        ]
        group_counts = Counter(label for label, _ in set(label_group_pairs))
        for label, row_count in sorted(Counter(label for label, _ in label_group_pairs).items()):
            if row_count >= _MIN_SCORED_LABEL_SIZE and group_counts[label] == 1:
                return (
                    f"the {task_name} label {label!r} would be one group, which can't be in both the "
                    "training split and a held-out split"
                )
    return None


def _format_group_options(column_names: Sequence[str], safe_names: Sequence[str]) -> str:
    column_sets = [column_names]
    if 0 < len(safe_names) < len(column_names):
        column_sets.append(safe_names)
    elif len(column_names) > 1:
        column_sets += [[name] for name in column_names]
    options = [
        (format_group_option(names), f"keeps the rows of each {' and '.join(names)} in one split")
        for names in column_sets
    ]
    options.append(("--group none", "if rows that share a value are independent"))
    width = max(len(option) for option, _ in options)
    return "\n".join(f"  {option:{width}}  {description}" for option, description in options)


def format_group_option(column_names: Sequence[str]) -> str:
    """Format `--group` with the columns quoted as CSV fields and the patterns last, quoted for the shell."""
    patterns = [name for name in column_names if split_name_pattern(name)]
    fields = [
        '"' + name.replace('"', '""') + '"' if "," in name or '"' in name else name
        for name in column_names
        if name not in patterns
    ]
    return f"--group {shlex.quote(','.join([*fields, *patterns]))}"
