"""The refit: training a selected model again, on the rows that its selection had to hold out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from mtl_core.ensemble.builder import Ensemble
from mtl_core.ensemble.model import FittedModel, Member
from mtl_core.errors import StoreError
from mtl_core.executors.dispatch import MAX_ATTEMPTS, dispatch_items
from mtl_core.experiment import run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun, create_trainer, fit_network
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.experiment.workers import WorkerPool
from mtl_core.inference.task import Indices
from mtl_core.runtime import progress
from mtl_core.settings.resolved import StoredDefaults, TrainingConfig
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.runs import Run
from mtl_core.training.checkpoints import StateDict


@dataclass(frozen=True, kw_only=True)
class _RefitJob:
    """One tail to train. It is sent to a worker."""

    run_id: str
    index: int
    config: TrainingConfig
    epoch_count: int
    rows: Indices
    branch_weights: StateDict  # No row is left to fit a head's mix of its branches, so the member's is kept.

    @property
    def file_name(self) -> str:
        return f"tails/{self.index}.safetensors"

    @property
    def tag(self) -> str:
        return f"mtl.tail.{self.index}"


def refit_ensemble(pool: WorkerPool, ensemble: Ensemble) -> FittedModel:
    """Return the ensemble as it is served: refitted on the splits that its description names, if any."""
    description = ensemble.description
    rows = np.flatnonzero(np.isin(pool.context.plan.dataset.splits, description.trained_again_on))
    if not len(rows):
        return ensemble.model
    return _refit_members(pool, ensemble.model, [member.tails for member in description.members], rows)


def refit_run(pool: WorkerPool, source: TrainedRun) -> FittedModel:
    """Return a trial or a training run as it is served.

    With folds, or with `refit` and a test split, it is refitted on every row outside that split. A trial that
    had a sample of the training rows needs `refit_sampled_trial` instead.
    """
    plan = pool.context.plan
    model, is_test = FittedModel.from_run(plan, source), plan.dataset.splits == "test"
    if source.settings.config.folds > 1 or (plan.settings.refit and is_test.any() and not plan.sample_size):
        return _refit_members(pool, model, [1], np.flatnonzero(~is_test))
    return model


def refit_sampled_trial(context: ExperimentContext, study_run: Run, trial: TrainedRun) -> FittedModel:
    """Train a trial's settings on all training rows, in a child run of the study."""
    plan, stored = context.plan, _get_refit_defaults(context, trial).model_copy(update={"threads": None})
    settings = context.resolve_settings(
        trial.settings.provided, stored, len(plan.dataset.get_split_rows("train"))
    )
    tags = {RUN_TYPE_TAG: "train", "mtl.settings_from": trial.run.id}
    earlier_runs = (child for child in study_run.list_children() if tags.items() <= child.tags.items())
    run = next(earlier_runs, None) or study_run.start_child("every row", tags)
    run.set_status("RUNNING")
    run_logging.log_plan(run, plan, settings)
    trained = fit_network(context, settings, run)
    run.set_status("FINISHED")
    return FittedModel.from_run(plan, trained)


def _get_refit_defaults(context: ExperimentContext, source: TrainedRun) -> StoredDefaults:
    """Return the defaults of `source` with whole matrices, which are more accurate than low-rank updates."""
    defaults = source.settings.defaults
    # The weights of `start_from` fit only their own form.
    return defaults if context.plan.settings.start_from else defaults.model_copy(update={"rank": 0})


def _refit_members(
    pool: WorkerPool, model: FittedModel, tail_counts: Sequence[int], rows: Indices
) -> FittedModel:
    """Replace each member by its count of tails with new seeds. A stored tail is not retrained."""
    context, run = pool.context, model.run
    members: list[Member] = []
    for member, tail_count in zip(model.members, tail_counts, strict=True):
        stored = _get_refit_defaults(context, member.source)
        config = context.resolve_settings(member.source.settings.provided, stored, len(rows)).config
        ensemble_weights = {task: weight / tail_count for task, weight in member.ensemble_weights.items()}
        for _ in range(tail_count):
            seed = (config.seed + 1 + len(members)) % 2**32
            members.append(
                replace(member, config=replace(config, seed=seed), ensemble_weights=ensemble_weights)
            )
    jobs = [
        _RefitJob(
            run_id=run.id,
            index=index,
            config=member.config,
            # A pruned trial's validation logits describe only a network that stops where it did.
            epoch_count=len(member.source.history) if member.source.is_pruned else member.config.epochs,
            rows=rows,
            branch_weights={key: tensor for key, tensor in member.weights.items() if key.endswith(".mix")},
        )
        for index, member in enumerate(members)
    ]
    weights = {
        job.index: run_logging.read_weights(run, context.partitions.get(job.config.trunk), job.file_name)
        for job in jobs
        if job.tag in run.tags
    }
    if pending := [job for job in jobs if job.index not in weights]:
        pool.extract_features([job.config for job in jobs], rows, NO_ROWS)
        train_tail = partial(pool.bind_context(_train_tail), pool.executor.get_cancellation_check())
        results = dispatch_items(pool.executor, pending, lambda job: partial(train_tail, job))
        for job, result in progress.track_progress(
            results, f"Training again on {len(rows):,} rows", len(pending)
        ):
            if result is None:
                raise StoreError(
                    f"{MAX_ATTEMPTS} workers died while refitting tail {job.index}. Check their memory."
                )
            weights[job.index] = result
    members = [replace(member, weights=weights[index]) for index, member in enumerate(members)]
    return replace(model, members=members, train_rows=rows, is_refit=True)


def _train_tail(context: ExperimentContext, is_cancelled: Callable[[], bool], job: _RefitJob) -> StateDict:
    data = context.create_training_data(job.config, job.rows, NO_ROWS)
    trainer = create_trainer(context, data, [job.config])
    for _ in islice(trainer.iter_epochs(is_cancelled), job.epoch_count):
        pass
    weights, (state,) = trainer.learners[0].copy_weights() | job.branch_weights, trainer.states
    if not state.timed_out:
        run = Run.open(job.run_id)
        run_logging.write_checkpoint(
            run, job.file_name, context.plan, data.partition, weights, len(state.history)
        )
        run.log(tags={job.tag: job.file_name})
    return weights
