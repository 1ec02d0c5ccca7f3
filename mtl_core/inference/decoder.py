"""Decoding a network's logits, concatenated in task order, into each task's predictions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from .hierarchy import HierarchyComponent, HierarchyEdge, find_hierarchy_components
from .postprocessing import get_confidences, get_postprocessor
from .selective_prediction import RiskCoverageCurve
from .task import Calibration, Floats, Mask, Task, make_unique_name


@dataclass(frozen=True)
class Decoder:
    """A model's tasks, with their hierarchy and the parameters fitted on held-out rows."""

    tasks: tuple[Task, ...]
    hierarchy_edges: tuple[HierarchyEdge, ...] = ()
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)  # by task name
    risk_coverage_curves: Mapping[str, RiskCoverageCurve] = field(default_factory=dict)  # by task name

    @cached_property
    def output_widths(self) -> list[int]:
        """The number of logits of each task."""
        return [get_postprocessor(task).get_output_width(task) for task in self.tasks]

    @cached_property
    def hierarchy_components(self) -> list[HierarchyComponent]:
        return find_hierarchy_components(self.tasks, self.hierarchy_edges)

    def split_logits(self, logits: Floats) -> list[Floats]:
        """Split `logits` into each task's (rows, width) outputs.

        Tasks in a hierarchy get their max-marginals instead, so that their argmax labels are consistent.
        """
        ends = np.cumsum(self.output_widths)
        if logits.ndim != 2 or logits.shape[1] != ends[-1]:
            raise ValueError(f"logits has shape {logits.shape}; expected (rows, {ends[-1]}).")
        logits = logits.astype(np.promote_types(logits.dtype, np.float32), copy=False)
        task_outputs = np.split(logits, ends[:-1], axis=1)
        for component in self.hierarchy_components:
            for task_index, margins in component.compute_margins(task_outputs).items():
                task_outputs[task_index] = margins
        return task_outputs

    def decode(
        self,
        logits: Floats,
        top_k: int = 0,
        probabilities: bool = False,
        review_masks: Mapping[str, Mask] | None = None,
    ) -> pd.DataFrame:
        """Return the predictions: for each task, a column with its name, then its `TASK_suffix` columns."""
        table = {}
        for task, columns in self._iter_task_columns(logits, top_k, probabilities):
            if review_masks:
                columns["review"] = review_masks[task.name]
            for suffix, column in columns.items():
                table[self.get_column_name(task, suffix)] = column
        return pd.DataFrame(table)

    def get_column_name(self, task: Task, suffix: str) -> str:
        """Return the name of a task's column. The empty suffix denotes the prediction itself."""
        return make_unique_name(f"{task.name}_{suffix}", self.tasks) if suffix else task.name

    def mark_for_review(self, logits: Floats, is_unfamiliar: Mask, target_accuracy: float) -> dict[str, Mask]:
        """Return, by task name, the rows to abstain on so that the others reach `target_accuracy`."""
        masks = {}
        for task, columns in self._iter_task_columns(logits, top_k=0, probabilities=False):
            is_confident = get_confidences(columns) > self._get_curve(task).get_threshold(target_accuracy)
            masks[task.name] = is_unfamiliar | ~is_confident
        return masks

    def describe_target_accuracy(self, target_accuracy: float) -> list[str]:
        """Return a note for each task that can't guarantee `target_accuracy`."""
        notes = (
            self._get_curve(task).describe_target_accuracy(task.name, target_accuracy) for task in self.tasks
        )
        return [note for note in notes if note]

    def to_dict(self) -> dict[str, Any]:
        return {
            "tasks": [task.to_dict() for task in self.tasks],
            "links": [edge.to_dict() for edge in self.hierarchy_edges],
            "calibrations": {name: dict(calibration) for name, calibration in self.calibrations.items()},
            "promises": {name: curve.to_dict() for name, curve in self.risk_coverage_curves.items()},
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            tuple(Task.from_dict(task) for task in stored["tasks"]),
            tuple(HierarchyEdge.from_dict(edge) for edge in stored["links"]),
            stored["calibrations"],
            {name: RiskCoverageCurve.from_dict(curve) for name, curve in stored["promises"].items()},
        )

    def _iter_task_columns(
        self, logits: Floats, top_k: int, probabilities: bool
    ) -> Iterator[tuple[Task, dict[str, Any]]]:
        for task, outputs in zip(self.tasks, self.split_logits(logits), strict=True):
            calibration = self.calibrations.get(task.name, {})
            yield (
                task,
                get_postprocessor(task).build_columns(task, outputs, calibration, top_k, probabilities),
            )

    def _get_curve(self, task: Task) -> RiskCoverageCurve:
        return self.risk_coverage_curves.get(task.name, RiskCoverageCurve())
