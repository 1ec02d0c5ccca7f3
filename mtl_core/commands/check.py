"""`mtl check`: find unreadable files, duplicates, leakage and label issues, without training."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.artifacts.optional_split_history import load_split_history_if_available
from mtl_core.data.dataset import Dataset
from mtl_core.data.demo import use_demo_by_default
from mtl_core.data.duplicates.feature_similarity import find_similar_pairs
from mtl_core.data.hierarchy import describe_hierarchy, find_hierarchy_violations, fit_hierarchy
from mtl_core.data.intensity import reject_incompatible_images
from mtl_core.data.loading import load_inventory, split_inventory
from mtl_core.data.records import Inventory
from mtl_core.data.splits.groups import compute_groups
from mtl_core.data.staging.origins import get_source_name
from mtl_core.errors import MtlError
from mtl_core.experiment.embeddings import open_dataset_embeddings
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.task import Floats
from mtl_core.labelling.corrections import resolve_correction_paths, write_corrections
from mtl_core.models.devices import select_device
from mtl_core.reports.label_issues import DatasetLabelIssue, rank_label_issues
from mtl_core.runtime.result import Result
from mtl_core.settings.commands import CheckSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.tasks import get_task_type_by_name

_MAX_LABEL_ISSUES = 100
_MAX_SECTION_ITEMS = 15  # in the summary


@dataclass(frozen=True, kw_only=True)
class Listed:
    """A row of the user's data."""

    path: str
    written: str  # the path as the data has it
    origin: str  # its table and line
    split: str | None  # as the user gave it
    labels: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Flagged(Listed):
    problem: str


@dataclass(frozen=True, kw_only=True)
class SuspectLabel(Listed):
    task: str
    given: str
    predicted: str
    confidence: float  # the probability that the given label is wrong


@dataclass(frozen=True, kw_only=True)
class LookAlikePair:
    images: list[Listed]  # a held-out one, then one of an earlier split; as a run would split them
    similarity: float  # of the backbone's features, from -1 to 1


@dataclass(frozen=True, kw_only=True)
class CheckResult(Result):
    rows: int
    images: dict[str, int]  # by split, as a run would use them
    kinds: dict[str, str]  # by task
    labels: dict[str, dict[str, int]]  # by task: the counts of its labels, tags, or ranges of numbers
    unreadable: list[Flagged]
    copies: list[list[Listed]]
    leaks: list[list[Listed]]  # copies, near-identical frames and subjects that cross the user's splits
    with_relative: list[Listed]  # held-out rows whose relatives a run would still train on
    lookalikes: list[LookAlikePair]  # most alike first
    conflicts: list[list[Listed]]  # copies whose labels differ
    hierarchy: list[str]
    hierarchy_breaks: list[Flagged]
    suspects: list[SuspectLabel]  # most likely first
    picture: str | None
    batch: str | None  # the suspects, as a table to correct and to pass as another `data`
    refusal: str | None  # why a run would refuse this data even without its unreadable rows
    notes: list[str]

    def format_summary(self) -> list[str]:
        split_counts = ", ".join(f"{count:,} {split}" for split, count in self.images.items())
        headline = f"{self.rows:,} rows." + (f" A run would use {split_counts}." if split_counts else "")
        lines = ["", headline, *self.notes, ""]
        lines += [
            _format_label_counts(task, self.kinds[task], counts) for task, counts in self.labels.items()
        ]
        lines += [*self.hierarchy, ""]
        for title, items in self._format_sections().items():
            lines.append(f"{title}: {len(items) or 'none'}")
            lines += [f"  {item}" for item in items[:_MAX_SECTION_ITEMS]]
            if len(items) > _MAX_SECTION_ITEMS:
                lines.append(f"  and {len(items) - _MAX_SECTION_ITEMS:,} more; --json lists them")
        if self.picture:
            lines.append(f"See them in {self.picture}")
        if self.batch:
            lines.append(f"To correct any, fill in its empty cell and add: --data {shlex.quote(self.batch)}")
        if self.refusal:
            lines += ["", f"A run would refuse this data: {self.refusal}"]
        return lines

    def _format_sections(self) -> dict[str, list[str]]:
        """Return a line for each finding, by section title."""
        return {
            "Unreadable files": [f"{_format_row(row)}: {row.problem}" for row in self.unreadable],
            "Sets of copies": [", ".join(map(_format_row, rows)) for rows in self.copies],
            "Leaks across your splits": [", ".join(map(_format_row, rows[:4])) for rows in self.leaks],
            "Held-out images with a relative in training": [_format_row(row) for row in self.with_relative],
            "Look-alikes across splits, most alike first": [
                " and ".join(f"{_format_row(row)} in {row.split}" for row in pair.images)
                + f": {pair.similarity:.2f}"
                for pair in self.lookalikes
            ],
            "Copies whose labels differ": [
                ", ".join(f"{_format_row(row)} as {'/'.join(row.labels.values())}" for row in rows)
                for rows in self.conflicts
            ],
            "Rows that break a hierarchy": [
                f"{_format_row(row)}: {row.problem}" for row in self.hierarchy_breaks
            ],
            "Labels that a model doubts": [
                f"{_format_row(row)}: {row.task} is {row.given}, looks like {row.predicted} "
                f"({row.confidence:.0%})"
                for row in self.suspects
            ],
        }


