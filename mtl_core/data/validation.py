"""Build the tasks from the training split, and check that the held-out splits can score them."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.readers.image_directories import find_label_table, find_training_directory
from mtl_core.data.records import ImageRecord, Inventory
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import get_natural_sort_key
from mtl_core.tasks import get_task_type, get_task_type_by_name

_MIN_SINGLETON_DEFICIT = 3  # rows; rounding explains a smaller one


def build_trainable_tasks(
    inventory: Inventory,
    row_indices: NDArray[np.intp],
    splits: NDArray[np.str_],
    notes: list[str],
    *,
    tasks_are_explicit: bool,
) -> dict[int, Task]:
    """Return the tasks that have at least two distinct training values, keyed by index in `inventory`.

    `splits` holds the split of each of `row_indices`. A task with fewer values is an error if
    `tasks_are_explicit` or if no task remains, and is otherwise dropped. Appends to `notes`.
    """
    train_rows, val_rows, test_rows = (
        [inventory.rows[index] for index in row_indices[splits == split]]
        for split in ("train", "val", "test")
    )
    tasks = _build_tasks(inventory, train_rows, notes, tasks_are_explicit=tasks_are_explicit)
    unscored_names = [
        task.name for task_index, task in tasks.items() if not any(row.labels[task_index] for row in val_rows)
    ]
    if len(unscored_names) == len(tasks):
        raise MtlError(
            f"No validation row of {val_rows[0].source} has a label for {format_list(unscored_names)}. "
            "Add labels to the validation split."
        )
    if unscored_names:
        notes.append(
            f"No validation row has a label for {format_list(unscored_names)}: "
            "trained, but not ranked or scored there."
        )
    for task_index, task in tasks.items():
        check_unseen_labels(task, val_rows + test_rows, task_index, notes)
        _check_label_overlap(task, val_rows, task_index, "val")
        _check_label_overlap(task, test_rows, task_index, "test")
        val_labels = _collect_labels(task, val_rows, task_index)
        missing_labels = [label for label in task.labels if label not in val_labels]
        if missing_labels and task.name not in unscored_names:
            missing_count = format_count(len(missing_labels), get_task_type(task).label_noun)
            examples = format_list(missing_labels, 3)
            notes.append(f"{task.name} has {missing_count} with no validation image: {examples}.")
    return tasks


def find_singleton_deficits(
    inventory: Inventory, row_indices: NDArray[np.intp], splits: NDArray[np.str_], tasks: Mapping[int, Task]
) -> list[str]:
    """Describe each task whose drawn test split has under half its proportion of the labels that occur once.

    Splits that are inherited from mtl-core 0.2.0 have none, and a training row never becomes a test row.
    """
    test_rows, other_rows = (
        [inventory.rows[index] for index in row_indices[mask]]
        for mask in (splits == "test", np.isin(splits, ("train", "val")))
    )
    if not test_rows or test_rows[0].split == "test":
        return []
    return [
        description
        for task_index, task in tasks.items()
        if (description := _describe_singleton_deficit(task, other_rows, test_rows, task_index))
    ]


def check_unseen_labels(task: Task, rows: Sequence[ImageRecord], task_index: int, notes: list[str]) -> None:
    """Append a note if `rows` have labels that `task` was not trained on.

    Raises MtlError if they look like the training labels in another format: `7` for `07`, or numbers
    for names.
    """
    task_type, known_labels = get_task_type(task), set(task.labels)
    unseen_rows = [
        row for row in rows if not known_labels.issuperset(task_type.parse_labels(row.labels[task_index]))
    ]
    if not unseen_rows:
        return
    _check_zero_padding(task, unseen_rows, task_index)
    for source in dict.fromkeys(row.source for row in unseen_rows):
        labels = _collect_labels(task, [row for row in rows if row.source == source], task_index)
        is_format_different = all(map(str.isdigit, labels)) != all(map(str.isdigit, known_labels))
        if is_format_different and labels.isdisjoint(known_labels):
            first_row = next(row for row in unseen_rows if row.source == source)
            raise MtlError(
                f"{first_row.location}: {task.name} is labelled {_format_labels(labels)} here, but "
                f"{format_list(task.labels)} in training. "
                "Use one format, or map the numbers to names with --label-names."
            )
    unseen_labels = _collect_labels(task, unseen_rows, task_index) - known_labels
    notes.append(
        f"{task.name} has {format_count(len(unseen_labels), task_type.label_noun)} not seen in training, on "
        f"{format_count(len(unseen_rows), 'image')} that will count as wrong: "
        f"{_format_labels(unseen_labels)}."
    )


def _build_tasks(
    inventory: Inventory, train_rows: Sequence[ImageRecord], notes: list[str], *, tasks_are_explicit: bool
) -> dict[int, Task]:
    tasks = {}
    for task_index, name in enumerate(inventory.task_names):
        task_type = get_task_type_by_name(inventory.task_types[task_index])
        cells = [row.labels[task_index] for row in train_rows]
        values = set(cells) - {""}
        if len(values) > 1:
            tasks[task_index] = task_type.create_task(name, cells)
            continue
        actual = f"only the label {task_type.format_cell(values.pop())!r}" if values else "no label"
        if tasks_are_explicit or (not tasks and task_index == len(inventory.task_names) - 1):
            raise MtlError(
                f"Task {name} has {actual} in the training rows of {inventory.rows[0].source}; "
                "expected at least 2 distinct values. "
                "Add images with another label, or select other columns with --tasks."
            )
        notes.append(f"Left out the task {name}: it has {actual} in the training rows.")
    return tasks


def _describe_singleton_deficit(
    task: Task, other_rows: Sequence[ImageRecord], test_rows: Sequence[ImageRecord], task_index: int
) -> str | None:
    parse_labels = get_task_type(task).parse_labels
    row_labels = [parse_labels(row.labels[task_index]) for row in (*test_rows, *other_rows)]
    counts = Counter(label for labels in row_labels for label in labels)
    is_singleton = np.array([any(counts[label] == 1 for label in labels) for labels in row_labels])
    is_singleton = is_singleton[[not row.is_training_only for row in (*test_rows, *other_rows)]]
    actual, expected = is_singleton[: len(test_rows)].sum(), is_singleton.mean() * len(test_rows)
    if expected - actual < max(expected / 2, _MIN_SINGLETON_DEFICIT):
        return None
    return (
        f"The test split overestimates the score of {task.name}: {is_singleton.mean():.1%} of the images "
        f"have a {get_task_type(task).label_noun} that occurs once, but only {actual / len(test_rows):.1%} "
        "of the test images."
    )


def _collect_labels(task: Task, rows: Sequence[ImageRecord], task_index: int) -> set[str]:
    task_type = get_task_type(task)
    return {
        label for cell in {row.labels[task_index] for row in rows} for label in task_type.parse_labels(cell)
    }


def _format_labels(labels: set[str]) -> str:
    return format_list(sorted(labels, key=get_natural_sort_key))


def _check_zero_padding(task: Task, rows: Sequence[ImageRecord], task_index: int) -> None:
    """Raise MtlError if an unseen label differs from a training label only in leading zeros."""
    task_type, known_labels = get_task_type(task), set(task.labels)
    labels_by_number = {label.lstrip("0"): label for label in task.labels if label.isdigit()}
    for row in rows:
        for label in task_type.parse_labels(row.labels[task_index]):
            if label not in known_labels and (training_label := labels_by_number.get(label.lstrip("0"))):
                raise MtlError(
                    f"{row.location}: {task.name} is labelled {label} here, "
                    f"but {training_label} in training. "
                    "Use the same zero padding, or map the numbers to names with --label-names."
                )


def _check_label_overlap(task: Task, rows: Sequence[ImageRecord], task_index: int, split: str) -> None:
    """Raise MtlError if the split has labels but none occurs in training: every model would score zero."""
    labelled_rows = [row for row in rows if row.labels[task_index]]
    labels = _collect_labels(task, labelled_rows, task_index)
    if not labels or labels.intersection(task.labels):
        return
    first_row = labelled_rows[0]
    raise MtlError(
        f"No {'validation' if split == 'val' else split} label of {task.name} occurs in training: "
        f"{first_row.raw_path} ({first_row.location}) and the other rows have {_format_labels(labels)}, "
        f"and training has {format_list(task.labels)}. {_suggest_label_fix(first_row, split)}"
    )


def _suggest_label_fix(row: ImageRecord, split: str) -> str:
    if not row.source.is_dir():
        return "Use the same labels in both splits, or select other columns with --tasks."
    table = find_label_table(row.path, row.source)
    if table is None:
        return "Sort the split's images into directories named as in training, or remove them from the data."
    training_directory = find_training_directory(row.source) or "TRAINING_DIRECTORY"
    arguments = ["--data", training_directory, f"--{split}", table, "--root", table.parent]
    options = shlex.join(map(str, arguments))
    return f"If the split's labels are in {table.name}, run the command again with:\n  {options}"
