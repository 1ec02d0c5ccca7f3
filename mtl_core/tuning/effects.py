"""The data of a study's effects: each complete trial's validation metrics, with their jackknife."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.extensions.errors import ExtensionError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.statistics.effects import TrialMeasurements
from mtl_core.statistics.jackknife import Jackknife
from mtl_core.tasks import LabeledOutputs
from mtl_core.tasks.custom_metrics import NO_CUSTOM_METRICS, CustomMetrics
from mtl_core.tasks.scoring import align_outputs, get_importance_weights, get_score_name, uses_score_setting
from mtl_core.tracking.runs import Run
from mtl_core.tuning.trial_result import TrialResult

_MAX_JACKKNIFE_ROW_COUNT = 400


def load_measurements(
    plan: Plan, runs: Sequence[Run], results: Sequence[TrialResult]
) -> TrialMeasurements | None:
    """Measure the trials that ran to their end, from the validation logits that their `runs` hold.

    Return None if no run holds any, as in format 1.
    """
    runs_by_id = {run.id: run for run in runs}  # The user may have deleted some.
    trials = (
        (result, logits.best_epoch)
        for result in results
        if result.state == "complete" and not result.timed_out and result.run_id in runs_by_id
        if (logits := ValidationLogits.read(runs_by_id[result.run_id]))
    )
    config, custom_metrics = plan.config, CustomMetrics(plan.settings.metrics, plan.dataset.tasks)
    return measure_trials(
        plan.scored_dataset, plan.decoder, trials, config.ranking_metrics, config.importance, custom_metrics
    )


def measure_trials(
    dataset: Dataset,
    decoder: Decoder,
    trials: Iterable[tuple[TrialResult, Floats]],
    metrics: Mapping[str, str],
    importance: Mapping[str, float],
    custom_metrics: CustomMetrics = NO_CUSTOM_METRICS,
) -> TrialMeasurements | None:
    """Score each trial's (validation rows, outputs) logits. `metrics` holds each task's `score` setting."""
    groups, targets = dataset.groups[dataset.get_split_rows("val")], dataset.get_split_targets("val")
    labeled_groups = {
        task: groups[task_targets.is_labeled]
        for task, task_targets in zip(dataset.tasks, targets, strict=True)
        if task_targets.is_labeled.any()
    }
    jackknife = Jackknife.from_groups(groups, _MAX_JACKKNIFE_ROW_COUNT)
    is_kept = np.zeros((len(jackknife.replicates), len(groups)), bool)
    for mask, rows in zip(is_kept, jackknife.replicates, strict=True):
        mask[rows] = True

    results, values = [], []
    for result, logits in trials:
        results.append(result)
        values.append(
            [
                _measure_task(labeled, metrics[labeled.task.name], is_kept[:, labeled.rows], custom_metrics)
                for labeled in align_outputs(decoder, logits, targets)
            ]
        )
    if not results:
        return None
    by_sample = np.moveaxis(np.array(values), 2, 0)  # (1 + replicates, trials, tasks, 2)
    return TrialMeasurements(
        numbers=[result.number for result in results],
        params=[result.params for result in results],
        repeats=[result.repeat for result in results],
        task_names=[task.name for task in labeled_groups],
        score_names=[get_score_name([task], metrics) for task in labeled_groups],
        importance=get_importance_weights(list(labeled_groups), importance),
        sample_sizes=np.array([len(np.unique(groups)) for groups in labeled_groups.values()], float),
        values=by_sample[0],
        deviations=jackknife.compute_deviations(by_sample[1:]),
    )


def _measure_task(
    labeled: LabeledOutputs, metric: str, is_kept: Mask, custom_metrics: CustomMetrics
) -> list[tuple[float, float]]:
    """Return the score and the loss on all rows, and then on those of each replicate in `is_kept`."""

    def measure_rows(rows: Indices) -> tuple[float, float]:
        subset = replace(
            labeled, rows=labeled.rows[rows], outputs=labeled.outputs[rows], targets=labeled.targets[rows]
        )
        values = labeled.task_type.compute_epoch_metrics(subset)
        score = values[key] if key in values else custom_metrics.compute_selection_score(subset, metric)
        return score, values["loss"]

    def measure_replicate(mask: Mask) -> tuple[float, float]:
        # A user's metric may be undefined on a replicate that lacks a class.
        with suppress(ExtensionError), warnings.catch_warnings(action="ignore"):
            return measure_rows(np.flatnonzero(mask)) if mask.any() else full_sample
        return full_sample

    key = metric if uses_score_setting(labeled.task, metric) else labeled.task_type.headline_metric[0]
    full_sample = measure_rows(np.arange(len(labeled.rows)))
    return [full_sample, *map(measure_replicate, is_kept)]