def run_check(settings: CheckSettings) -> CheckResult:
    """Check the data. If training would reject it, skip the checks that need splits and report why."""
    contact_sheet_path, batch_path = paths = resolve_correction_paths(settings)
    device = select_device(settings.device)
    inventory = load_inventory(use_demo_by_default(settings))
    result = _check_inventory(inventory)
    split_history = load_split_history_if_available(settings, inventory.name)
    try:
        dataset = split_inventory(inventory, replace_settings(settings, skip_unreadable=True), split_history)
    except MtlError as error:
        return replace(result, refusal=str(error), notes=list(inventory.notes))

    inventory = reject_incompatible_images(inventory, dataset.intensity)
    edges = fit_hierarchy(dataset, settings.hierarchy)
    with open_dataset_embeddings(dataset, settings, device) as embeddings:
        issues = rank_label_issues(embeddings.probe_features, dataset, embeddings.get_patches)
    issues, notes = issues[:_MAX_LABEL_ISSUES], list(dataset.notes)
    has_batch = bool(issues) and write_corrections(issues, inventory, dataset, settings, paths, notes)
    return replace(
        result,
        images=dataset.get_split_sizes(),
        unreadable=_list_unreadable_rows(inventory),  # The dataset's intensity range may reject more images.
        with_relative=_list_rows(
            inventory, sorted(dataset.inventory_indices[row] for row in dataset.train_related_rows)
        ),
        lookalikes=_list_similar_pairs(inventory, dataset, embeddings.pooled_features),
        hierarchy=describe_hierarchy(edges, dataset.tasks),
        hierarchy_breaks=_list_hierarchy_violations(inventory, dataset, edges),
        suspects=[_describe_label_issue(inventory, dataset, issue) for issue in issues],
        picture=str(contact_sheet_path) if issues else None,
        batch=str(batch_path) if has_batch else None,
        notes=notes,
    )


def _check_inventory(inventory: Inventory) -> CheckResult:
    """Run the checks that need neither splits nor features, and leave the other fields empty."""
    return CheckResult(
        rows=len(inventory.rows),
        images={},
        kinds=dict(zip(inventory.task_names, inventory.task_types, strict=True)),
        labels={
            task: get_task_type_by_name(inventory.task_types[index]).count_labels(
                [row.labels[index] for row in inventory.rows]
            )
            for index, task in enumerate(inventory.task_names)
        },
        unreadable=_list_unreadable_rows(inventory),
        copies=[_list_rows(inventory, group) for group in inventory.find_duplicate_groups()],
        leaks=[_list_rows(inventory, group) for group in _find_cross_split_groups(inventory)],
        with_relative=[],
        lookalikes=[],
        conflicts=[_list_rows(inventory, group) for group in inventory.find_label_conflicts()],
        hierarchy=[],
        hierarchy_breaks=[],
        suspects=[],
        picture=None,
        batch=None,
        refusal=None,
        notes=[],
    )


