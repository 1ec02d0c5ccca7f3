"""Read the tables and directories that the settings name into one list of labelled rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mtl_core.data.readers.combination import combine_listings
from mtl_core.data.readers.directory_rows import add_row_directory_candidate
from mtl_core.data.readers.image_directories import apply_path_splits
from mtl_core.data.readers.item_columns import (
    ItemCells,
    fill_item_labels,
    find_item_tasks,
    read_item_cells,
    reject_task_columns,
    resolve_item_schema,
)
from mtl_core.data.readers.label_normalization import parse_label_names
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.locations import apply_side_files, read_location
from mtl_core.data.readers.slice_column import read_slice_cells
from mtl_core.data.readers.source_listings import read_training_listings, validate_data_locations
from mtl_core.data.readers.subject_columns import (
    list_subject_candidates,
    match_model_subjects,
    read_named_subjects,
)
from mtl_core.data.readers.table_layout import (
    AUGMENT_GROUP_COLUMN,
    AUGMENT_SPLIT_COLUMN,
    AUGMENT_TASKS_COLUMN,
)
from mtl_core.data.readers.tag_parsing import parse_list, split_tags
from mtl_core.data.readers.tag_rows import merge_tag_rows
from mtl_core.data.readers.task_cells import parse_task_columns
from mtl_core.data.readers.task_matching import match_tasks
from mtl_core.data.readers.task_selection import select_tasks
from mtl_core.data.readers.task_specs import TaskSpec, parse_task_spec
from mtl_core.data.records import ImageRecord, SubjectCandidate, SubjectColumn
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import NO_ITEMS, ItemSchema
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text, parse_split_name
from mtl_core.settings.data import (
    NO_GROUP,
    SourceSettings,
    split_name_pattern,
)
from mtl_core.settings.loading import replace_settings


@dataclass(frozen=True, kw_only=True)
class LabelledRows:
    """The rows of all sources, before their images are inspected. The fields are as in `Inventory`."""

    name: str
    task_names: tuple[str, ...]
    task_types: tuple[str, ...]
    rows: list[ImageRecord]
    errors: dict[int, str]  # row index -> why its file was not found
    subject_columns: tuple[SubjectColumn, ...]
    notes: list[str]
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    subject_candidates: Sequence[SubjectCandidate] = ()  # tested once the images are inspected
    item_schema: ItemSchema = NO_ITEMS
    slice_cells: Sequence[str] = ()  # one per row, if `slice_by` names a column that is not a task


def read_for_training(settings: SourceSettings, *, run_format: int | None = None) -> LabelledRows:
    """Read `--data`, with `--val` and `--test` if set, and select the tasks and the subject columns.

    The sources of a stored run are read by the rules of its `run_format`.
    """
    notes: list[str] = []
    primary, held_out = read_training_listings(settings, run_format, notes)
    # `mtl augment` stores a part of the file name as a column, which its source was not stratified by.
    all_columns = {name: cells for name, cells in primary.columns.items() if not split_name_pattern(name)}
    primary, settings = _restore_augment_settings(primary, settings)

    schema = resolve_item_schema(primary, settings)
    selection = select_tasks(primary, settings, [schema.item_source, *schema.input_types])
    primary = selection.listing
    reject_task_columns(schema, primary, selection.task_types)
    tasks = [Task(name, (), task_type) for name, task_type in selection.task_types.items()]
    specs = (TaskSpec(task.name, "" if task.type_name == "label" else task.type_name) for task in tasks)
    notes.append(f"Tasks: {', '.join(map(str, specs))}.")
    if selection.ignored_columns:
        ignored = format_list(selection.ignored_columns, 20)
        notes.append(f"Passed over {ignored}. Name the tasks with --tasks to change that.")

    raw_columns: list[Mapping[str, Sequence[str]]] = [primary.columns]
    for listing in held_out:
        labels_by_task = {task.name: _collect_raw_labels(primary.columns[task.name]) for task in tasks}
        by_name = primary.has_header and listing.has_header
        matched_columns, _ = match_tasks(listing, labels_by_task, notes, by_name=by_name)
        raw_columns.append(matched_columns)
    listings = [primary, *held_out]
    if run_format not in (1, 2):
        for index, listing in enumerate(listings):
            rows, raw_columns[index] = merge_tag_rows(listing, raw_columns[index], tasks, notes)
            listings[index] = listing.select_rows(rows)
            if listing is primary:
                all_columns = {
                    name: list(raw_columns[0].get(name) or (cells[row] for row in rows))
                    for name, cells in all_columns.items()
                }
    cells_by_task = parse_task_columns(listings, raw_columns, tasks, settings, notes)
    items = find_item_tasks(read_item_cells(listings, schema, notes), cells_by_task, notes)
    excluded_names = [*selection.task_types, *items.column_names]
    candidates = [] if settings.group else _list_candidates(listings, excluded_names, cells_by_task)
    data = _assemble_rows(listings, cells_by_task, items, settings, notes)
    return replace(data, columns=all_columns, subject_candidates=candidates)


def read_for_scoring(
    settings: SourceSettings,
    tasks: Sequence[Task],
    split: str | None,
    model_group: Sequence[str],
    item_schema: ItemSchema = NO_ITEMS,
) -> LabelledRows:
    """Read one split of `--data` for the `tasks` of a model: `split`, else test, else val, else all rows.

    `model_group` names the model's subject columns. `--group` overrides it, and the data may lack them.
    """
    task_settings = replace_settings(settings, tasks=[task.name for task in tasks])
    paths = validate_data_locations(settings)
    listing = combine_listings([read_location(path, task_settings) for path in paths])
    is_held_out_source = not split and parse_split_name(listing.source.stem) in ("val", "test")
    if not (is_held_out_source or settings.split_column):
        listing = apply_path_splits(listing)
    # A table already says which rows to score, so other files select among them only on request.
    read_splits = bool(split or settings.split_column) or (
        any(map(Path.is_dir, paths)) and not is_held_out_source
    )
    listing = apply_side_files(listing, task_settings, read_splits=read_splits, strict=False)
    notes: list[str] = []
    listing = _drop_training_only_rows(_select_scoring_split(listing, split, notes), notes)

    labels_by_task = {task.name: task.labels for task in tasks}
    label_names = parse_label_names(settings.label_names, list(labels_by_task), "keep")
    accepted_values = {name: (*labels, *label_names.get(name, ())) for name, labels in labels_by_task.items()}
    matched_columns, used_columns = match_tasks(listing, accepted_values, notes, by_name=listing.has_header)
    rows, task_columns = merge_tag_rows(listing, matched_columns, tasks, notes)
    listing = listing.select_rows(rows)
    cells_by_task = parse_task_columns([listing], [task_columns], tasks, settings, notes)
    items = read_item_cells([listing], item_schema, notes)
    data = _assemble_rows([listing], cells_by_task, items, settings, notes)
    if settings.group or tuple(model_group) == NO_GROUP:
        return data
    candidates = _list_candidates([listing], [*used_columns, *items.column_names], cells_by_task)
    model_group = [name for name in model_group if SubjectColumn(name, "named") not in items.subjects]
    return replace(
        data, subject_candidates=match_model_subjects(listing, model_group, candidates, labels_by_task)
    )


def read_for_prediction(settings: SourceSettings, item_schema: ItemSchema) -> LabelledRows:
    """Read every row of `--data` with the columns of `item_schema`, and without labels."""
    listing = combine_listings([read_location(path, settings) for path in validate_data_locations(settings)])
    return _assemble_rows([listing], {}, read_item_cells([listing], item_schema, []), settings, [])


def _list_candidates(
    listings: list[Listing], excluded_names: Collection[str], cells_by_task: Mapping[Task, Sequence[str]]
) -> list[SubjectCandidate]:
    return add_row_directory_candidate(
        listings, list_subject_candidates(listings, excluded_names, cells_by_task)
    )


def _restore_augment_settings(listing: Listing, settings: SourceSettings) -> tuple[Listing, SourceSettings]:
    """Drop the metadata columns of `mtl augment`, and use the `group` and `tasks` in them as defaults."""
    columns = {name: cells for name, cells in listing.columns.items() if name != AUGMENT_SPLIT_COLUMN}
    recorded_values = {
        key: next(filter(None, columns.pop(column)), "")
        for key, name in (("group", AUGMENT_GROUP_COLUMN), ("tasks", AUGMENT_TASKS_COLUMN))
        if (column := listing.find_column(name))
    }
    recorded = replace_settings(settings, **recorded_values)
    recorded_specs = {normalize_name(parse_task_spec(text, columns).name): text for text in recorded.tasks}
    tasks = [recorded_specs.get(normalize_name(text), text) for text in settings.tasks] or recorded.tasks
    settings = replace_settings(settings, tasks=tasks, group=settings.group or recorded.group)
    return replace(listing, columns=columns), settings


def _select_scoring_split(listing: Listing, requested_split: str | None, notes: list[str]) -> Listing:
    available_splits = listing.get_splits()
    if requested_split:
        split = parse_split_name(requested_split)
        if split not in available_splits:
            choices = format_list(sorted(available_splits))
            fix = f"Choose from: {choices}." if choices else "It has no splits, so do not specify one."
            raise MtlError(f"{listing.source} has no split {requested_split!r}. {fix}")
    else:
        split = next((name for name in ("test", "val") if name in available_splits), None)
    if split:
        notes.append(f"Scored the {split} split of {listing.source.name}.")
        return listing.select_splits({split})
    if available_splits:
        notes.append(f"Scored all of {listing.source.name}, which has no validation or test split.")
    return listing


def _drop_training_only_rows(listing: Listing, notes: list[str]) -> Listing:
    unbiased_rows = [index for index, entry in enumerate(listing.entries) if not entry.is_training_only]
    if not (selected_count := len(listing.entries) - len(unbiased_rows)):
        return listing
    description = f"{format_count(selected_count, 'row')} that `mtl select` chose as hard cases"
    if not unbiased_rows:
        raise MtlError(f"{listing.source} has only {description}. To score them, delete the mtl_ columns.")
    notes.append(f"Left out {description}: they would bias the scores.")
    return listing.select_rows(unbiased_rows)


def _collect_raw_labels(cells: Sequence[str]) -> set[str]:
    """Return the distinct cells, with each list literal replaced by its items."""
    tags_by_cell = split_tags([cell for cell in set(cells) if parse_list(cell) is not None])
    return (set(cells) - tags_by_cell.keys()).union(*tags_by_cell.values())


def _assemble_rows(
    listings: list[Listing],
    cells_by_task: dict[Task, list[str]],
    items: ItemCells,
    settings: SourceSettings,
    notes: list[str],
) -> LabelledRows:
    entries = [(entry.table or listing.source, entry) for listing in listings for entry in listing.entries]
    notes = [note for listing in listings for note in listing.notes] + notes
    subjects = items.subjects | read_named_subjects(listings, settings.group)
    cells_by_task = fill_item_labels(items, cells_by_task)
    for column, cells in subjects.items():
        if missing_count := cells.count(""):
            row_count = format_count(missing_count, "row")
            notes.append(f"Found no {column.name} for {row_count}; each is a group of its own.")
    rows = [
        ImageRecord(
            source=source,
            line=entry.line,
            raw_path=entry.raw_path,
            path=entry.path,
            labels=tuple(cells[index] for cells in cells_by_task.values()),
            split=entry.split,
            subjects=tuple(cells[index] for cells in subjects.values()),
            augmented_from=entry.augmented_from,
            selected_by=entry.selected_by,
            is_training_only=entry.is_training_only,
            item=items.items[index],
            inputs=tuple(cells[index] for cells in items.inputs.values()),
        )
        for index, (source, entry) in enumerate(entries)
    ]
    return LabelledRows(
        name=_derive_dataset_name(listings[0].source),
        task_names=tuple(task.name for task in cells_by_task),
        task_types=tuple(task.type_name for task in cells_by_task),
        rows=rows,
        errors={index: entry.error for index, (_, entry) in enumerate(entries) if entry.error},
        subject_columns=tuple(subjects),
        item_schema=items.schema,
        slice_cells=read_slice_cells(listings, settings, (task.name for task in cells_by_task)),
        notes=notes,
    )


def _derive_dataset_name(source: Path) -> str:
    """Return the name of the source's directory, or of its parent if that is the training split."""
    directory = (source if source.is_dir() else source.parent).resolve()
    return (
        directory.parent if normalize_text(directory.name) in {"train", "training"} else directory
    ).name or "model"
