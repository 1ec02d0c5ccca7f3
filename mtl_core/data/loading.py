"""Loading a dataset: read the tables and directories, inspect the images, and split the rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.input_leakage import reject_leaking_inputs
from mtl_core.data.intensity import fit_intensity, reject_incompatible_images
from mtl_core.data.inventory_builder import format_unreadable_error, inspect_records
from mtl_core.data.items import ItemTable
from mtl_core.data.readers.file_name_parts import extract_name_parts
from mtl_core.data.readers.sources import read_for_scoring, read_for_training
from mtl_core.data.records import NOT_AUGMENTED, ImageRecord, Inventory, SubjectColumn
from mtl_core.data.splits.assignment import SplitAssignment, assign_splits
from mtl_core.data.splits.groups import (
    compute_predefined_split_groups,
    hash_directory_subject,
    hash_file_name_subject,
    hash_row_subjects,
)
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.data.splits.holdout import resolve_split_seed
from mtl_core.data.splits.leakage import find_train_related_rows
from mtl_core.data.staging.labelled import read_staged
from mtl_core.data.staging.origins import replace_staged_paths, replace_staged_paths_in_errors
from mtl_core.data.validation import build_trainable_tasks, check_unseen_labels, find_singleton_deficits
from mtl_core.errors import MtlError
from mtl_core.inference.intensity import UNCHECKED, IntensityMapping
from mtl_core.inference.item_schema import NO_ITEMS, ItemSchema
from mtl_core.inference.task import Indices, Task
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.settings.data import NO_GROUP, DataSettings, SourceSettings, split_name_pattern
from mtl_core.settings.loading import replace_settings

_MAX_SEED_ATTEMPTS = 3


def load_dataset(settings: DataSettings) -> Dataset:
    """Load and split the training data, with no split history."""
    return split_inventory(load_inventory(settings), settings)


@replace_staged_paths_in_errors()
def load_inventory(settings: SourceSettings, *, run_format: int | None = None) -> Inventory:
    """Read and inspect every row of `data`, and of `val` and `test` if they are set. No row is excluded.

    The sources of a stored run are read by the rules of its `run_format`.
    """
    return inspect_records(read_staged(settings, partial(read_for_training, run_format=run_format)))


@replace_staged_paths_in_errors()
def split_inventory(
    inventory: Inventory, settings: DataSettings, history: SplitHistory = EMPTY_SPLIT_HISTORY
) -> Dataset:
    """Split the inventory's usable rows, and fit the intensity range on the training split."""
    dataset = _split_rows(inventory, settings, history)
    intensity = fit_intensity(
        [
            inventory.intensity_levels.get(dataset.inventory_indices[row])
            for row in dataset.get_split_rows("train")
        ]
    )
    # The training split determines the valid bit depths. If that rejects any row, split again without it.
    validated_inventory = reject_incompatible_images(inventory, intensity)
    if validated_inventory.errors != inventory.errors:
        return split_inventory(validated_inventory, settings, history)
    reject_leaking_inputs(dataset)
    return replace(dataset, intensity=intensity, split_seed=resolve_split_seed(settings, history))


@replace_staged_paths_in_errors()
def load_evaluation_dataset(
    settings: SourceSettings,
    tasks: Sequence[Task],
    split: str | None = None,
    model_group: Sequence[str] = (),
    intensity: IntensityMapping = UNCHECKED,
    item_schema: ItemSchema = NO_ITEMS,
) -> Dataset:
    """Load the data as a test split for a model's `tasks`.

    Of data that has splits, load `split`, else test, else val. `model_group` is the model's `grouped_by`:
    `settings.group` overrides it, and the data may lack its columns. It must have those of `item_schema`.
    """
    data = read_staged(
        settings,
        lambda local_settings: read_for_scoring(local_settings, tasks, split, model_group, item_schema),
    )
    inventory = reject_incompatible_images(inspect_records(data), intensity)
    notes = list(inventory.notes)
    rows = select_usable_rows(inventory, settings, notes)
    original_rows = rows[inventory.source_ids[rows] == NOT_AUGMENTED]
    if 0 < len(original_rows) < len(rows):
        notes.append(
            f"Left out {format_count(len(rows) - len(original_rows), 'augmented image')}: only originals "
            "are scored."
        )
        rows = original_rows
    records = [inventory.rows[row] for row in rows]
    for task_index, task in enumerate(tasks):
        check_unseen_labels(task, records, task_index, notes)

    group_setting = settings.group or tuple(model_group)
    assignment = SplitAssignment(
        rows=rows,
        splits=np.full(len(rows), "test"),
        groups=compute_predefined_split_groups(inventory, rows, has_group_setting=bool(group_setting)),
        subject_column_indices=inventory.get_subject_column_indices("named", "likely"),
    )
    dataset = _build_dataset(inventory, dict(enumerate(tasks)), assignment, group_setting, notes)
    if settings.group:
        return dataset
    subject_hashes = tuple(
        tuple(dict.fromkeys([*row_hashes, *_hash_path_subjects(record, model_group)]))
        for row_hashes, record in zip(dataset.subject_hashes, records, strict=True)
    )
    return replace(dataset, subject_hashes=subject_hashes)


