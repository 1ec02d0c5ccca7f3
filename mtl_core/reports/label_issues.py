"""Likely label errors: labels that the held-out predictions of two probes make improbable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.hierarchy import fit_hierarchy
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.contact_sheet import render_contact_sheet
from mtl_core.reports.drawing import BLUE, MUTED_COLOR, ORANGE
from mtl_core.statistics.kernel_ridge import KernelRidge
from mtl_core.tasks import get_task_type
from mtl_core.tasks.joint_probe import JointTargets, iter_joint_targets
from mtl_core.tasks.multiclass.label_issues import has_out_of_group_examples
from mtl_core.training.attention_probe import AttentionProbe, PatchSource


@dataclass(frozen=True)
class DatasetLabelIssue:
    """A task's label issue, located by dataset row and task name."""

    row: int
    task: str
    given: str
    predicted: str
    confidence: float  # the posterior probability that the given label is wrong
    suggested_cells: tuple[str, ...] = ()  # for each task, a canonical cell if it has an issue, else ""


def rank_label_issues(
    features: Floats, dataset: Dataset, get_patches: PatchSource | None = None
) -> list[DatasetLabelIssue]:
    """Return the most probable issue of each image of any split, most probable first.

    `features` has shape (rows, width), and its rows have norm 1.
    """
    edges = fit_hierarchy(dataset, ["auto"])
    is_implied = _find_implied_labels(dataset, edges)
    issues = [
        issue
        for joint in iter_joint_targets(dataset.tasks, dataset.targets)
        for issue in _iter_label_issues(features, get_patches, dataset, joint, is_implied)
    ]
    issues_by_row: dict[int, DatasetLabelIssue] = {}
    for issue in sorted(issues, key=lambda issue: -issue.confidence):
        first = issues_by_row.setdefault(issue.row, issue)
        cells = tuple(
            old or new for old, new in zip(first.suggested_cells, issue.suggested_cells, strict=True)
        )
        issues_by_row[issue.row] = replace(first, suggested_cells=cells)
    return [_suggest_parents(issue, dataset, edges) for issue in issues_by_row.values()]


def render_label_issues(issues: Sequence[DatasetLabelIssue], dataset: Dataset) -> bytes:
    """Render the issues as a PNG contact sheet, with their given and predicted labels."""
    names = (name for issue in issues for name in (issue.task, issue.given, issue.predicted))
    abbreviations = abbreviate_names(names, 17)
    captions = [
        [
            (f"{abbreviations[issue.task]}, P(wrong) {issue.confidence:.0%}", MUTED_COLOR),
            (f"labelled {abbreviations[issue.given]}", ORANGE),
            (f"looks like {abbreviations[issue.predicted]}", BLUE),
        ]
        for issue in issues
    ]
    images = [dataset.images[issue.row] for issue in issues]
    return render_contact_sheet("Likely wrong labels, most likely first", images, captions, dataset.intensity)


def _suggest_parents(
    issue: DatasetLabelIssue, dataset: Dataset, edges: Sequence[HierarchyEdge]
) -> DatasetLabelIssue:
    """Add the parent labels that a suggested child label would change."""
    cells = list(issue.suggested_cells)
    for edge in (*edges,) * len(edges):  # A parent may be the child of another edge.
        child_labels, parent_labels = dataset.tasks[edge.child].labels, dataset.tasks[edge.parent].labels
        if cells[edge.child] in child_labels:
            parent = parent_labels[edge.parent_labels[child_labels.index(cells[edge.child])]]
            cells[edge.parent] = "" if parent == dataset.cells[edge.parent][issue.row] else parent
    return replace(issue, suggested_cells=tuple(cells))


def _find_implied_labels(dataset: Dataset, edges: Sequence[HierarchyEdge]) -> Mask:
    """Return a (rows, tasks) mask of the parent labels that follow from a child label in a hierarchy.

    Such a label can be wrong only if the child label is, and testing the child is more sensitive.
    """
    is_implied = np.zeros((len(dataset.splits), len(dataset.tasks)), bool)
    for edge in edges:
        child, parent = dataset.targets[edge.child], dataset.targets[edge.parent]
        rows = np.flatnonzero(child.is_labeled & parent.is_labeled & (child.values < len(edge.parent_labels)))
        rows = rows[has_out_of_group_examples(child.values[rows], dataset.groups[rows])]
        is_implied[rows, edge.parent] |= (
            np.array(edge.parent_labels)[child.values[rows]] == parent.values[rows]
        )
    return is_implied


def _iter_label_issues(
    features: Floats, get_patches: PatchSource | None, dataset: Dataset, joint: JointTargets, is_implied: Mask
) -> Iterator[DatasetLabelIssue]:
    groups = dataset.groups[joint.rows]
    if len(np.unique(groups)) < 2:
        return
    detectors = [
        get_task_type(task).create_issue_detector(task, targets, groups)
        for task, targets in zip(joint.tasks, joint.targets, strict=True)
    ]
    for batch, scores_by_task in _iter_held_out_scores(features, get_patches, joint, groups):
        for task_index, detector, scores in zip(joint.task_indices, detectors, scores_by_task, strict=True):
            for issue in detector.find_issues(batch, scores):
                row, cells = int(joint.rows[issue.row]), [""] * len(dataset.tasks)
                cells[task_index] = issue.suggested_cell
                if not is_implied[row, task_index]:
                    yield DatasetLabelIssue(
                        row,
                        dataset.tasks[task_index].name,
                        issue.observed_label,
                        issue.predicted_label,
                        issue.confidence,
                        tuple(cells),
                    )


def _iter_held_out_scores(
    features: Floats, get_patches: PatchSource | None, joint: JointTargets, groups: Indices
) -> Iterator[tuple[Indices, list[Floats]]]:
    """Yield batches of indices into `joint.rows`, with each task's stacked scores of the two probes."""
    kernel_probe = KernelRidge(features[joint.rows], joint.encode_targets)
    attention_probe = (
        AttentionProbe(lambda indices: get_patches(joint.rows[indices]), joint.encode_targets, groups)
        if get_patches
        else None
    )
    weights: list[float] = []
    for batch, scores in kernel_probe.iter_held_out_predictions(groups):
        if attention_probe is None:
            yield batch, joint.split_columns(scores)
            continue
        differences = joint.split_columns(attention_probe.predict_held_out(batch) - scores)
        residuals = joint.split_columns(joint.encode_targets(batch) - scores)
        weights = weights or [
            _fit_stacking_weight(*pair) for pair in zip(differences, residuals, strict=True)
        ]
        parts = zip(joint.split_columns(scores), weights, differences, strict=True)
        yield batch, [task_scores + weight * difference for task_scores, weight, difference in parts]


def _fit_stacking_weight(difference: Floats, residual: Floats) -> float:
    """Return the multiple of `difference`, from 0 to 1, that explains `residual` best by least squares."""
    return float(np.clip(np.vdot(difference, residual) / (np.vdot(difference, difference) + 1e-12), 0, 1))
