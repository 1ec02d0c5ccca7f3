"""From a study's trials to its final model. Every choice here is made on validation data."""

from collections.abc import Sequence
from dataclasses import dataclass

from mtl_core.ensemble.builder import Candidate, Ensemble, build_ensemble, find_ensemble
from mtl_core.ensemble.model import FittedModel
from mtl_core.ensemble.refit import refit_ensemble, refit_run, refit_sampled_trial
from mtl_core.errors import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.experiment.workers import WorkerPool
from mtl_core.tracking.runs import Run
from mtl_core.tuning.trial_result import TrialResult, get_best_trial, rank_trials

_MAX_CANDIDATES = 30  # Each further candidate is one more chance to fit the noise of the validation rows.


@dataclass(frozen=True, kw_only=True)
class ModelSelection:
    """What the final model is made from: the ensemble if there is one, or else the best trial."""

    results: Sequence[TrialResult]  # of every trial, by number
    best_result: TrialResult
    best_run: TrainedRun
    ensemble: Ensemble | None


def select_final_model(
    context: ExperimentContext, study_run: Run, results: Sequence[TrialResult], use_ensemble: bool
) -> ModelSelection:
    """Select the best trial and the ensemble. There is no ensemble without a cached trunk to share."""
    best = get_best_trial(results)
    if context.plan.config.folds > 1 and best.timed_out:
        raise MtlError(
            f"The timeout expired before any trial had finished its {context.plan.config.folds} folds. "
            f"Continue with --resume {study_run.id}."
        )
    ensemble = find_ensemble(context, study_run, len(results)) if use_ensemble else None
    if use_ensemble and not ensemble and (candidates := _load_candidates(context, study_run, results)):
        ensemble = build_ensemble(context, study_run, candidates, len(results))
    best_run = TrainedRun.load(context, Run.open(str(best.run_id)))
    return ModelSelection(results=results, best_result=best, best_run=best_run, ensemble=ensemble)


def refit_final_model(pool: WorkerPool, study_run: Run, selection: ModelSelection) -> FittedModel:
    """Return the selected model as it is served, refitted on more rows where the plan allows that."""
    if selection.ensemble:
        selection.ensemble.model.run.set_status("RUNNING")
        model = refit_ensemble(pool, selection.ensemble)
        model.run.set_status("FINISHED")
        return model
    if pool.context.plan.sample_size:
        return refit_sampled_trial(pool.context, study_run, selection.best_run)
    return refit_run(pool, selection.best_run)


def _load_candidates(
    context: ExperimentContext, study_run: Run, results: Sequence[TrialResult]
) -> list[Candidate]:
    """Return the complete trials that share the best one's cached trunk. The best at each tail start lead."""
    runs, trunk_key = {child.id: child for child in study_run.list_children()}, None
    leaders: dict[int, Candidate] = {}
    others: list[Candidate] = []
    for rank, result in enumerate(rank_trials(results), 1):
        run = runs.get(str(result.run_id))  # The user may have deleted it.
        if run is None or result.state != "complete" or result.timed_out:
            continue
        settings = context.read_settings(run)
        partition = context.partitions.get(settings.config.trunk)
        if not partition.depth.is_cached or partition.cache_key != (trunk_key or partition.cache_key):
            continue
        is_leader = partition.spec.tail_start not in leaders
        if (is_leader or len(others) < _MAX_CANDIDATES) and (logits := ValidationLogits.read(run)):
            trunk_key = partition.cache_key
            candidate = Candidate(
                trial_number=result.number, rank=rank, run=run, settings=settings, validation_logits=logits
            )
            if is_leader:
                leaders[partition.spec.tail_start] = candidate
            else:
                others.append(candidate)
    return [*leaders.values(), *others][:_MAX_CANDIDATES]
