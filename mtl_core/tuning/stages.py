"""The gain by stage: trial 0, the best trial, the ensemble and the refit, compared on the test split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mtl_core.ensemble.model import FittedModel
from mtl_core.ensemble.refit import refit_run
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.experiment.workers import WorkerPool
from mtl_core.exporters.ensemble import ExportedModel
from mtl_core.exporters.scoring import ScoredModel, score_in_pytorch
from mtl_core.reports.schema import Stage
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks.scoring import compute_gain, compute_mean_row_score
from mtl_core.tracking.runs import Run
from mtl_core.tuning.model_selection import ModelSelection


class StageModel(NamedTuple):
    name: str
    step: str  # as in `Stage`
    model: FittedModel


@dataclass(frozen=True)
class StageComparison:
    baseline: ScoredModel | None  # trial 0, if it ran to its end
    stages: list[Stage]  # from trial 0 to the final model; empty without a baseline or a test split


def prepare_stage_models(pool: WorkerPool, selection: ModelSelection, final: FittedModel) -> list[StageModel]:
    """Return the model after each stage, trial 0 first, or none if trial 0 didn't run to its end.

    The test features of these models and of `final` are extracted in one pass.
    """
    test_rows, models = pool.context.plan.dataset.get_split_rows("test"), []
    if selection.results[0].state == "complete" and not selection.results[0].timed_out:
        models = _list_stage_models(pool, selection, final)
    configs = [*final.configs, *(config for stage in models for config in stage.model.configs)]
    pool.extract_features(configs, NO_ROWS, test_rows)
    return models


def compare_stages(
    context: ExperimentContext, models: Sequence[StageModel], final: ExportedModel
) -> StageComparison:
    """Score each stage, and its paired gains. The final model keeps its exported scores."""
    if not models:
        return StageComparison(None, [])
    by_identity = {_get_identity(final.fitted): final.scored}
    for _, _, model in models if final.scored.scores.test else models[:1]:
        if _get_identity(model) not in by_identity:
            by_identity[_get_identity(model)] = score_in_pytorch(context, model)
    baseline = by_identity[_get_identity(models[0].model)]
    if not final.scored.scores.test:
        return StageComparison(baseline, [])
    dataset, importance = context.plan.dataset, context.plan.config.importance
    groups = dataset.groups[dataset.get_split_rows("test")]

    def compare_models(candidate: ScoredModel, reference: ScoredModel) -> Gain:
        return compute_gain(candidate.graded["test"], reference.graded["test"], groups, importance)

    previous, stages = baseline, list[Stage]()
    for name, step, model in models:
        scored = by_identity[_get_identity(model)]
        outputs = scored.graded["test"]
        stage = Stage(
            name=name,
            step=step,
            score=compute_mean_row_score(outputs, importance),
            task_scores={labeled.task.name: compute_mean_row_score([labeled], {}) for labeled in outputs},
            gain=compare_models(scored, baseline) if stages else None,
            step_gain=None if scored is previous else compare_models(scored, previous),
        )
        previous, stages = scored, [*stages, stage]
    return StageComparison(baseline, stages)


def _list_stage_models(pool: WorkerPool, selection: ModelSelection, final: FittedModel) -> list[StageModel]:
    plan, best_number = pool.context.plan, selection.best_result.number

    def load_model(trial: TrainedRun) -> FittedModel:
        if trial.run.id == final.run.id:
            return final
        # With folds, a trial has to be refitted before it can be compared on the test split.
        return (
            refit_run(pool, trial)
            if len(plan.dataset.get_split_rows("test"))
            else FittedModel.from_run(plan, trial)
        )

    baseline = best = load_model(selection.best_run)
    if best_number != 0:
        baseline = load_model(TrainedRun.load(pool.context, Run.open(str(selection.results[0].run_id))))
    models = [
        StageModel("trial 0", "baseline", baseline),
        StageModel(f"best trial ({best_number})", "search", best),
    ]
    if selection.ensemble:
        # If the trials were refitted for the comparison, the refit is no stage of its own.
        is_refit_a_stage = plan.config.folds == 1 and not (plan.settings.refit and not plan.sample_size)
        models.append(
            StageModel("ensemble", "ensemble", selection.ensemble.model if is_refit_a_stage else final)
        )
    if plan.sample_size:
        models.append(StageModel("refit on all training rows", "refit", final))
    elif _get_identity(models[-1].model) != _get_identity(final):
        models.append(StageModel("refit on train + validation", "refit", final))
    return models


def _get_identity(model: FittedModel) -> tuple[str, bool]:
    return model.run.id, model.is_refit