def _format_row(row: Listed) -> str:
    return f"{row.written} ({row.origin})"


def _format_label_counts(task_name: str, type_name: str, counts: Mapping[str, int]) -> str:
    items = [f"{label} ({count:,})" for label, count in counts.items()]
    if len(items) > 8:
        items = [*items[:4], "...", *items[-3:]]
    return f"{task_name}: {len(counts):,} {get_task_type_by_name(type_name).label_noun}s: {', '.join(items)}"


def _describe_row(inventory: Inventory, index: int) -> Listed:
    row = inventory.rows[index]
    return Listed(
        path=get_source_name(row.path),
        written=row.raw_path,
        origin=row.location,
        split=row.split or None,
        labels={task: label for task, label in zip(inventory.task_names, row.labels, strict=True) if label},
    )


def _list_rows(inventory: Inventory, indices: Iterable[int]) -> list[Listed]:
    return [_describe_row(inventory, index) for index in indices]


def _list_unreadable_rows(inventory: Inventory) -> list[Flagged]:
    return [
        Flagged(**vars(_describe_row(inventory, index)), problem=reason)
        for index, reason in inventory.errors.items()
    ]


def _find_cross_split_groups(inventory: Inventory) -> list[list[int]]:
    """Return the groups of related rows that span several user-assigned splits. Unassigned means train."""
    indices = np.array(inventory.get_readable_indices(), np.intp)
    subjects = inventory.get_subject_column_indices("named", "likely")
    group_ids = compute_groups(
        inventory, indices, include_near_duplicates=True, subject_column_indices=subjects
    )
    groups = defaultdict[int, list[int]](list)
    for index, group_id in zip(indices.tolist(), group_ids.tolist(), strict=True):
        groups[group_id].append(index)
    return [
        group
        for group in groups.values()
        if len({inventory.rows[index].split or "train" for index in group}) > 1
    ]


def _list_hierarchy_violations(
    inventory: Inventory, dataset: Dataset, edges: tuple[HierarchyEdge, ...]
) -> list[Flagged]:
    violations = []
    for row, edge in sorted(
        find_hierarchy_violations(dataset, edges), key=lambda pair: dataset.inventory_indices[pair[0]]
    ):
        parent_task = dataset.tasks[edge.parent]
        child_label, actual_parent = dataset.cells[edge.child][row], dataset.cells[edge.parent][row]
        expected_parent = parent_task.labels[edge.parent_labels[dataset.targets[edge.child].values[row]]]
        reason = f"{child_label} goes with {parent_task.name} {expected_parent}, not {actual_parent}"
        violations.append(
            Flagged(**vars(_describe_row(inventory, dataset.inventory_indices[row])), problem=reason)
        )
    return violations


def _list_similar_pairs(inventory: Inventory, dataset: Dataset, features: Floats) -> list[LookAlikePair]:
    def describe_with_split(row: int) -> Listed:
        return replace(
            _describe_row(inventory, dataset.inventory_indices[row]), split=str(dataset.splits[row])
        )

    return [
        LookAlikePair(
            images=[describe_with_split(pair.row), describe_with_split(pair.neighbor_row)],
            similarity=pair.similarity,
        )
        for pair in find_similar_pairs(features, dataset)
    ]


def _describe_label_issue(inventory: Inventory, dataset: Dataset, issue: DatasetLabelIssue) -> SuspectLabel:
    return SuspectLabel(
        **vars(_describe_row(inventory, dataset.inventory_indices[issue.row])),
        task=issue.task,
        given=issue.given,
        predicted=issue.predicted,
        confidence=issue.confidence,
    )
