"""Multilabel classification: any number of tags per image.

A cell is a JSON list of tags, and a target is a binary indicator for each of `Targets.labels`.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, override

import numpy as np
from numpy.typing import NDArray

from mtl_core.inference.postprocessing.multilabel import (
    apply_thresholds,
    build_columns,
    compute_log_odds,
    compute_probabilities,
)
from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task
from mtl_core.runtime.formatting import format_percent
from mtl_core.runtime.text_normalization import get_natural_sort_key
from mtl_core.statistics.intervals import compute_proportion_interval, evaluate_unweighted
from mtl_core.tasks.base import LabeledOutputs, Targets, TaskScores, TaskType, format_interval
from mtl_core.tasks.multilabel.calibration import fit_platt_scaling, fit_thresholds
from mtl_core.tasks.multilabel.details import TagMetrics, compute_tag_metrics
from mtl_core.tasks.multilabel.evidence import MultilabelEvidence
from mtl_core.tasks.multilabel.intervals import (
    compute_macro_f1_interval,
    compute_map_interval,
    describe_missing_interval,
)
from mtl_core.tasks.multilabel.label_issues import MultilabelIssueDetector
from mtl_core.tasks.multilabel.metrics import (
    compute_chance_map,
    compute_macro_f1,
    compute_mean_average_precision,
    compute_micro_f1,
)
from mtl_core.tasks.multilabel.onnx_export import MultilabelExporter
from mtl_core.tasks.multilabel.probe import MultilabelProbeHead

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_UNSEEN_TAG_LOG_ODDS = -1e9
_EMPTY_SET_TEXT = "no tags"


@dataclass(frozen=True, kw_only=True)
class MultilabelScores(TaskScores):
    map: float
    map_interval: tuple[float, float] | None  # 95%, like the other intervals
    f1: float  # micro-averaged
    f1_interval: tuple[float, float]
    macro_f1: float
    macro_f1_interval: tuple[float, float] | None
    chance: float  # the expected mAP of a random ranking
    log_loss: float  # per tag and image

    @override
    def format_cells(self) -> dict[str, str]:
        return {
            "mAP": format_percent(self.map),
            "95% interval": format_interval(self.map_interval, format_percent),
            "F1": format_percent(self.f1),
            "its interval": format_interval(self.f1_interval, format_percent),
            "macro F1": format_percent(self.macro_f1),
            "mAP by chance": format_percent(self.chance),
            "images": self._format_image_count(),
        }

    @override
    def to_metrics(self) -> dict[str, float]:
        return {"map": self.map, "f1": self.f1, "macro_f1": self.macro_f1}


class Multilabel(TaskType):
    """Trained with binary cross-entropy, and calibrated by Platt scaling with a threshold for each tag."""

    name = "set"
    label_noun = "tag"
    headline_metric = "map", "mAP"
    evidence = MultilabelEvidence()
    onnx_exporter = MultilabelExporter()
    probe_head = MultilabelProbeHead()
    inverse_temperatures = tuple(2 ** (step / 3) for step in range(-6, 7))

    @override
    def parse_labels(self, cell: str) -> tuple[str, ...]:
        return tuple(json.loads(cell)) if cell else ()

    @override
    def rename_labels(self, cell: str, mapping: Mapping[str, str]) -> str:
        tags = sorted({mapping.get(tag, tag) for tag in self.parse_labels(cell)})
        return json.dumps(tags, ensure_ascii=False) if cell else ""

    @override
    def format_cell(self, cell: str) -> str:
        return ", ".join(self.parse_labels(cell)) or _EMPTY_SET_TEXT

    @override
    def parse_cell(self, cell: str) -> list[str]:
        return list(self.parse_labels(cell))

    @override
    def create_task(self, task_name: str, cells: Sequence[str]) -> Task:
        tag_counts, row_count = self.count_labels(cells), sum(map(bool, cells))
        tags = tuple(sorted(tag_counts, key=get_natural_sort_key))
        prior_log_odds = np.log([(tag_counts[tag] + 1) / (row_count - tag_counts[tag] + 1) for tag in tags])
        return Task(task_name, tags, self.name, tuple(prior_log_odds.tolist()))

    @override
    def build_targets(self, task: Task, cells: Sequence[str]) -> Targets:
        labels = (
            *task.labels,
            *sorted(self.count_labels(cells).keys() - task.labels, key=get_natural_sort_key),
        )
        tag_indices = {tag: index for index, tag in enumerate(labels)}
        values = np.zeros((len(cells), len(labels)), bool)
        for row, cell in enumerate(cells):
            values[row, [tag_indices[tag] for tag in self.parse_labels(cell)]] = True
        return Targets(values, np.array([cell != "" for cell in cells], bool), labels)

    @override
    def assign_strata(self, cells: Sequence[str]) -> list[tuple[str, ...]]:
        """Return one stratum for each tag. The empty set is a stratum too."""
        return [(self.parse_labels(cell) or (cell,)) if cell else () for cell in cells]

    @override
    def encode_targets(self, task: Task, values: Mask) -> Floats:
        return values[:, : len(task.labels)].astype(np.float32)

    @override
    def compute_loss(self, task: Task, outputs: Tensor, values: Tensor, label_smoothing: float) -> Tensor:
        """Sum the binary cross-entropy over the tags, without smoothing, and divide by sqrt(tag count).

        A mean over many rare tags would vanish beside the other tasks' losses, and a sum would dominate them.
        """
        from torch.nn.functional import binary_cross_entropy_with_logits

        logits = outputs + _get_prior_log_odds(tuple(task.constants), outputs.device)[:, None]
        branch_targets = values[:, :, None].expand_as(logits)
        losses = binary_cross_entropy_with_logits(logits, branch_targets, reduction="none")
        return losses.sum(dim=1).div(len(task.labels) ** 0.5)

    @override
    def compute_balancing_weights(self, values: Mask) -> Floats:
        """Weight each row by the inverse frequency of its rarest tag, or of the empty set."""
        tag_counts, is_empty = values.sum(axis=0), ~values.any(axis=1)
        rarest_tag_counts = np.where(values, tag_counts, len(values)).min(axis=1)
        weights = 1 / np.where(is_empty, is_empty.sum(), rarest_tag_counts)
        return np.asarray(weights / np.mean(weights))

    @override
    def fit_calibration(self, labeled: LabeledOutputs) -> Calibration:
        task, outputs = labeled.task, labeled.outputs
        targets = labeled.targets.values[:, : len(task.labels)]
        scaling = fit_platt_scaling(task, outputs, targets)
        return {
            **scaling,
            "thresholds": fit_thresholds(compute_probabilities(task, outputs, scaling), targets).tolist(),
        }

    @override
    def compute_row_scores(self, labeled: LabeledOutputs) -> Floats:
        """Compute the F1 of each row. It is 1 if both sets are empty."""
        predictions, targets = _predict_tags(labeled), labeled.targets.values
        totals = predictions.sum(axis=1) + targets.sum(axis=1)
        return np.asarray(1 - (predictions != targets).sum(axis=1) / np.maximum(totals, 1))

    @override
    def compute_epoch_metrics(self, labeled: LabeledOutputs) -> dict[str, float]:
        return {"loss": self._compute_log_loss(labeled), "map": self.compute_selection_score(labeled, "map")}

    @override
    def compute_selection_score(self, labeled: LabeledOutputs, metric: str) -> float:
        targets = labeled.targets.values
        statistic = partial(compute_mean_average_precision, _compute_padded_log_odds(labeled), targets)
        return evaluate_unweighted(statistic, len(targets))

    @override
    def compute_baseline_score(self, labeled: LabeledOutputs, metric: str) -> float:
        return compute_chance_map(labeled.targets.values)

    @override
    def compute_scores(self, labeled: LabeledOutputs, groups: Indices) -> MultilabelScores:
        predictions, targets = _predict_tags(labeled), labeled.targets.values
        log_odds, micro_f1 = (
            _compute_padded_log_odds(labeled),
            partial(compute_micro_f1, predictions, targets),
        )
        tag_count = len(labeled.task.labels)
        map_interval = macro_f1_interval = None
        if not (no_interval_reason := describe_missing_interval(targets, tag_count)):
            model_tags = np.s_[:, :tag_count]
            map_interval = compute_map_interval(log_odds[model_tags], targets[model_tags], groups)
            macro_f1_interval = compute_macro_f1_interval(
                predictions[model_tags], targets[model_tags], groups
            )
        return MultilabelScores(
            map=self.compute_selection_score(labeled, "map"),
            map_interval=map_interval,
            f1=evaluate_unweighted(micro_f1, len(targets)),
            f1_interval=compute_proportion_interval(micro_f1, groups, max(targets.sum(), 1), targets.size),
            macro_f1=evaluate_unweighted(partial(compute_macro_f1, predictions, targets), len(targets)),
            macro_f1_interval=macro_f1_interval,
            chance=compute_chance_map(targets),
            log_loss=self._compute_log_loss(labeled),
            images=len(targets),
            groups=len(np.unique(groups)),
            no_interval_reason=no_interval_reason,
        )

    @override
    def build_report_details(self, labeled: LabeledOutputs, parents: Sequence[int]) -> list[TagMetrics]:
        return compute_tag_metrics(labeled, _compute_padded_log_odds(labeled), _predict_tags(labeled))

    @override
    def format_predictions(
        self, task: Task, outputs: Floats, calibration: Calibration
    ) -> list[tuple[str, str]]:
        decoded = build_columns(task, outputs, calibration, 0, False)
        return [
            (", ".join(tags) or _EMPTY_SET_TEXT, format_percent(confidence))
            for tags, confidence in zip(decoded[""], decoded["confidence"], strict=True)
        ]

    @override
    def compute_error_severity(self, labeled: LabeledOutputs) -> Floats:
        """Return the highest confidence among each row's wrong tag decisions."""
        probabilities = _pad_unseen_tags(labeled, _compute_tag_probabilities(labeled), 0.0)
        predictions = _predict_tags(labeled)
        confidences = np.where(predictions, probabilities, 1 - probabilities)
        return np.asarray(np.where(predictions != labeled.targets.values, confidences, 0).max(axis=1))

    @override
    def create_issue_detector(self, task: Task, targets: Targets, groups: Indices) -> MultilabelIssueDetector:
        return MultilabelIssueDetector(task, targets, groups)

    def _compute_log_loss(self, labeled: LabeledOutputs) -> float:
        logits = compute_log_odds(labeled.task, labeled.outputs, labeled.calibration)
        losses = np.logaddexp(0, logits) - logits * self.encode_targets(labeled.task, labeled.targets.values)
        return float(losses.mean())


