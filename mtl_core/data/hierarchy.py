"""Inferring label hierarchies: a child task, such as species, that determines a parent, such as class."""

import math
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.errors import MtlError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import ANY_PARENT, HierarchyEdge
from mtl_core.inference.task import Indices, Mask, Task
from mtl_core.runtime.formatting import format_list
from mtl_core.tasks import get_task_type

# A label or a label pair with this many training rows is no labeling error, and must stay predictable.
MIN_SUPPORT = 3
# A child determines a parent if its error rate is within both limits.
MAX_ERROR_RATE = 0.05
MAX_ERROR_RATIO_TO_BASELINE = 0.2  # the baseline predicts the majority class

_SIGNIFICANCE_LEVEL = 0.001
_MAX_UNCONSTRAINED_FRACTION = 0.1


def fit_hierarchy(dataset: Dataset, hierarchy: Sequence[str]) -> tuple[HierarchyEdge, ...]:
    """Return the hierarchy's edges, fitted on the training rows.

    `hierarchy` is the setting: ["auto"] to infer the edges, ["none"], or "child:parent" entries.
    """
    match [entry.strip().casefold() for entry in hierarchy]:
        case ["none"]:
            return ()
        case ["auto"]:
            return _infer_edges(dataset)
        case _:
            return _fit_declared_edges(dataset, hierarchy)


def describe_hierarchy(edges: Sequence[HierarchyEdge], tasks: Sequence[Task]) -> list[str]:
    """Return a description of each edge, for summaries and reports."""
    descriptions = []
    for edge in edges:
        child, parent = tasks[edge.child], tasks[edge.parent]
        description = f"{child.name} determines {parent.name}, so the two are answered together."
        unconstrained_labels = [
            label
            for label, parent_class in zip(child.labels, edge.parent_labels, strict=True)
            if parent_class == ANY_PARENT
        ]
        if unconstrained_labels:
            description += f" Any {parent.name} may go with {format_list(unconstrained_labels, 3)}."
        descriptions.append(description)
    return descriptions


def find_hierarchy_violations(
    dataset: Dataset, edges: Sequence[HierarchyEdge]
) -> list[tuple[int, HierarchyEdge]]:
    """Return (row, edge) for each row, of any split, whose labels violate an edge, sorted by row."""
    violations = []
    for edge in edges:
        child, parent = dataset.targets[edge.child], dataset.targets[edge.parent]
        rows = np.flatnonzero(child.is_labeled & parent.is_labeled & (child.values < len(edge.parent_labels)))
        expected = np.array(edge.parent_labels)[child.values[rows]]
        violating_rows = rows[(expected != ANY_PARENT) & (expected != parent.values[rows])]
        violations += [(row, edge) for row in violating_rows.tolist()]
    return sorted(violations, key=lambda violation: violation[0])


def _infer_edges(dataset: Dataset) -> tuple[HierarchyEdge, ...]:
    class_counts = [len(task.labels) for task in dataset.tasks]
    # Adjacent levels come first, so that species → family is already implied by species → genus → family.
    task_pairs = sorted(
        permutations(_find_multiclass_tasks(dataset), 2),
        key=lambda pair: abs(class_counts[pair[0]] - class_counts[pair[1]]),
    )
    edges: list[HierarchyEdge] = []
    for child, parent in task_pairs:
        if _has_path(edges, child, parent) or _has_path(edges, parent, child):
            continue
        if _has_one_item_task(dataset, child, parent):
            continue
        row_counts, group_counts = _count_label_pairs(dataset, child, parent)
        parents = np.where(
            _has_second_parent(row_counts, group_counts), ANY_PARENT, _find_majority_parents(row_counts)
        )
        edge = HierarchyEdge(child, parent, tuple(parents.tolist()))
        if _is_functional_dependency(row_counts, group_counts, parents) and not _find_unreachable_labels(
            dataset, [*edges, edge]
        ):
            edges.append(edge)
    return tuple(edges)


def _has_one_item_task(dataset: Dataset, *task_indices: int) -> bool:
    return sum(dataset.tasks[index].name in dataset.items.schema.item_tasks for index in task_indices) == 1


def _fit_declared_edges(dataset: Dataset, entries: Sequence[str]) -> tuple[HierarchyEdge, ...]:
    names = {index: dataset.tasks[index].name for index in _find_multiclass_tasks(dataset)}
    # Matching entire entries allows a colon in a task's name.
    pair_by_entry = {
        f"{names[child]}:{names[parent]}": (child, parent) for child, parent in permutations(names, 2)
    }
    edges: list[HierarchyEdge] = []
    for entry in dict.fromkeys(entries):
        if entry not in pair_by_entry:
            raise MtlError(
                f"hierarchy: {entry!r} is not a pair of tasks. Expected auto, none, or child:parent pairs of "
                f"these multiclass tasks: {', '.join(names.values()) or 'there are none'}."
            )
        child, parent = pair_by_entry[entry]
        if _has_one_item_task(dataset, child, parent):
            raise MtlError(
                f"hierarchy: {entry!r} joins a task of items and a task of images, so an item's images would "
                "get different predictions. Remove that pair."
            )
        row_counts, _ = _count_label_pairs(dataset, child, parent)
        edges.append(HierarchyEdge(child, parent, tuple(_find_majority_parents(row_counts).tolist())))
        if unreachable_labels := _find_unreachable_labels(dataset, edges):
            raise MtlError(
                f"hierarchy: with {entry!r}, the model could never predict {unreachable_labels[0]}. Put the "
                "finer task first, as in species:class, or remove this pair."
            )
    return tuple(edges)


