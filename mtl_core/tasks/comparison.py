"""Paired comparison of two models on the same images, task by task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices
from mtl_core.statistics.intervals import Gain, compute_paired_gain
from mtl_core.tasks import get_task_type
from mtl_core.tasks.base import LabeledOutputs
from mtl_core.tasks.scoring import EQUAL_IMPORTANCE, Importance, align_outputs, get_importance_weights


@dataclass(frozen=True)
class Paired:
    """The mean row scores of two models, and the gain of the second over the first."""

    first: float
    second: float
    gain: Gain


@dataclass(frozen=True)
class PairedComparison:
    """The result of comparing two models."""

    mean: Paired  # over the tasks, weighted by importance
    tasks: dict[str, Paired]  # by the second model's task names
    image_count: int  # with a label for at least one task


def align_outputs_with_cells(
    decoder: Decoder, logits: Floats, cells: Mapping[str, Sequence[str]]
) -> list[LabeledOutputs]:
    """Align outputs with the `cells` of each task, and return them in the order of `cells`.

    Tasks and labels are matched by name, because two models may differ in their labels and in both orders.
    """
    empty_cells = [""] * len(logits)
    targets = [
        get_task_type(task).build_targets(task, cells.get(task.name, empty_cells)) for task in decoder.tasks
    ]
    outputs_by_task = {labeled.task.name: labeled for labeled in align_outputs(decoder, logits, targets)}
    return [outputs_by_task[task_name] for task_name in cells if task_name in outputs_by_task]


def compare_outputs(
    first: Sequence[LabeledOutputs],
    second: Sequence[LabeledOutputs],
    groups: Indices,
    balanced_tasks: Collection[str] = (),
    importance: Importance = EQUAL_IMPORTANCE,
) -> PairedComparison:
    """Compare the outputs of two models on the same rows and tasks.

    Rows of the `balanced_tasks` are weighted by inverse label frequency. Otherwise a model could gain by
    never predicting a rare label.
    """
    scores = np.full((2, len(groups), len(second)), np.nan)  # (models, rows, tasks)
    for task_index, (old, new) in enumerate(zip(first, second, strict=True)):
        is_balanced = new.task.name in balanced_tasks
        row_weights = new.task_type.compute_balancing_weights(new.targets.values) if is_balanced else 1.0
        scores[0, new.rows, task_index] = row_weights * old.task_type.compute_row_scores(old)
        scores[1, new.rows, task_index] = row_weights * new.task_type.compute_row_scores(new)
    task_means, differences = np.nanmean(scores, axis=1), scores[1] - scores[0]
    task_results = {
        labeled.task.name: Paired(
            first=float(task_means[0, task_index]),
            second=float(task_means[1, task_index]),
            gain=compute_paired_gain(differences[:, [task_index]], groups),
        )
        for task_index, labeled in enumerate(second)
    }
    task_weights = get_importance_weights([labeled.task for labeled in second], importance)
    first_mean, second_mean = np.average(task_means, axis=1, weights=task_weights).tolist()
    return PairedComparison(
        mean=Paired(first_mean, second_mean, compute_paired_gain(differences, groups, task_weights)),
        tasks=task_results,
        image_count=int((~np.isnan(differences)).any(axis=1).sum()),
    )
