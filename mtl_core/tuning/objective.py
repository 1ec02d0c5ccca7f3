"""One batch of trials, as any worker runs it: train, prune, and log each trial as a child run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mtl_core.errors import MtlError, StoreError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import create_trainer
from mtl_core.experiment.forecast import DurationForecast
from mtl_core.extensions.errors import ExtensionError
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import validate_settings
from mtl_core.settings.resolved import ResolvedSettings, TrainingConfig
from mtl_core.tracking.runs import Run
from mtl_core.training.data import TrainingData
from mtl_core.training.trainer import can_share_step
from mtl_core.tuning.scheduler import BatchControl
from mtl_core.tuning.search_space import SearchSpace
from mtl_core.tuning.study import TrialParameters
from mtl_core.tuning.trial_result import TrialResult
from mtl_core.tuning.trial_run import TrialRun


def split_into_batches(
    context: ExperimentContext, space: SearchSpace, trials: Sequence[TrialParameters]
) -> list[list[TrialParameters]]:
    """Partition `trials` into batches that can share a step, keeping their order."""
    batches: list[tuple[TrainingConfig, list[TrialParameters]]] = []
    for trial in (trial for trial in trials if not trial.error):
        config = resolve_trial_settings(context, space, trial.overrides, trial.repeat).config
        if batch := next((batch for first, batch in batches if can_share_step(first, config)), None):
            batch.append(trial)
        else:
            batches.append((config, [trial]))
    return [batch for _, batch in batches] + [[trial] for trial in trials if trial.error]


def run_batch(
    context: ExperimentContext,
    space: SearchSpace,
    study_run_id: str,
    trials_per_worker: int,
    trials: Sequence[TrialParameters],
    control: BatchControl,
) -> list[TrialResult]:
    """Train trials that share a step. Any error but a `StoreError` fails only those that haven't ended."""
    study_run = Run.open(study_run_id)
    runs = [
        TrialRun(
            context.plan,
            study_run,
            trial,
            resolve_trial_settings(context, space, trial.overrides, trial.repeat),
        )
        for trial in trials
    ]
    try:
        if not all(run.result for run in runs):
            _train_batch(
                context, _load_data(context, space, runs[0].config), runs, control, trials_per_worker
            )
    except StoreError:
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, MtlError) else f"{type(error).__name__}: {error}"
        return [run.log_failure(cause) for run in runs]
    return [run.result for run in runs if run.result]


def _load_data(context: ExperimentContext, space: SearchSpace, config: TrainingConfig) -> TrainingData:
    rows = context.plan.select_rows(context.plan.sample_size)
    if space.search.tail_starts and space.search.ranges:
        # Another image size or view needs its own feature extraction, and one pass serves every start.
        trunks = (replace(config.trunk, tail_start=start) for start in space.search.tail_starts)
        context.features.load_store([replace(config, trunk=trunk) for trunk in trunks], *rows)
    return context.create_training_data(config, *rows)


def _train_batch(
    context: ExperimentContext,
    data: TrainingData,
    runs: Sequence[TrialRun],
    control: BatchControl,
    trials_per_worker: int,
) -> None:
    """Train and end every trial. An error in a user's loss, metric or callback fails only its trial.

    One that an earlier attempt ended trains again without logging, so that the others see the same batch.
    """
    trainer = create_trainer(context, data, [run.config for run in runs])
    forecast = DurationForecast(data, runs[0].config, trials_per_worker)

    def should_stop() -> bool:
        if runs[0].number == 0:
            forecast.record_step()
        return control.is_deadline_exceeded()

    def notify_callbacks(index: int, method_name: str) -> bool:
        """Return whether the trial goes on. A replayed one fails in the epoch in which it did before."""
        run, epoch = runs[index], len(trainer.states[index].history)
        try:
            if not run.result:
                callbacks[index].notify(method_name)
        except ExtensionError as error:
            run.log_failure(str(error), epoch - (method_name == "on_epoch_end"))
        if run.result and run.result.state == "failed" and max(epoch, 1) > run.result.epoch_count:
            trainer.remove_trial(index)
        return index in trainer.learners

    callbacks = {
        index: run.create_callback_runner(trainer, index) for index, run in enumerate(runs) if not run.result
    }
    for index in range(len(runs)):
        notify_callbacks(index, "on_train_start")
    try:
        for epoch, states in enumerate(trainer.iter_epochs(should_stop), 1):
            states = {
                index: state for index, state in states.items() if notify_callbacks(index, "on_epoch_end")
            }
            for index, state in states.items():
                runs[index].log_epoch(state)
            values = {runs[index].number: state.best_objective_value for index, state in states.items()}
            pruned_numbers = control.report_epoch(epoch, values) if values else set()
            for index, state in states.items():
                if (
                    runs[index].number in pruned_numbers
                    or epoch == runs[index].config.epochs
                    or state.timed_out
                ):
                    notify_callbacks(index, "on_train_end")
                    trainer.remove_trial(index)
                    runs[index].log_result(data.partition, state)
    finally:
        for index, error in trainer.errors.items():
            runs[index].log_failure(str(error), len(trainer.states[index].history))


def resolve_trial_settings(
    context: ExperimentContext, space: SearchSpace, overrides: Mapping[str, Any], repeat: int = 0
) -> ResolvedSettings:
    """Resolve the study's settings again with `overrides`, so that each default suits this trial.

    A tail start or a learning rate from a default dimension counts as a default, since the user didn't ask
    for it. Such a rate is a multiple of the default rate, whichever that is for this trial.
    """
    study, overrides = space.settings, dict(overrides)
    stored = study.defaults.model_copy(update={"repeat": study.config.repeat + repeat})
    if "tail_start" in overrides and space.search.tail_starts:
        stored = stored.model_copy(update={"tail_start": overrides.pop("tail_start")})
    is_default_lr = study.provided.lr is None and "lr" not in space.search.ranges
    sampled_lr = overrides.pop("lr", None) if is_default_lr else None
    provided = validate_settings(
        TrainSettings, study.provided.model_dump(include=set(TrainSettings.model_fields)) | overrides
    )
    settings = context.resolve_settings(provided, stored, study.config.row_count)
    if sampled_lr is None:
        return settings
    lr = sampled_lr * (settings.config.lr / study.config.lr)
    return replace(settings, config=replace(settings.config, lr=lr))
