"""Mapping between the labels of two models, which may have been renamed, corrected, added or removed."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from mtl_core.data.dataset import Dataset
from mtl_core.inference.task import Task
from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.tasks import get_task_type

_MIN_RENAME_OVERLAP = 0.9  # the fraction of their images that two labels share if one is a rename


def infer_label_mapping(
    new_task: Task, old_task: Task, new_dataset: Dataset | None = None, old_dataset: Dataset | None = None
) -> dict[str, str]:
    """Map labels that only `new_task` has to the labels of `old_task` that they replace.

    Two labels match if their normalized spellings are equal or, with both datasets, if they label the same
    images. A label without a match is omitted.
    """
    added = [label for label in new_task.labels if label not in old_task.labels]
    removed = {normalize_text(label): label for label in old_task.labels if label not in new_task.labels}
    mapping = {
        label: removed.pop(normalize_text(label)) for label in added if normalize_text(label) in removed
    }
    if not removed or new_dataset is None or old_dataset is None:
        return mapping
    unmatched_new, unmatched_old = set(added) - mapping.keys(), set(removed.values())
    for new_label, old_label in _find_coinciding_labels(new_task, new_dataset, old_dataset):
        if new_label in unmatched_new and old_label in unmatched_old:
            mapping[new_label] = old_label
            unmatched_new.remove(new_label)
            unmatched_old.remove(old_label)
    return mapping


def iter_shared_cells(
    task: Task, new_dataset: Dataset, old_dataset: Dataset
) -> Iterator[tuple[int, str, str]]:
    """Yield the row in `new_dataset`, the new cell and the old cell, for each file in both datasets."""
    old_cells_by_digest: dict[str, list[str]] = {}  # A file may be listed twice, with different labels.
    for image, cell in zip(old_dataset.images, _get_column(old_dataset, task), strict=False):
        old_cells_by_digest.setdefault(image.digest, []).append(cell)
    for row, (image, cell) in enumerate(
        zip(new_dataset.images, _get_column(new_dataset, task), strict=False)
    ):
        if old_cells := old_cells_by_digest.get(image.digest):
            yield row, cell, cell if cell in old_cells else old_cells[0]


def translate_cells(
    cells: Sequence[str], new_task: Task, old_task: Task, mapping: Mapping[str, str] | None = None
) -> tuple[list[str], list[str]]:
    """Return `cells` in the spelling of the new model and in that of the old one.

    A label that only one model has counts against the other. But if each has an unmapped label, those may be
    undetected renames, so their cells are emptied. `mapping` is from new labels to old ones, and by default
    is inferred from their spelling.
    """
    if mapping is None:
        mapping = infer_label_mapping(new_task, old_task)
    only_new = set(new_task.labels).difference(old_task.labels, mapping)
    only_old = set(old_task.labels).difference(new_task.labels, mapping.values())
    ambiguous = only_new | only_old if only_new and only_old else set()
    task_type = get_task_type(new_task)
    inverse_mapping = {old_label: new_label for new_label, old_label in mapping.items()}
    new_cells = [
        task_type.rename_labels(cell, inverse_mapping)
        if ambiguous.isdisjoint(task_type.parse_labels(cell))
        else ""
        for cell in cells
    ]
    return new_cells, [task_type.rename_labels(cell, mapping) for cell in new_cells]


def _find_coinciding_labels(task: Task, new_dataset: Dataset, old_dataset: Dataset) -> list[tuple[str, str]]:
    """Return the (new, old) label pairs that label nearly the same images, most frequent first."""
    task_type = get_task_type(task)
    new_counts, old_counts, pair_counts = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    for _, new_cell, old_cell in iter_shared_cells(task, new_dataset, old_dataset):
        new_labels, old_labels = task_type.parse_labels(new_cell), task_type.parse_labels(old_cell)
        if new_cell and old_cell:
            new_counts.update(new_labels)
            old_counts.update(old_labels)
            pair_counts.update(product(new_labels, old_labels))
    return [
        (new_label, old_label)
        for (new_label, old_label), pair_count in pair_counts.most_common()
        if pair_count >= _MIN_RENAME_OVERLAP * max(new_counts[new_label], old_counts[old_label])
    ]


def _get_column(dataset: Dataset, task: Task) -> Sequence[str]:
    """Return the cells of the task with the same normalized name, or none if `dataset` has no such task."""
    columns = dict(zip((normalize_name(other.name) for other in dataset.tasks), dataset.cells, strict=True))
    return columns.get(normalize_name(task.name), ())
