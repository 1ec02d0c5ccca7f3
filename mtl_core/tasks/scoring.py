"""Scoring and calibration of a model over all of its tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.errors import MtlError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.settings.training import BUILT_IN_SCORES
from mtl_core.statistics.intervals import Gain, compute_paired_gain
from mtl_core.tasks import get_task_type
from mtl_core.tasks.base import LabeledOutputs, Scores, Targets
from mtl_core.tasks.custom_metrics import NO_CUSTOM_METRICS, CustomMetrics

type Importance = Mapping[str, float]  # by task name; a missing task has importance 1

EQUAL_IMPORTANCE: Importance = {}

_SCORE_DECIMALS = 7


@dataclass(frozen=True)
class ValidationScore:
    """The selection score and the loss, each an importance-weighted mean over the tasks."""

    score: float
    loss: float

    @property
    def objective_value(self) -> float:
        """The score rounded to seven decimals, minus a tie-breaker below 4e-8 that grows with the loss."""
        tie_breaker = 0.4 * 10.0**-_SCORE_DECIMALS * (self.loss / (1 + self.loss))
        return round(self.score, _SCORE_DECIMALS) - tie_breaker


def align_outputs(decoder: Decoder, logits: Floats, targets: Sequence[Targets]) -> list[LabeledOutputs]:
    """Align each task's outputs with its targets on the labeled rows. A task without any is omitted."""
    return [
        LabeledOutputs(
            task=task,
            task_type=get_task_type(task),
            rows=rows,
            outputs=outputs[rows],
            targets=task_targets[rows],
            calibration=decoder.calibrations.get(task.name, {}),
        )
        for task, outputs, task_targets in zip(
            decoder.tasks, decoder.split_logits(logits), targets, strict=True
        )
        if len(rows := np.flatnonzero(task_targets.is_labeled))
    ]


def compute_validation_score(
    labeled_outputs: Sequence[LabeledOutputs],
    metrics: Mapping[str, str],
    importance: Importance = EQUAL_IMPORTANCE,
    custom_metrics: CustomMetrics = NO_CUSTOM_METRICS,
) -> ValidationScore:
    """Average the tasks' selection scores and losses. `metrics` holds the `score` setting of each task."""
    if not labeled_outputs:
        raise MtlError("0 of the images to score have a label; expected at least 1. Label some of them.")
    scores = [
        custom_metrics.compute_selection_score(labeled, metrics[labeled.task.name])
        for labeled in labeled_outputs
    ]
    losses = [labeled.task_type.compute_epoch_metrics(labeled)["loss"] for labeled in labeled_outputs]
    weights = get_importance_weights([labeled.task for labeled in labeled_outputs], importance)
    return ValidationScore(
        float(np.average(scores, weights=weights)), float(np.average(losses, weights=weights))
    )


def get_importance_weights(tasks: Sequence[Task], importance: Importance) -> Floats:
    """Return the importance of each task, or equal weights if all of them have importance 0."""
    weights = np.array([importance.get(task.name, 1.0) for task in tasks])
    return weights if weights.any() else np.ones(len(tasks))


def uses_score_setting(task: Task, metric: str) -> bool:
    """Return whether `metric` ranks the task. A built-in one applies only to single labels."""
    return get_task_type(task).is_single_label or metric not in BUILT_IN_SCORES


def get_score_name(tasks: Sequence[Task], metrics: Mapping[str, str]) -> str:
    """Return the display name of the metric that `ValidationScore.score` averages; "score" for a mixture."""
    names = {
        metrics[task.name]
        if uses_score_setting(task, metrics[task.name])
        else get_task_type(task).headline_metric[1]
        for task in tasks
    }
    return names.pop().replace("_", " ").replace("f1", "F1") if len(names) == 1 else "score"


def get_headline_metrics(tasks: Sequence[Task]) -> dict[str, str]:
    """Return the display names of the metrics that charts show for `tasks`, by metric key."""
    return dict(get_task_type(task).headline_metric for task in tasks)


def is_better_than_chance(labeled_outputs: Sequence[LabeledOutputs], metrics: Mapping[str, str]) -> bool:
    """Return whether at least one task scores higher than the best predictor that ignores the image."""
    for labeled in labeled_outputs:
        if (metric := metrics[labeled.task.name]) not in BUILT_IN_SCORES:
            metric = "balanced_accuracy"  # A user's metric has no known baseline.
        if (
            labeled.task_type.compute_selection_score(labeled, metric)
            > labeled.task_type.compute_baseline_score(labeled, metric) + 1e-9
        ):
            return True
    return False


def calibrate_decoder(decoder: Decoder, logits: Floats, targets: Sequence[Targets]) -> Decoder:
    """Return `decoder` with a calibration fitted for each task that has a labeled row."""
    calibrations = {
        labeled.task.name: labeled.task_type.fit_calibration(labeled)
        for labeled in align_outputs(decoder, logits, targets)
    }
    return replace(decoder, calibrations=calibrations)


def score_tasks(labeled_outputs: Sequence[LabeledOutputs], groups: Indices) -> Scores:
    """Compute the reported metrics of each task. `groups` covers all rows that the model was run on."""
    return {
        labeled.task.name: labeled.task_type.compute_scores(labeled, groups[labeled.rows])
        for labeled in labeled_outputs
    }


def compute_mean_row_score(labeled_outputs: Sequence[LabeledOutputs], importance: Importance) -> float:
    """Average the row scores within each task, then over the tasks. A gain is the difference of two."""
    task_means = [labeled.task_type.compute_row_scores(labeled).mean() for labeled in labeled_outputs]
    weights = get_importance_weights([labeled.task for labeled in labeled_outputs], importance)
    return float(np.average(task_means, weights=weights))


def compute_gain(
    candidate: Sequence[LabeledOutputs],
    reference: Sequence[LabeledOutputs],
    groups: Indices,
    importance: Importance = EQUAL_IMPORTANCE,
) -> Gain:
    """Compute the gain of the `candidate` model's outputs over the `reference` model's, on the same rows."""
    differences = np.full((len(groups), len(candidate)), np.nan)
    for task_index, (new, old) in enumerate(zip(candidate, reference, strict=True)):
        differences[new.rows, task_index] = new.task_type.compute_row_scores(
            new
        ) - old.task_type.compute_row_scores(old)
    weights = get_importance_weights([labeled.task for labeled in candidate], importance)
    return compute_paired_gain(differences, groups, weights)


@dataclass(frozen=True, kw_only=True)
class SplitScores:
    val: Scores
    test: Scores | None


def build_score_metrics(prefix: str, scores: Scores) -> dict[str, float]:
    """Return `<prefix>_<metric>/<task>` for each task's metrics, and their means as `<prefix>_<metric>`."""
    values_by_metric: dict[str, dict[str, float]] = {}
    for task_name, task_scores in scores.items():
        for metric, value in task_scores.to_metrics().items():
            key = f"{prefix}_{metric}"
            values_by_metric.setdefault(key, {})[f"{key}/{task_name}"] = value
    metrics: dict[str, float] = {}
    for key, task_values in values_by_metric.items():
        metrics |= task_values | {key: sum(task_values.values()) / len(task_values)}
    return metrics
