"""The search phase of a study: validation of its space, feature extraction and the trials."""

import math
import time
from contextlib import closing
from functools import partial

from mtl_core.errors import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.workers import WorkerPool
from mtl_core.exporters.graphs import require_exportable
from mtl_core.models.depths import DEPTHS
from mtl_core.models.devices import count_gpus
from mtl_core.runtime import progress
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.loading import get_optuna_storage_url
from mtl_core.tracking import store
from mtl_core.tracking.runs import Run
from mtl_core.training.threads import get_trial_concurrency
from mtl_core.tuning.custom_pruner import create_pruner
from mtl_core.tuning.objective import resolve_trial_settings, run_batch, split_into_batches
from mtl_core.tuning.samplers import SamplerFactory
from mtl_core.tuning.schedule import plan_groups
from mtl_core.tuning.scheduler import run_trials
from mtl_core.tuning.search_space import SearchSpace, list_extremes
from mtl_core.tuning.storage import repair_journal
from mtl_core.tuning.study import Study
from mtl_core.tuning.trial_result import TrialResult
from mtl_core.tuning.trial_run import mark_lost_trial

_STORAGE_TAG = "mtl.study_storage"


def require_shared_stores(settings: TuneSettings) -> None:
    if settings.ray and not (get_optuna_storage_url() and store.is_server()):
        raise MtlError(
            f"--ray {settings.ray} needs stores that every machine can reach. Set MTL_STORAGE to a "
            "PostgreSQL URL, and MLFLOW_TRACKING_URI to an `mlflow server`."
        )


def build_search_space(context: ExperimentContext) -> SearchSpace:
    """Return the plan's search space. A value with which no trial could train raises now."""
    space = SearchSpace.from_settings(context.plan.resolved)
    SamplerFactory(space.search.sampler, 0)  # Both raise now for an object of the wrong type.
    if space.search.pruner:
        create_pruner(space.search.pruner)
    for key, dimension in space.dimensions.items():
        for value in list_extremes(dimension):
            context.validate_config(resolve_trial_settings(context, space, {key: value}).config)
    device_count, worker_count = (
        count_gpus() if context.device.index is None else 1,
        space.search.worker_count or 1,
    )
    if context.device.type == "cuda" and not space.search.ray_address and worker_count > device_count:
        raise MtlError(
            f"workers can't be {worker_count}: each needs its own GPU, and there are {device_count}."
        )
    require_exportable(context, resolve_trial_settings(context, space, space.baseline_params).config.trunk)
    return space


def open_study(space: SearchSpace, study_run: Run) -> Study:
    """Open or create the Optuna study that belongs to `study_run`."""
    database = get_optuna_storage_url()
    location = database or store.get_studies_directory() / f"{study_run.id}.journal"
    repair_journal(location)
    study = Study(location, study_run.id, space, must_exist=_STORAGE_TAG in study_run.tags)
    study_run.log(tags={_STORAGE_TAG: "database" if database else "journal"})
    if (trial_count := space.search.trial_count) < (started_count := study.count_started_trials()):
        raise MtlError(f"trials can't be {trial_count}: this study has already started {started_count}.")
    return study


def run_search(pool: WorkerPool, study: Study, study_run: Run) -> list[TrialResult]:
    """Run the study's pending trials, and return all of its results, by number."""
    context, space, search = pool.context, study.space, study.space.search
    if not (pending_count := len(study.list_pending_numbers())):
        return study.get_results()
    if search.is_grid:
        progress.log_info(f"The grid has {search.trial_count - 1:,} trials, after the baseline, trial 0.")
    if search.sample_size:
        progress.log_info(
            f"The trials train on {search.sample_size:,} of the training rows, and the model on all of them."
        )
    starts = [{"tail_start": start} for start in space.tail_starts[: search.trial_count]]
    configs = [
        resolve_trial_settings(context, space, space.baseline_params | start).config
        for start in starts or [{}]
    ]
    pool.extract_features(configs, *context.plan.select_rows(search.sample_size))
    trials_per_worker = math.ceil(pending_count / pool.executor.worker_count)
    objective = partial(pool.bind_context(run_batch), space, study_run.id, trials_per_worker)
    concurrency = get_trial_concurrency(DEPTHS[configs[0].trunk.depth].is_cached, context.device.type)
    results = run_trials(
        study,
        plan_groups(space, concurrency if pool.executor.is_in_process else pool.executor.worker_count),
        partial(split_into_batches, context, space),
        objective,
        pool.executor,
        time.time() + (search.timeout or math.inf),
    )
    shown_errors = set[str]()
    with closing(results), progress.show_progress_bar("Trials", search.trial_count) as show_progress:
        show_progress(search.trial_count - pending_count)
        for finished_count, result in enumerate(results, search.trial_count - pending_count + 1):
            show_progress(finished_count)
            if result.error:
                is_shown = result.error in shown_errors  # A traceback is printed once.
                shown_errors.add(result.error)
                cause = result.error.partition("\n")[0] if is_shown else result.error
                progress.log_info(f"Trial {result.number} failed: {cause}")
            if result.run_id is None:
                mark_lost_trial(study_run, result)
    return study.get_results()