def select_usable_rows(inventory: Inventory, settings: SourceSettings, notes: list[str]) -> Indices:
    """Return the readable rows that have a label, and append to `notes`.

    They are sorted by content, so that renaming the files or reordering the table changes no result.
    """
    readable_rows = inventory.get_readable_indices()
    if inventory.errors:
        if not (settings.skip_unreadable and readable_rows):
            raise MtlError(format_unreadable_error(inventory))
        records = [inventory.rows[row] for row in inventory.errors]
        locations = format_list(f"{record.raw_path} ({record.location})" for record in records)
        notes.append(f"Left out {format_count(len(records), 'unreadable image')}: {locations}.")
    labeled_rows = [row for row in readable_rows if any(inventory.rows[row].labels)]
    if not labeled_rows:
        raise MtlError(
            f"No image in {inventory.rows[0].source} has a label for {format_list(inventory.task_names)}. "
            "Add labels."
        )
    if len(labeled_rows) < len(readable_rows):
        notes.append(
            f"Left out {format_count(len(readable_rows) - len(labeled_rows), 'image')} with no label."
        )
    sort_keys = [
        (digest, record.labels, record.split, record.subjects, record.inputs, record.raw_path)
        for digest, record in zip(inventory.digests, inventory.rows, strict=True)
    ]
    return np.array(sorted(labeled_rows, key=sort_keys.__getitem__))


def _split_rows(inventory: Inventory, settings: DataSettings, history: SplitHistory) -> Dataset:
    notes = list(inventory.notes)
    rows = select_usable_rows(inventory, settings, notes)
    for split, location in (("val", settings.val), ("test", settings.test)):
        if location and not any(inventory.rows[row].split == split for row in rows):
            raise MtlError(
                f"--{split} {location} has no readable image with a label. Fix the data, or omit --{split}."
            )
    if conflicts := inventory.find_label_conflicts():
        paths = (inventory.rows[conflicting_rows[0]].raw_path for conflicting_rows in conflicts)
        notes.append(
            f"Found {format_count(len(conflicts), 'picture')} listed again with another label, but a task "
            f"has one answer for each: {format_list(paths, 3)}."
        )
    assignment = assign_splits(inventory, rows, settings, history, notes)
    tasks = build_trainable_tasks(
        inventory, assignment.rows, assignment.splits, notes, tasks_are_explicit=bool(settings.tasks)
    )
    if deficits := find_singleton_deficits(inventory, assignment.rows, assignment.splits, tasks):
        seed = _find_seed_without_deficit(inventory, rows, settings, history, tasks)
        fix = (
            "Those labels are in too few groups to hold out. Pass --test with images of other groups, or "
            "merge the rare labels with --label-names."
            if seed is None
            else f"To draw new splits, run the command again with:\n  --split-seed {seed}"
        )
        raise MtlError(f"{' '.join(deficits)}\n{fix}")
    train_related_rows = find_train_related_rows(inventory, assignment.rows, assignment.splits, notes)
    return _build_dataset(inventory, tasks, assignment, settings.group, notes, train_related_rows)


def _find_seed_without_deficit(
    inventory: Inventory,
    rows: Indices,
    settings: DataSettings,
    history: SplitHistory,
    tasks: Mapping[int, Task],
) -> int | None:
    """Return a `split_seed` whose test split has its proportion of the labels that occur once, if any."""
    first_seed = max(resolve_split_seed(settings, history), history.split_seed) + 1
    for seed in range(first_seed, first_seed + _MAX_SEED_ATTEMPTS):
        assignment = assign_splits(inventory, rows, replace_settings(settings, split_seed=seed), history, [])
        if not find_singleton_deficits(inventory, assignment.rows, assignment.splits, tasks):
            return seed
    return None


def _build_dataset(
    inventory: Inventory,
    task_by_index: Mapping[int, Task],
    assignment: SplitAssignment,
    group_setting: tuple[str, ...],
    notes: Sequence[str],
    train_related_rows: tuple[int, ...] = (),
) -> Dataset:
    """Build the dataset of the assigned rows. `task_by_index` is keyed by the index in the inventory."""
    rows = assignment.rows
    records = [inventory.rows[row] for row in rows]
    group_columns = tuple(
        inventory.subject_columns[index].name for index in assignment.subject_column_indices
    )
    return Dataset(
        name=inventory.name,
        tasks=tuple(task_by_index.values()),
        images=tuple(ImageRef(str(inventory.rows[row].path), inventory.digests[row]) for row in rows),
        cells=tuple(tuple(record.labels[task_index] for record in records) for task_index in task_by_index),
        splits=assignment.splits,
        groups=assignment.groups,
        train_related_rows=train_related_rows,
        augmented_rows=tuple(
            index
            for index, (row, record) in enumerate(zip(rows, records, strict=True))
            if inventory.source_ids[row] != NOT_AUGMENTED
            or (record.is_training_only and assignment.splits[index] == "train")
        ),
        grouped_by=NO_GROUP if group_setting == NO_GROUP else group_columns,
        subject_hashes=tuple(hash_row_subjects(inventory, row) for row in rows),
        inventory_indices=tuple(rows.tolist()),
        items=ItemTable.from_records(inventory.item_schema.restrict_tasks(task_by_index.values()), records),
        notes=tuple(map(replace_staged_paths, notes)),
    )


def _hash_path_subjects(record: ImageRecord, model_group: Sequence[str]) -> Iterator[str]:
    """Yield the hashes of the path parts that may be a model's subjects, even if they group no rows here."""
    directories = record.raw_path.replace("\\", "/").split("/")[:-1]

    def list_subpaths(length: int) -> list[list[str]]:  # The depth may differ from that in training.
        return [directories[start : start + length] for start in range(len(directories) - length + 1)]

    for name in model_group:
        if SubjectColumn(name, "likely").is_directory_level:
            yield from (hash_directory_subject("/".join(path)) for path in list_subpaths(name.count("/") + 1))
        elif name_pattern := split_name_pattern(name):
            levels, regex = name_pattern
            for part in filter(None, extract_name_parts(regex, [record.path.name])):
                yield from (
                    hash_file_name_subject("/".join([*path, part])) for path in list_subpaths(len(levels))
                )
