"""Training of one network to its last epoch, in a run that can be resumed after any epoch."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from mtl_core.errors import MtlError
from mtl_core.experiment import run_logging
from mtl_core.experiment.callbacks import CallbackRunner
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.forecast import DurationForecast
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.runtime import progress
from mtl_core.settings.resolved import ResolvedSettings, TrainingConfig
from mtl_core.tasks.custom_metrics import CustomMetrics
from mtl_core.tracking.runs import Run
from mtl_core.training import checkpoints
from mtl_core.training.checkpoints import StateDict
from mtl_core.training.data import TrainingData
from mtl_core.training.threads import get_threads_per_trial, use_thread_count
from mtl_core.training.trainer import Trainer

_SNAPSHOT_TAG, _SNAPSHOT_DIRECTORY = "mtl.resume_from", "resume"


@dataclass(frozen=True, kw_only=True)
class TrainedRun:
    """A trial or a training run that has ended, with what it learned."""

    run: Run
    settings: ResolvedSettings
    weights: StateDict  # at `best_epoch`
    history: list[dict[str, float]]  # the metrics of each epoch
    best_epoch: int  # counted from 1
    validation_logits: ValidationLogits | None

    @property
    def is_pruned(self) -> bool:
        return self.run.tags.get(run_logging.STATE_TAG) == "pruned"

    @property
    def is_timed_out(self) -> bool:
        return run_logging.TIMED_OUT_TAG in self.run.tags

    @classmethod
    def load(cls, context: ExperimentContext, run: Run) -> Self:
        settings = context.read_settings(run)
        return cls(
            run=run,
            settings=settings,
            weights=run_logging.read_weights(run, context.partitions.get(settings.config.trunk)),
            history=json.loads(run.read_artifact(run_logging.HISTORY_FILE)),
            best_epoch=int(run.tags[run_logging.BEST_EPOCH_TAG]),
            validation_logits=ValidationLogits.read(run),
        )


def create_trainer(
    context: ExperimentContext, data: TrainingData, configs: Sequence[TrainingConfig]
) -> Trainer:
    """Return a trainer, initialized with the weights of the `start_from` run if the plan has one."""
    settings = context.plan.settings
    for metric in settings.metrics if len(data.val) else ():
        if metric.name == settings.score and not metric.is_available:
            raise MtlError(metric.format_refusal())
    trainer = Trainer(data, configs, settings.loss, CustomMetrics(settings.metrics, data.decoder.tasks))
    if run_id := settings.start_from:
        weights = run_logging.read_weights(Run.open(run_id), data.partition)
        for learner in trainer.learners.values():
            learner.network.load_weights(weights)
    return trainer


def fit_network(context: ExperimentContext, settings: ResolvedSettings, run: Run) -> TrainedRun:
    """Train from the run's last snapshot to the end, and log every epoch. A finished run is only loaded."""
    if run_logging.has_checkpoint(run):
        return TrainedRun.load(context, run)
    plan, config = context.plan, settings.config
    data = context.create_training_data(config, *plan.select_rows())
    trainer, forecast = create_trainer(context, data, [config]), DurationForecast(data, config)
    if snapshot_name := run.tags.get(_SNAPSHOT_TAG):
        with run.download_artifact(snapshot_name) as file:
            trainer.restore(0, checkpoints.read_state(file))
        progress.log_info(f"Going on after epoch {len(trainer.states[0].history)}.")

    def record_step() -> bool:
        forecast.record_step()
        return False

    with (
        use_thread_count(config.threads or get_threads_per_trial()),
        progress.show_progress_bar("Epochs", config.epochs) as show_progress,
    ):
        callbacks = CallbackRunner(plan.settings.callbacks, trainer, 0, run.id)
        callbacks.notify("on_train_start")
        for states in trainer.iter_epochs(record_step):
            callbacks.notify("on_epoch_end")
            state = states[0]
            # Two files alternate, so that a kill during a write leaves the other intact.
            snapshot_name = f"{_SNAPSHOT_DIRECTORY}/{len(state.history) % 2}.safetensors"
            run.write_artifact(snapshot_name, checkpoints.serialize(trainer.create_snapshot(0)))
            run_logging.log_epoch(run, state, tags={_SNAPSHOT_TAG: snapshot_name})
            show_progress(len(state.history))
    callbacks.notify("on_train_end")
    state = trainer.states[0]
    run_logging.log_best_epoch(run, plan, data.partition, state)
    run.delete_artifact(_SNAPSHOT_DIRECTORY)
    return TrainedRun(
        run=run,
        settings=settings,
        weights=state.best_weights,
        history=state.history,
        best_epoch=state.best_epoch,
        validation_logits=ValidationLogits.from_state(plan, state),
    )
