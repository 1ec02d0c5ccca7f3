"""Joint decoding of hierarchical tasks: the consistent label combination with the highest sum of logits.

The combinations are the paths of a trellis with one layer per task. A state holds the labels that the earlier
tasks require of the later ones, so an unconstrained task adds transitions and doesn't multiply them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Self

import numpy as np

from .task import Floats, Indices, Mask, Task

ANY_PARENT = -1  # a child label that is consistent with every parent label
TIE_MARGIN = -1e-9  # the margin of a label that ties with the predicted one


@dataclass(frozen=True)
class HierarchyEdge:
    """The label of task `child` determines the label of task `parent`. Both are task indices."""

    child: int
    parent: int
    parent_labels: tuple[int, ...]  # for each child label, the index of its parent label or `ANY_PARENT`

    def to_dict(self) -> dict[str, Any]:
        return {"child": self.child, "parent": self.parent, "parents": list(self.parent_labels)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["child"], stored["parent"], tuple(stored["parents"]))


@dataclass(frozen=True)
class TrellisLayer:
    """One task's transitions between states. A transition selects any label of one group.

    A group is a required label, or all the labels that constrain the other tasks identically, such as the
    species of one class. So a label is a member of at most two groups.
    """

    task_index: int
    member_labels: Indices  # (members,)
    member_groups: Indices  # (members,)
    sources: Indices  # (transitions,)
    groups: Indices  # (transitions,)
    targets: Indices  # (transitions,)
    source_count: int
    group_count: int
    target_count: int


@dataclass(frozen=True)
class HierarchyComponent:
    """A connected component of the hierarchy. Its trellis has one initial state and one final state."""

    layers: list[TrellisLayer]

    def compute_margins(self, logits: Sequence[Floats]) -> dict[int, Floats]:
        """Compute each task's (rows, labels) max-marginals by task index, from all tasks' `logits`.

        A label's margin is the score of the best combination that contains it, minus the best score overall.
        It is 0 only for the predicted label, and -inf if no consistent combination contains the label.
        This is a max-sum forward-backward pass. `mtl export` traces it, so it assigns to no array.
        """
        forward = backward = np.zeros(
            (1, 1), logits[self.layers[0].task_index].dtype
        )  # broadcast to all rows
        messages = []
        for layer in reversed(self.layers):
            member_scores = logits[layer.task_index][:, layer.member_labels]
            scores = compute_group_max(member_scores, layer.member_groups, layer.group_count)[:, layer.groups]
            suffix_scores = backward[:, layer.targets]
            backward = compute_group_max(scores + suffix_scores, layer.sources, layer.source_count)
            messages.append((member_scores, scores, suffix_scores))

        state = np.zeros((1, 1), np.int64)  # on the best path
        task_margins = {}
        for layer, (member_scores, scores, suffix_scores) in zip(self.layers, messages[::-1], strict=True):
            best = _find_masked_argmax(scores + suffix_scores, layer.sources == state)
            best_member = _find_masked_argmax(
                member_scores, layer.member_groups == _gather_entries(layer.groups, best)
            )
            prefix_scores = forward[:, layer.sources]
            context = compute_group_max(prefix_scores + suffix_scores, layer.groups, layer.group_count)
            marginals = compute_group_max(
                member_scores + context[:, layer.member_groups],
                layer.member_labels,
                logits[layer.task_index].shape[1],
            )
            margins = np.minimum(marginals - marginals.max(axis=1, keepdims=True), TIE_MARGIN)
            is_predicted = np.arange(margins.shape[1]) == _gather_entries(layer.member_labels, best_member)
            task_margins[layer.task_index] = np.where(is_predicted, 0, margins)
            forward = compute_group_max(prefix_scores + scores, layer.targets, layer.target_count)
            state = _gather_entries(layer.targets, best)
        return task_margins


def find_hierarchy_components(
    tasks: Sequence[Task], edges: Sequence[HierarchyEdge]
) -> list[HierarchyComponent]:
    """Return the connected components. Raises `ValueError` if no label combination satisfies `edges`."""
    components: list[set[int]] = []
    for edge in edges:
        ends = {edge.child, edge.parent}
        merged = ends.union(*(component for component in components if component & ends))
        components = [component for component in components if not component & ends] + [merged]
    return [
        HierarchyComponent(_build_layers(tasks, [edge for edge in edges if edge.child in component]))
        for component in components
    ]


def _sort_tasks(edges: Sequence[HierarchyEdge]) -> list[int]:
    """Return the tasks in depth-first postorder from the roots, so that children precede their parents."""
    children = {edge.child for edge in edges}
    visited: set[int] = set()

    def visit_task(task_index: int) -> list[int]:
        if task_index in visited:
            return []
        visited.add(task_index)
        subtrees = [visit_task(edge.child) for edge in edges if edge.parent == task_index]
        return [*(index for subtree in subtrees for index in subtree), task_index]

    parents = sorted({edge.parent for edge in edges}, key=lambda index: (index in children, index))
    return [index for parent in parents for index in visit_task(parent)]


def _build_layers(tasks: Sequence[Task], edges: Sequence[HierarchyEdge]) -> list[TrellisLayer]:
    order = _sort_tasks(edges)
    states = np.full((1, len(tasks)), ANY_PARENT, np.int64)  # the required label of each task
    layers = []
    for position, task_index in enumerate(order):
        later_tasks = order[position + 1 :]
        # A state keeps the label of an earlier task only in a cycle, where its child comes later.
        is_needed = np.isin(
            range(len(tasks)), later_tasks + [edge.parent for edge in edges if edge.child in later_tasks]
        )
        labels, implied = _find_implied_labels(task_index, tasks, edges)
        if not is_needed[task_index]:
            implied[:, task_index] = ANY_PARENT
        signatures, signature_groups = np.unique(implied, axis=0, return_inverse=True)

        # A state that requires a label already has that label's implications.
        is_required = states[:, task_index] != ANY_PARENT
        sources = [np.flatnonzero(is_required)]
        groups = [len(signatures) + states[is_required, task_index]]
        successors = [states[is_required]]
        for source in np.flatnonzero(~is_required):
            columns = np.flatnonzero(states[source] != ANY_PARENT)
            values = signatures[:, columns]
            compatible = np.flatnonzero(((values == states[source, columns]) | (values == ANY_PARENT)).all(1))
            sources.append(np.full(len(compatible), source))
            groups.append(compatible)
            successors.append(np.maximum(signatures[compatible], states[source]))

        source_count = len(states)
        states, targets = np.unique(
            np.where(is_needed, np.concatenate(successors), ANY_PARENT), axis=0, return_inverse=True
        )
        if len(states) == 0:
            names = [tasks[index].name for index in sorted(order)]
            raise ValueError(f"No label combination of tasks {names} satisfies all of their hierarchy edges.")
        used_groups, transition_groups = np.unique(np.concatenate(groups), return_inverse=True)
        member_groups = np.concatenate([signature_groups, len(signatures) + labels])
        is_used = np.isin(member_groups, used_groups)
        layers.append(
            TrellisLayer(
                task_index=task_index,
                member_labels=np.tile(labels, 2)[is_used],
                member_groups=np.searchsorted(used_groups, member_groups[is_used]),
                sources=np.concatenate(sources),
                groups=transition_groups,
                targets=targets,
                source_count=source_count,
                group_count=len(used_groups),
                target_count=len(states),
            )
        )
    return layers


def _find_implied_labels(
    task_index: int, tasks: Sequence[Task], edges: Sequence[HierarchyEdge]
) -> tuple[Indices, Indices]:
    """Return a task's labels that don't contradict `edges`, and the (labels, tasks) labels they imply."""
    implied = np.full((len(tasks[task_index].labels), len(tasks)), ANY_PARENT, np.int64)
    implied[:, task_index] = np.arange(len(implied))
    is_consistent = np.ones(len(implied), bool)
    lookups = [np.array([*edge.parent_labels, ANY_PARENT]) for edge in edges]  # Index -1 is ANY_PARENT.
    for _ in edges:  # No path has more edges than the component.
        for edge, lookup in zip(edges, lookups, strict=True):
            required, current = lookup[implied[:, edge.child]], implied[:, edge.parent]
            is_consistent &= (required == current) | (np.minimum(required, current) == ANY_PARENT)
            implied[:, edge.parent] = np.where(current == ANY_PARENT, required, current)
    return np.flatnonzero(is_consistent), implied[is_consistent]


def _find_masked_argmax(values: Floats, mask: Mask) -> Indices:
    indices: Indices = np.where(mask, values, -np.inf).argmax(axis=1, keepdims=True)
    return indices


def _gather_entries(table: Indices, indices: Indices) -> Indices:
    """Return `table[indices]` for (rows, 1) indices, with a function that can be traced."""
    return np.take_along_axis(table[None], indices, axis=1)


@singledispatch  # A traced array has one ONNX operator for it.
def compute_group_max(values: Any, groups: Indices, group_count: int) -> Floats:
    """Return the (rows, group_count) maxima over each group's columns; -inf for an empty group."""
    order = np.argsort(groups, kind="stable")
    present, starts = np.unique(groups[order], return_index=True)
    maxima = np.full((group_count, len(values)), -np.inf, dtype=values.dtype)
    columns = values.T[order]
    maxima[present] = columns if len(present) == len(groups) else np.maximum.reduceat(columns, starts, axis=0)
    return maxima.T
