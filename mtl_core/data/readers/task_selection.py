"""Select a listing's task columns and their task types. If either is ambiguous, the error lists options."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from mtl_core.data.readers.column_roles import (
    CATEGORICAL_ROLES,
    IGNORABLE_ROLES,
    TASK_CANDIDATE_ROLES,
    ColumnRole,
    infer_column_role,
    is_identifier_name,
    is_subset_name,
)
from mtl_core.data.readers.indicator_columns import (
    combine_indicator_columns,
    find_one_hot_groups,
    parse_booleans,
    resolve_column_expression,
)
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.slice_column import get_slice_name
from mtl_core.data.readers.subject_columns import resolve_group_columns
from mtl_core.data.readers.subject_detection import infer_task_subject_certainty
from mtl_core.data.readers.tag_parsing import parse_list
from mtl_core.data.readers.tag_rows import is_long_format
from mtl_core.data.readers.task_specs import TaskSpec, format_task_specs, parse_task_spec
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_count, format_list, truncate_middle
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.data import SourceSettings

_MAX_SUGGESTIONS = 12
# Columns with these roles are suggested as additions to the most likely tasks.
_UNLIKELY_TASK_ROLES = {
    ColumnRole.NUMBERS_OR_LABELS,
    ColumnRole.NUMBERS,
    ColumnRole.NUMBERS_OR_TAGS,
    ColumnRole.HIGH_CARDINALITY,
    ColumnRole.SUBSET_FLAG,
}


@dataclass(frozen=True)
class TaskSelection:
    listing: Listing  # has one column named after each task
    task_types: dict[str, str]  # task name -> task type name
    ignored_columns: list[str]  # each formatted as "name (role)"


def select_tasks(
    listing: Listing, settings: SourceSettings, reserved_columns: Collection[str] = ()
) -> TaskSelection:
    """Select the columns that `settings.tasks` names, or else infer the tasks from the column roles.

    In a listing without a header, names that match no column rename the inferred tasks in order. No
    task is inferred from `reserved_columns`.
    """
    specs = [parse_task_spec(text, listing.columns) for text in settings.tasks]
    if len({normalize_name(spec.name) for spec in specs}) < len(specs):
        raise MtlError(f"--tasks {format_task_specs(specs)} names a task twice. Name each task once.")
    group_columns = resolve_group_columns(listing, settings.group)
    one_hot_groups = find_one_hot_groups(listing.columns) if listing.has_header else {}
    if any(listing.has_header or listing.find_column(spec.name) or spec.indicator_columns for spec in specs):
        return _select_explicit_tasks(listing, specs, one_hot_groups, settings)

    for name, indicator_names in one_hot_groups.items():
        listing = _merge_indicator_columns(listing, TaskSpec(name), indicator_names)
    reserved = {*group_columns, *reserved_columns, listing.find_column(get_slice_name(settings) or "")}
    roles = _infer_roles(listing, [name for name in listing.columns if name not in reserved], settings)
    candidates = [name for name, role in roles.items() if role in TASK_CANDIDATE_ROLES]
    annotated = [name for name in candidates if name in listing.annotation_columns]
    # If no other column can be a task, unique integers may be regression targets.
    task_names = (
        annotated
        or candidates
        or [
            name
            for name, role in roles.items()
            if role is ColumnRole.UNIQUE_INTEGERS and not is_identifier_name(name)
        ]
    )
    ignored_columns = [
        f"{name} ({role.description})" for name, role in roles.items() if name not in task_names
    ]
    if not task_names:
        raise _build_no_tasks_error(listing, ignored_columns)
    if specs:
        label_columns = [
            name for name in task_names if roles[name] in (ColumnRole.LABELS, ColumnRole.LABELS_OR_NUMBERS)
        ]
        listing = _rename_columns(
            listing, label_columns if len(label_columns) == len(specs) else task_names, specs
        )
    else:
        if len(task_names) > 1 and not annotated and _has_ambiguous_role(listing, roles):
            raise _build_ambiguous_tasks_error(listing, roles, task_names)
        specs = [TaskSpec(name) for name in task_names]
    return TaskSelection(listing, _resolve_task_types(listing, specs, settings), ignored_columns)


def _select_explicit_tasks(
    listing: Listing, specs: list[TaskSpec], one_hot_groups: Mapping[str, list[str]], settings: SourceSettings
) -> TaskSelection:
    for spec in specs:
        if spec.indicator_columns:
            indicator_names = resolve_column_expression(listing, spec.indicator_columns)
        else:
            indicator_names = one_hot_groups.get(spec.name, [])
        if indicator_names:
            listing = _merge_indicator_columns(listing, spec, indicator_names)
    specs = [replace(spec, name=_require_column(listing, spec.name)) for spec in specs]
    return TaskSelection(listing, _resolve_task_types(listing, specs, settings), [])


def _infer_role(listing: Listing, name: str, settings: SourceSettings) -> ColumnRole:
    role = (
        ColumnRole.INDEX
        if name.startswith("Unnamed: ")
        else infer_column_role(listing.get_original_cells(name))
    )
    if (
        "label" in role.task_types
        and role in TASK_CANDIDATE_ROLES
        and is_long_format(listing, listing.columns[name])
    ):
        return role if role in _UNLIKELY_TASK_ROLES else ColumnRole.ROW_PER_TAG
    has_label_names = normalize_name(name) in map(normalize_name, settings.label_names)
    if has_label_names and role not in (ColumnRole.CONSTANT, ColumnRole.TAGS_OR_LABELS):
        return role if role is ColumnRole.TAGS else ColumnRole.LABELS
    # A directory holds the images of one class, whatever the syntax of its name.
    return (
        ColumnRole.LABELS
        if listing.is_image_directory and role not in (*IGNORABLE_ROLES, ColumnRole.HIGH_CARDINALITY)
        else role
    )


def _infer_roles(listing: Listing, names: list[str], settings: SourceSettings) -> dict[str, ColumnRole]:
    """Infer the role of each column, and reclassify the task candidates that look like subject ids."""
    roles = {name: _infer_role(listing, name, settings) for name in names}
    for name in names:
        if (
            roles[name] is ColumnRole.LABELS
            and is_subset_name(name)
            and parse_booleans(listing.columns[name])
        ):
            roles[name] = ColumnRole.SUBSET_FLAG
    candidates = {
        name: listing.get_original_cells(name) for name in names if roles[name] in TASK_CANDIDATE_ROLES
    }
    if settings.group or len(settings.tasks) == len(candidates):
        return roles
    # In order of decreasing cardinality, so that the most likely task is the one that remains.
    for name in sorted(candidates, key=lambda name: -len(set(candidates[name]))):
        other_columns = [
            cells
            for other, cells in candidates.items()
            if other != name and roles[other] in TASK_CANDIDATE_ROLES
        ]
        if not other_columns or "label" not in roles[name].task_types:
            continue
        certainty = infer_task_subject_certainty(name, candidates[name], other_columns)
        if certainty == "likely":
            roles[name] = ColumnRole.SUBJECTS
        elif certainty:
            roles[name] = (
                ColumnRole.NUMBERS_OR_LABELS
                if "number" in roles[name].task_types
                else ColumnRole.HIGH_CARDINALITY
            )
    return roles


def _has_ambiguous_role(listing: Listing, roles: Mapping[str, ColumnRole]) -> bool:
    unambiguous_roles = CATEGORICAL_ROLES | IGNORABLE_ROLES
    if listing.is_image_directory:  # A level of subject ids does not make the other levels ambiguous.
        unambiguous_roles.add(ColumnRole.SUBJECTS)
    return not unambiguous_roles.issuperset(roles.values())


def _resolve_task_types(listing: Listing, specs: list[TaskSpec], settings: SourceSettings) -> dict[str, str]:
    roles = {spec.name: _infer_role(listing, spec.name, settings) for spec in specs if not spec.task_type}
    if ambiguous_roles := {name: role for name, role in roles.items() if len(role.task_types) > 1}:
        raise _build_ambiguous_types_error(listing, ambiguous_roles, specs)
    return {spec.name: spec.task_type or roles[spec.name].task_types[0] for spec in specs}


def _merge_indicator_columns(listing: Listing, spec: TaskSpec, indicator_names: list[str]) -> Listing:
    """Replace the indicator columns with one column named after the task."""
    if listing.find_column(spec.name) not in (None, *indicator_names):
        raise MtlError(
            f"{listing.source} already has a column named {spec.name}. Give the task {spec} another name."
        )
    cells = combine_indicator_columns(listing, indicator_names)
    if spec.task_type in ("label", "number"):
        for cell in dict.fromkeys(cells):
            if len(parse_list(cell) or ()) > 1:
                multilabel_spec = replace(spec, task_type="set")
                raise MtlError(
                    f"{listing.format_location(cells.index(cell))} is positive in several columns: {cell}; "
                    f"expected at most one. Correct the row, or declare the task as {multilabel_spec}."
                )
    columns = {name: column for name, column in listing.columns.items() if name not in indicator_names}
    note = f"Took the columns {format_list(indicator_names)} as one task, {spec.name}."
    return replace(listing, columns=columns | {spec.name: cells}, notes=[*listing.notes, note])


def _rename_columns(listing: Listing, column_names: list[str], specs: list[TaskSpec]) -> Listing:
    if len(specs) != len(column_names):
        raise MtlError(
            f"--tasks gives {format_count(len(specs), 'name')}, but {listing.source} has labels in "
            f"{format_list(column_names, 20)}. Give one name per column in that order, or select from these."
        )
    new_names = {column: spec.name for column, spec in zip(column_names, specs, strict=True)}
    return replace(
        listing, columns={new_names.get(name, name): cells for name, cells in listing.columns.items()}
    )


def _require_column(listing: Listing, name: str) -> str:
    if column := listing.find_column(name):
        return column
    if listing.find_column(name.rpartition(":")[0]):
        raise MtlError(f"--tasks has {name!r}, whose task type is unknown. Use label, set or number.")
    fix = f"Choose from: {format_list(listing.columns, 30)}." if listing.columns else "Add the column."
    raise MtlError(f"--tasks names {name!r}, but that column is missing or empty in {listing.source}. {fix}")


def _build_no_tasks_error(listing: Listing, ignored_columns: list[str]) -> MtlError:
    sentences = [f"Found no labels in {listing.source}.", *listing.notes]
    if ignored_columns:
        sentences.append(f"Ignored columns: {format_list(ignored_columns, 20)}.")
    sentences.append(
        "A task requires a column or directory level with at least 2 labels; "
        "add one, or name one with --tasks."
    )
    return MtlError(" ".join(sentences) + listing.missing_labels_hint)


def _is_offered(name: str, role: ColumnRole) -> bool:
    """Return whether a column is suggested as a task: a possible target, such as `price`, but no id."""
    is_possible_target = role in TASK_CANDIDATE_ROLES or role is ColumnRole.UNIQUE_INTEGERS
    return is_possible_target and not is_identifier_name(name)


def _build_ambiguous_tasks_error(
    listing: Listing, roles: Mapping[str, ColumnRole], candidates: list[str]
) -> AmbiguousDataError:
    candidates = [name for name in candidates if _is_offered(name, roles[name])] or candidates
    likely_names = [name for name in candidates if roles[name] not in _UNLIKELY_TASK_ROLES] or candidates
    specs = [
        TaskSpec(name, "" if roles[name] is ColumnRole.LABELS else roles[name].task_types[0])
        for name in likely_names
    ]
    heading = f"{listing.source} has columns that are not categorical labels, and several could be tasks:"
    return _build_ambiguity_error(heading, listing, roles, specs)


def _build_ambiguous_types_error(
    listing: Listing, roles: Mapping[str, ColumnRole], specs: list[TaskSpec]
) -> AmbiguousDataError:
    likely_specs = [
        replace(spec, task_type=roles[spec.name].task_types[0]) if spec.name in roles else spec
        for spec in specs
    ]
    heading = f"The task type of {format_list(roles, 20)} in {listing.source} is ambiguous:"
    return _build_ambiguity_error(heading, listing, roles, likely_specs)


def _build_ambiguity_error(
    heading: str, listing: Listing, roles: Mapping[str, ColumnRole], likely_specs: list[TaskSpec]
) -> AmbiguousDataError:
    """Describe each column in `roles`, and suggest `likely_specs` and its single-column variations."""
    name_width, lines = max(map(len, roles)), [heading]
    suggestions = {format_task_specs(likely_specs): "most likely"}
    rare_suggestions: dict[
        str, str
    ] = {}  # They come last, so that the limit drops no column's likeliest type.
    for name, role in roles.items():
        values = [
            truncate_middle(" ".join(cell.split()), 24)
            for cell in dict.fromkeys(listing.columns[name])
            if cell
        ]
        examples = format_list(map(repr, values), 3)
        lines.append(f"  {name:{name_width}}  {role.description:27}  {examples}")
        if any(spec.name == name for spec in likely_specs):
            for task_type in role.task_types[1:]:
                specs = [
                    replace(spec, task_type=task_type) if spec.name == name else spec for spec in likely_specs
                ]
                suggestions[format_task_specs(specs)] = f"if {name} is a {task_type}"
        elif _is_offered(name, role):
            for task_type in role.task_types[: 1 if role is ColumnRole.UNIQUE_INTEGERS else None]:
                specs = [*likely_specs, TaskSpec(name, task_type)]
                target = suggestions if task_type == role.task_types[0] else rare_suggestions
                target[format_task_specs(specs)] = f"to also train on {name}, as a {task_type}"
    for name in (name for name, role in roles.items() if role is ColumnRole.SUBSET_FLAG):
        booleans = parse_booleans(listing.columns[name]) or {}
        option = shlex.quote(f"{name}:test={max(booleans, key=booleans.__getitem__)}")
        lines.append(f"If {name} marks the test rows, also pass --split-column {option}.")
    if ColumnRole.ROW_PER_TAG in roles.values():
        lines.append(
            "As a set, the rows of an image are merged. As a label, each remains a separate example."
        )
    suggestions |= rare_suggestions
    return AmbiguousDataError("\n".join(lines), "tasks", dict(list(suggestions.items())[:_MAX_SUGGESTIONS]))
