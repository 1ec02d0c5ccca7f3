"""The one training loop, for every depth. It yields after each epoch, and neither logs nor prunes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mtl_core.errors import MtlError
from mtl_core.extensions.extension import Extension
from mtl_core.runtime.out_of_memory import translate_memory_errors
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.tasks.custom_metrics import NO_CUSTOM_METRICS, CustomMetrics
from mtl_core.tasks.scoring import align_outputs, compute_validation_score
from mtl_core.training.checkpoints import StateDict, TrainingState
from mtl_core.training.data import TrainingData
from mtl_core.training.learner import Learner
from mtl_core.training.learner_batch import LearnerBatch
from mtl_core.training.metrics import MetricAccumulator

OPTIMIZER_SETTINGS = ("lr", "head_lr_factor", "momentum", "weight_decay", "schedule", "step_epochs")

_DIVERGENCE_MESSAGE = "Training diverged: the logits contain NaN or infinity. Lower --lr."


def can_share_step(first: TrainingConfig, second: TrainingConfig) -> bool:
    """Return whether two trials can be in one batch: low-rank tails that differ in their optimizers alone."""
    changes = {key: getattr(second, key) for key in ("loss_weights", *OPTIMIZER_SETTINGS)}
    return first.rank > 0 and second == replace(first, **changes)


class Trainer:
    """Trains a batch of trials, addressed by their index in `configs`. A lone one is a batch of one.

    With folds, each trial has a network for each fold. They train in lockstep, and the first one's weights
    are kept.
    """

    @translate_memory_errors()
    def __init__(
        self,
        data: TrainingData,
        configs: Sequence[TrainingConfig],
        losses: Sequence[Extension] = (),
        metrics: CustomMetrics = NO_CUSTOM_METRICS,
    ) -> None:
        assert all(can_share_step(configs[0], config) for config in configs[1:])
        self.data, self.configs, self._metrics = data, configs, metrics
        self.errors: dict[int, MtlError] = {}  # of the trials that failed, in the order in which they did
        self.states = [TrainingState() for _ in configs]
        self.folds = [LearnerBatch(fold, configs, losses) for fold in data.split_folds()]

    @property
    def learners(self) -> dict[int, Learner]:
        """The first fold's learner of each trial that is still training."""
        return self.folds[0].learners

    def iter_epochs(
        self, should_stop: Callable[[], bool] = lambda: False
    ) -> Iterator[dict[int, TrainingState]]:
        """Train the remaining epochs. After each, yield the state of every trial that finished it.

        `should_stop` is called after every step. Once it returns True, the partial epoch is scored and
        yielded as the last. A trial that fails moves to `errors`, and the last one to do so raises its error.
        """
        while self.learners:
            state = self.states[next(iter(self.learners))]
            if len(state.history) == self.configs[0].epochs or state.timed_out:
                return
            self._train_epoch(len(state.history), should_stop)
            if not self.learners:
                raise next(reversed(self.errors.values()))
            yield {index: self.states[index] for index in self.learners}

    def remove_trial(self, index: int) -> None:
        """Stop training one trial. The others go on as if it had never been in the batch."""
        for fold in self.folds:
            fold.remove_learner(index)

    def create_snapshot(self, index: int) -> TrainingState:
        """Return a trial's state with everything that `restore` needs."""
        snapshots = [fold.learners[index].create_snapshot() for fold in self.folds]
        return replace(
            self.states[index],
            latest=_merge_folds([snapshot["latest"] for snapshot in snapshots]),
            weighting=_merge_folds([snapshot["weighting"] for snapshot in snapshots]),
            optimizer=_merge_folds([snapshot["optimizer"] for snapshot in snapshots]),
        )

    def restore(self, index: int, snapshot: TrainingState) -> None:
        parts = snapshot.latest, snapshot.weighting, snapshot.optimizer
        for fold_index, fold in enumerate(self.folds):
            fold.learners[index].restore_snapshot(*(_select_fold(tensors, fold_index) for tensors in parts))
        self.states[index] = replace(snapshot, latest={}, weighting={}, optimizer={})

    @translate_memory_errors()
    def _train_epoch(self, epoch: int, should_stop: Callable[[], bool]) -> None:
        data, timed_out = self.data, False
        accumulators = [MetricAccumulator(data.decoder, data.targets, "train")]
        for fold in self.folds:
            timed_out |= fold.train_epoch(epoch, accumulators[0], should_stop)
        if len(data.val):
            order = np.argsort(np.concatenate([fold.data.val for fold in self.folds]))
            logits = torch.cat([fold.validate() for fold in self.folds], dim=1)[:, torch.from_numpy(order)]
            accumulators.append(MetricAccumulator(data.decoder, data.targets, "val"))
            accumulators[1].add(logits, data.val)
        metrics_by_trial = zip(*(accumulator.compute_metrics() for accumulator in accumulators), strict=True)
        for position, (index, splits) in enumerate(zip(list(self.learners), metrics_by_trial, strict=True)):
            try:
                self._raise_for_failure(index, has_diverged=None in splits)
                metrics = {key: value for split in splits for key, value in split.items()}
                if len(data.val):
                    metrics |= self._record_validation(index, logits[position].clone())
            except MtlError as error:
                self.errors[index] = error
                self.remove_trial(index)
                continue
            state = self.states[index]
            state.history.append(metrics | {"lr": self.learners[index].optimizer.param_groups[0]["lr"]})
            state.timed_out = timed_out

    def _raise_for_failure(self, index: int, has_diverged: bool) -> None:
        for fold in self.folds:
            if error := fold.learners[index].error:
                raise error
        if has_diverged:
            hint = " Check also that the loss and its gradient are finite." * bool(
                self.learners[index].losses
            )
            raise MtlError(_DIVERGENCE_MESSAGE + hint)

    def _record_validation(self, index: int, logits: Tensor) -> dict[str, float]:
        """Keep the weights if this is the trial's best epoch so far. Return its score and custom metrics."""
        state, config, data = self.states[index], self.configs[index], self.data
        outputs = align_outputs(data.decoder, logits.numpy(), [targets[data.val] for targets in data.targets])
        score = compute_validation_score(outputs, config.ranking_metrics, config.importance, self._metrics)
        state.validation_logits["last"] = logits
        if score.objective_value > state.best_objective_value:
            state.best_epoch, state.best_objective_value = len(state.history) + 1, score.objective_value
            state.best_weights = self.learners[index].copy_weights()
            state.validation_logits["logits"] = logits.clone()
        return self._metrics.compute_epoch_metrics(outputs) | {"val_score": score.score}


def _merge_folds(folds: list[StateDict]) -> StateDict:
    """Return one dict, in which the keys of every fold but the first end in `@<fold>`."""
    return {
        f"{key}@{fold}" if fold else key: tensor
        for fold, tensors in enumerate(folds)
        for key, tensor in tensors.items()
    }


def _select_fold(tensors: StateDict, fold: int) -> StateDict:
    keys = (name.partition("@") for name in tensors)
    return {
        key: tensors[key + separator + index] for key, separator, index in keys if int(index or 0) == fold
    }