@cache  # A copy to a GPU in each step would wait for it. A CUDA graph also needs the tensor to stay.
def _get_prior_log_odds(constants: tuple[float, ...], device: torch.device) -> Tensor:
    import torch

    return torch.tensor(constants, dtype=torch.float32, device=device)


def _compute_tag_probabilities(labeled: LabeledOutputs) -> Floats:
    return compute_probabilities(labeled.task, labeled.outputs, labeled.calibration)


def _compute_padded_log_odds(labeled: LabeledOutputs) -> Floats:
    logits = compute_log_odds(labeled.task, labeled.outputs, labeled.calibration)
    return _pad_unseen_tags(labeled, logits, _UNSEEN_TAG_LOG_ODDS)


def _predict_tags(labeled: LabeledOutputs) -> Mask:
    return _pad_unseen_tags(
        labeled, apply_thresholds(_compute_tag_probabilities(labeled), labeled.calibration), False
    )


def _pad_unseen_tags(labeled: LabeledOutputs, values: NDArray[Any], fill_value: float) -> NDArray[Any]:
    """Append a column of `fill_value` for each tag of the targets that doesn't occur in training."""
    unseen_count = len(labeled.targets.labels) - values.shape[1]
    return np.pad(values, ((0, 0), (0, unseen_count)), constant_values=fill_value)
