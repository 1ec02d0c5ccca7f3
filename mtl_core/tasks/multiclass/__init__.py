"""Multiclass classification: one label per image. A target is the index of its label in `Targets.labels`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np

from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task
from mtl_core.runtime.formatting import format_percent
from mtl_core.runtime.text_normalization import get_natural_sort_key
from mtl_core.statistics.intervals import compute_accuracy_interval
from mtl_core.tasks.base import LabeledOutputs, Targets, TaskScores, TaskType, format_interval
from mtl_core.tasks.multiclass.calibration import (
    compute_calibration_error,
    compute_confidences,
    fit_temperature,
)
from mtl_core.tasks.multiclass.details import MulticlassDetails, build_multiclass_details
from mtl_core.tasks.multiclass.evidence import MulticlassEvidence
from mtl_core.tasks.multiclass.label_issues import MulticlassIssueDetector
from mtl_core.tasks.multiclass.metrics import SELECTION_METRICS, compute_log_loss
from mtl_core.tasks.multiclass.onnx_export import MulticlassExporter
from mtl_core.tasks.multiclass.probe import MulticlassProbeHead

if TYPE_CHECKING:
    from torch import Tensor

_IMBALANCE_THRESHOLD = 0.9  # the fraction of rows in the majority class


@dataclass(frozen=True, kw_only=True)
class MulticlassScores(TaskScores):
    accuracy: float
    interval: tuple[float, float]  # the 95% interval of the accuracy
    balanced_accuracy: float
    macro_f1: float
    commonest: float  # the accuracy of the majority-class baseline on these rows
    log_loss: float
    calibration_error: float

    @override
    def format_cells(self) -> dict[str, str]:
        return {
            "accuracy": format_percent(self.accuracy),
            "95% interval": format_interval(self.interval, format_percent),
            "balanced": format_percent(self.balanced_accuracy),
            "macro F1": format_percent(self.macro_f1),
            "commonest label": format_percent(self.commonest),
            "images": self._format_image_count(),
        }

    @override
    def to_metrics(self) -> dict[str, float]:
        return {
            "accuracy": self.accuracy,
            "balanced_accuracy": self.balanced_accuracy,
            "macro_f1": self.macro_f1,
            "calibration_error": self.calibration_error,
        }


class Multiclass(TaskType):
    """Trained with cross-entropy, and calibrated by temperature scaling."""

    name = "label"
    label_noun = "label"
    headline_metric = "accuracy", "accuracy"
    evidence = MulticlassEvidence()
    onnx_exporter = MulticlassExporter()
    probe_head = MulticlassProbeHead()
    is_single_label = True
    requires_full_image = False
    inverse_temperatures = tuple(2 ** (step / 3) for step in range(-6, 7))

    @override
    def parse_labels(self, cell: str) -> tuple[str, ...]:
        return (cell,) if cell else ()

    @override
    def rename_labels(self, cell: str, mapping: Mapping[str, str]) -> str:
        return mapping.get(cell, cell)

    @override
    def create_task(self, task_name: str, cells: Sequence[str]) -> Task:
        return Task(task_name, tuple(sorted(set(cells) - {""}, key=get_natural_sort_key)), self.name)

    @override
    def build_targets(self, task: Task, cells: Sequence[str]) -> Targets:
        labels = (*task.labels, *sorted(set(cells) - {"", *task.labels}, key=get_natural_sort_key))
        label_indices = {label: index for index, label in enumerate(labels)} | {"": 0}
        values = np.array([label_indices[cell] for cell in cells], np.int64)
        return Targets(values, np.array([cell != "" for cell in cells], bool), labels)

    @override
    def assign_strata(self, cells: Sequence[str]) -> list[tuple[str, ...]]:
        return [self.parse_labels(cell) for cell in cells]

    @override
    def is_imbalanced(self, targets: Targets) -> bool:
        class_counts = np.bincount(targets.values[targets.is_labeled])
        return bool(class_counts.max() >= _IMBALANCE_THRESHOLD * class_counts.sum())

    @override
    def get_trainable_mask(self, task: Task, targets: Targets) -> Mask:
        return targets.is_labeled & (targets.values < len(task.labels))

    @override
    def compute_loss(self, task: Task, outputs: Tensor, values: Tensor, label_smoothing: float) -> Tensor:
        from torch.nn.functional import cross_entropy

        branch_targets = values[:, None].expand(-1, outputs.shape[2])
        return cross_entropy(outputs, branch_targets, reduction="none", label_smoothing=label_smoothing)

    @override
    def compute_balancing_weights(self, values: Indices) -> Floats:
        class_counts = np.bincount(values)
        return len(values) / (np.count_nonzero(class_counts) * class_counts[values])

    @override
    def fit_calibration(self, labeled: LabeledOutputs) -> Calibration:
        return {"temperature": fit_temperature(labeled.outputs, labeled.targets.values)}

    @override
    def compute_row_scores(self, labeled: LabeledOutputs) -> Floats:
        return _is_correct(labeled).astype(float)

    @override
    def compute_epoch_metrics(self, labeled: LabeledOutputs) -> dict[str, float]:
        return {
            "loss": _compute_calibrated_log_loss(labeled),
            "accuracy": self.compute_selection_score(labeled, "accuracy"),
        }

    @override
    def compute_selection_score(self, labeled: LabeledOutputs, metric: str) -> float:
        return SELECTION_METRICS[metric](labeled.outputs.argmax(axis=1), labeled.targets.values)

    @override
    def compute_baseline_score(self, labeled: LabeledOutputs, metric: str) -> float:
        true_classes = labeled.targets.values
        majority_class = np.bincount(true_classes).argmax()
        return SELECTION_METRICS[metric](np.full_like(true_classes, majority_class), true_classes)

    @override
    def compute_scores(self, labeled: LabeledOutputs, groups: Indices) -> MulticlassScores:
        is_correct = _is_correct(labeled)
        confidences = compute_confidences(labeled.outputs, labeled.calibration)
        return MulticlassScores(
            accuracy=self.compute_selection_score(labeled, "accuracy"),
            interval=compute_accuracy_interval(is_correct, groups),
            balanced_accuracy=self.compute_selection_score(labeled, "balanced_accuracy"),
            macro_f1=self.compute_selection_score(labeled, "macro_f1"),
            commonest=self.compute_baseline_score(labeled, "accuracy"),
            log_loss=_compute_calibrated_log_loss(labeled),
            calibration_error=compute_calibration_error(confidences, is_correct),
            images=len(is_correct),
            groups=len(np.unique(groups)),
        )

    @override
    def build_report_details(self, labeled: LabeledOutputs, parents: Sequence[int]) -> MulticlassDetails:
        return build_multiclass_details(labeled, parents)

    @override
    def format_predictions(
        self, task: Task, outputs: Floats, calibration: Calibration
    ) -> list[tuple[str, str]]:
        predictions = zip(outputs.argmax(axis=1), compute_confidences(outputs, calibration), strict=True)
        return [(task.labels[index], format_percent(confidence)) for index, confidence in predictions]

    @override
    def compute_error_severity(self, labeled: LabeledOutputs) -> Floats:
        return np.where(_is_correct(labeled), 0, compute_confidences(labeled.outputs, labeled.calibration))

    @override
    def create_issue_detector(self, task: Task, targets: Targets, groups: Indices) -> MulticlassIssueDetector:
        return MulticlassIssueDetector(targets, groups)


def _is_correct(labeled: LabeledOutputs) -> Mask:
    return np.asarray(labeled.outputs.argmax(axis=1) == labeled.targets.values)


def _compute_calibrated_log_loss(labeled: LabeledOutputs) -> float:
    temperature = labeled.calibration.get("temperature", 1.0)
    return compute_log_loss(labeled.outputs, labeled.targets.values, temperature)