def _find_multiclass_tasks(dataset: Dataset) -> list[int]:
    return [index for index, task in enumerate(dataset.tasks) if get_task_type(task).is_single_label]


def _count_label_pairs(dataset: Dataset, child: int, parent: int) -> tuple[Indices, Indices]:
    """Return the contingency tables of the training rows and of their groups, as (child, parent) classes."""
    child_targets, parent_targets = dataset.targets[child], dataset.targets[parent]
    rows = dataset.get_split_rows("train")
    rows = rows[child_targets.is_labeled[rows] & parent_targets.is_labeled[rows]]
    parent_class_count = len(dataset.tasks[parent].labels)
    table_size = len(dataset.tasks[child].labels) * parent_class_count
    row_codes = child_targets.values[rows] * parent_class_count + parent_targets.values[rows]
    groups = np.unique(dataset.groups[rows], return_inverse=True)[1]
    group_codes = np.unique(groups * table_size + row_codes) % table_size
    row_counts, group_counts = (
        np.bincount(codes, minlength=table_size).reshape(-1, parent_class_count)
        for codes in (row_codes, group_codes)
    )
    return row_counts, group_counts


def _find_majority_parents(row_counts: Indices) -> Indices:
    """Return each child class's most frequent parent class, or `ANY` for a tie."""
    is_unique = (row_counts == row_counts.max(axis=1, keepdims=True)).sum(axis=1) == 1
    return np.where(is_unique, row_counts.argmax(axis=1), ANY_PARENT)


def _has_second_parent(row_counts: Indices, group_counts: Indices) -> Mask:
    """Return whether each child class has a minority parent that recurs, however rarely.

    Labels alone can't distinguish that from repeated labeling errors. But forbidding a true pair makes its
    rows impossible to predict, while allowing a false one only leaves the choice to the model.
    """
    is_recurring = (row_counts >= MIN_SUPPORT) & (group_counts > 1)  # Duplicates of one error count once.
    is_recurring[np.arange(len(row_counts)), row_counts.argmax(axis=1)] = False
    return np.asarray(is_recurring.any(axis=1))


def _is_functional_dependency(row_counts: Indices, group_counts: Indices, parents: Indices) -> bool:
    """Return whether the child almost always predicts the parent, and not by chance or class imbalance.

    A class's first group agrees with itself in any case, so only its further groups are evidence.
    """
    class_sizes, has_evidence = row_counts.sum(axis=1), group_counts.sum(axis=1) > 1
    if 2 * class_sizes[has_evidence].sum() <= class_sizes.sum():
        return False
    if class_sizes[parents == ANY_PARENT].sum() > _MAX_UNCONSTRAINED_FRACTION * class_sizes.sum():
        return False

    row_counts, group_counts = row_counts[has_evidence], group_counts[has_evidence]
    total_groups = group_counts.sum()
    error_rate = 1 - row_counts.max(axis=1).sum() / row_counts.sum()
    baseline_error_rate = 1 - row_counts.sum(axis=0).max() / row_counts.sum()
    if error_rate > min(MAX_ERROR_RATE + 1 / total_groups, MAX_ERROR_RATIO_TO_BASELINE * baseline_error_rate):
        return False

    # Bound the probability of this much agreement between independent tasks, wherever the errors fall.
    majority_parents, parent_priors = row_counts.argmax(axis=1), group_counts.sum(axis=0) / total_groups
    agreeing_counts = group_counts[np.arange(len(majority_parents)), majority_parents] - 1
    log_probability = agreeing_counts @ np.log(parent_priors[majority_parents])
    log_error_combinations = error_rate * total_groups * math.log(total_groups - len(group_counts))
    return bool(log_probability + log_error_combinations < math.log(_SIGNIFICANCE_LEVEL))


def _has_path(edges: Sequence[HierarchyEdge], child: int, ancestor: int) -> bool:
    return child == ancestor or any(
        edge.child == child and _has_path(edges, edge.parent, ancestor) for edge in edges
    )


def _find_unreachable_labels(dataset: Dataset, edges: Sequence[HierarchyEdge]) -> list[str]:
    """Describe the labels with `MIN_SUPPORT` training rows that `edges` would make impossible to predict."""
    decoder = Decoder(dataset.tasks, tuple(edges))
    try:
        task_outputs = decoder.split_logits(np.zeros((1, sum(decoder.output_widths))))
    except ValueError:  # No combination of labels satisfies all edges.
        return ["any label"]
    descriptions = []
    for task, outputs, targets in zip(
        dataset.tasks, task_outputs, dataset.get_split_targets("train"), strict=True
    ):
        if not np.isinf(outputs).any():
            continue
        has_support = (
            np.bincount(targets.values[targets.is_labeled], minlength=len(task.labels)) >= MIN_SUPPORT
        )
        descriptions += [
            f"{task.labels[index]!r} for {task.name}"
            for index in np.flatnonzero(has_support & np.isinf(outputs[0]))
        ]
    return descriptions
