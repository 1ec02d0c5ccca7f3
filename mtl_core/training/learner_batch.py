"""The learners of several trials on one fold, which take each step together on one batch of images."""

import copy
import math
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mtl_core.extensions.extension import Extension
from mtl_core.inference.task import Floats, Indices
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.devices import (
    estimate_micro_batch_size,
    get_memory_budget,
    select_training_dtype,
    to_device,
)
from mtl_core.models.layers import Dropout, Standardize
from mtl_core.models.stacking import average_stacked_branches, run_networks
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.tasks import get_task_type
from mtl_core.training.cuda_graphs import CapturedFunction, supports_capture
from mtl_core.training.custom_losses import create_losses
from mtl_core.training.data import TrainingData
from mtl_core.training.learner import Learner
from mtl_core.training.loss_weighting import backpropagate
from mtl_core.training.metrics import MetricAccumulator
from mtl_core.training.optimization import set_learning_rates
from mtl_core.training.reproducibility import use_global_seed

_MAX_STANDARDIZATION_ROWS = 5000
# On a CPU, the patches of a batch should fit in its caches. A GPU's time goes by the number of batches.
_MAX_CPU_VALIDATION_BATCH_SIZE, _MAX_GPU_VALIDATION_BATCH_SIZE = 32, 256


class LearnerBatch:
    """Trains `learners`, by trial index. A batch of images over the memory budget runs as micro-batches."""

    def __init__(
        self, data: TrainingData, configs: Sequence[TrainingConfig], losses: Sequence[Extension] = ()
    ) -> None:
        self.data, self.device = data, data.loader.device
        self._config = config = configs[0]  # for the settings that the trials share
        self._dtype = select_training_dtype(self.device, config.precision)
        network = data.create_network(config)
        two_image_batch = next(data.loader.iter_batches([data.train[[0, 0]]]))
        self.micro_batch_size = estimate_micro_batch_size(
            network, two_image_batch, get_memory_budget(self.device)
        )
        for layer in network.modules():
            if isinstance(layer, Standardize):
                stride = len(data.train) // _MAX_STANDARDIZATION_ROWS + 1
                layer.fit(data.loader.load_pooled_features(data.train[::stride]))
        networks = [network, *(copy.deepcopy(network) for _ in configs[1:])]
        self.learners = {
            index: Learner(network, configs[index], create_losses(losses, data.decoder.tasks, self.device))
            for index, network in enumerate(networks)
        }
        self._generator = torch.Generator(self.device)
        for layer in (layer for network in networks for layer in network.modules()):
            if isinstance(layer, Dropout):
                layer.generator = self._generator
        self._sample_weights = _compute_sample_weights(data, config.balanced_tasks)
        # A step on cached features is hundreds of small kernels, whose launches would take most of its time.
        self._is_captured = (
            supports_capture(self.device)
            and data.partition.depth.is_cached
            and self.learners[0].weighting.is_capturable
            and not losses
        )
        self._step: Callable[..., Tensor] | None = None

    def remove_learner(self, trial_index: int) -> None:
        del self.learners[trial_index]
        self._step = None

    def validate(self) -> Tensor:
        """Fit each head's branch weights, and return the (T, validation rows, outputs) logits on the CPU."""
        data, networks = self.data, [learner.network for learner in self.learners.values()]
        is_cpu = self.device.type == "cpu"
        max_size = _MAX_CPU_VALIDATION_BATCH_SIZE if is_cpu else _MAX_GPU_VALIDATION_BATCH_SIZE
        logits = data.compute_branch_logits(
            networks, data.val, min(self.micro_batch_size, max_size), self._dtype
        )
        for task_index, task_logits in enumerate(logits if logits[0].shape[3] > 1 else ()):
            labeled = np.flatnonzero(data.label_mask[data.val, task_index])
            targets = self._load_targets(task_index, data.val[labeled])
            compute_loss = partial(self._compute_losses, task_index, targets, 0.0)
            labeled_logits = task_logits[:, to_device(labeled, self.device)]
            for network, trial_logits in zip(networks, labeled_logits, strict=True):
                network.heads[task_index].fit_branch_weights(trial_logits, compute_loss)
        return average_stacked_branches(networks, logits).cpu()

    def train_epoch(
        self, epoch: int, metrics: MetricAccumulator, is_deadline_exceeded: Callable[[], bool]
    ) -> bool:
        """Train the 0-based `epoch`, checking the deadline after each step.

        Return whether the deadline stopped training before the last step of the last epoch.
        """
        data, config = self.data, self._config
        rng = np.random.default_rng([config.seed, epoch])
        batches = [
            _split_evenly(rows, self.micro_batch_size)
            for rows in _split_evenly(rng.permutation(data.train), config.batch_size)
        ]
        for learner in self.learners.values():
            learner.network.train()
            learner.weighting.start_epoch(copy.deepcopy(rng))
        seed = int(rng.integers(2**32))
        self._generator.manual_seed(seed)
        with (
            # A backbone may sample from the global generator. Tails on cached features don't, so they
            # need no lock and can run concurrently.
            nullcontext() if data.partition.depth.is_cached else use_global_seed(seed, self.device),
            use_ieee_float32() if self._dtype == torch.float32 else nullcontext(),
        ):
            inputs = data.loader.iter_batches([rows for batch in batches for rows in batch], rng, self._dtype)
            for step, micro_batches in enumerate(batches):
                label_counts = np.maximum(data.label_mask[np.concatenate(micro_batches)].sum(axis=0), 1)
                for rows in micro_batches:
                    metrics.add(self._run_micro_batch(rows, next(inputs), label_counts), rows)
                for learner in self.learners.values():
                    set_learning_rates(learner.optimizer, learner.config, epoch + step / len(batches))
                    learner.update_parameters(keep_gradient_buffers=self._is_captured)
                if is_deadline_exceeded():
                    return (epoch + 1, step + 1) != (config.epochs, len(batches))
        return False

    def _run_micro_batch(self, rows: Indices, features: Sequence[Tensor], label_counts: Indices) -> Tensor:
        """Accumulate the gradients of `rows`, whose batch has `label_counts` labeled rows by task."""
        counts = label_counts.astype(np.float32)
        row_weights = self._sample_weights[rows] / counts
        label_fractions = self.data.label_mask[rows].sum(axis=0, dtype=np.float32) / counts
        targets = [self._load_targets(task_index, rows) for task_index in range(len(counts))]
        step: Callable[..., Tensor] = self._accumulate_gradients
        if self._is_captured:
            step = self._step = self._step or CapturedFunction(step, self._generator)
        return step(
            to_device(row_weights, self.device), to_device(label_fractions, self.device), *targets, *features
        )

    def _accumulate_gradients(self, row_weights: Tensor, label_fractions: Tensor, *inputs: Tensor) -> Tensor:
        """Backpropagate every trial's loss, and return the (T, B, outputs) logits.

        `inputs` are each task's targets, and then the features. Nothing here waits for the device.
        """
        learners, task_count = list(self.learners.values()), len(label_fractions)
        networks = [learner.network for learner in learners]
        logits = run_networks(networks, inputs[task_count:], self._dtype)
        row_losses = [
            self._compute_row_losses(task_index, task_logits, targets, row_weights)
            for task_index, (task_logits, targets) in enumerate(zip(logits, inputs, strict=False))
        ]
        losses_by_trial = (torch.stack(row_losses, 2) * row_weights[:, None]).sum(0)
        backpropagate([learner.weighting for learner in learners], networks, losses_by_trial, label_fractions)
        return average_stacked_branches(networks, [task_logits.detach() for task_logits in logits])

    def _compute_row_losses(
        self, task_index: int, logits: Tensor, targets: Tensor, row_weights: Tensor
    ) -> Tensor:
        """Map one task's (T, B, width, branches) logits to (B, T) losses, summed over the branches."""
        learners = list(self.learners.values())
        if task_index in learners[0].losses:
            losses = [
                learner.compute_custom_losses(task_index, trial_logits, targets, row_weights[:, task_index])
                for learner, trial_logits in zip(learners, logits, strict=True)
            ]
            return torch.stack(losses, 1)
        branch_logits = logits.permute(1, 2, 0, 3).flatten(2)  # The loss treats all trials' branches alike.
        branch_losses = self._compute_losses(task_index, targets, self._config.label_smoothing, branch_logits)
        return torch.unflatten(branch_losses, 1, (len(learners), -1)).sum(2)

    def _load_targets(self, task_index: int, rows: Indices) -> Tensor:
        """Return encoded targets on the device. An unlabeled row's is a placeholder, which needs weight 0."""
        task, values = self.data.decoder.tasks[task_index], self.data.targets[task_index].values[rows]
        values[~self.data.label_mask[rows, task_index]] = 0
        return to_device(get_task_type(task).encode_targets(task, values), self.device)

    def _compute_losses(
        self, task_index: int, targets: Tensor, label_smoothing: float, branch_logits: Tensor
    ) -> Tensor:
        """Map one task's (B, width, branches) logits to (B, branches) losses."""
        task = self.data.decoder.tasks[task_index]
        return get_task_type(task).compute_loss(task, branch_logits, targets, label_smoothing)


def _split_evenly(rows: Indices, max_size: int) -> list[Indices]:
    """Split `rows` into batches of nearly equal size. None has a single row, which batch norm rejects."""
    return np.array_split(rows, max(min(math.ceil(len(rows) / max_size), len(rows) // 2), 1))


def _compute_sample_weights(data: TrainingData, balanced_tasks: Collection[str]) -> Floats:
    """Return (rows, tasks) loss weights: 0 where unlabeled, and class-balancing for `balanced_tasks`."""
    weights = data.label_mask.astype(np.float32)
    for task_index, task in enumerate(data.decoder.tasks):
        if task.name in balanced_tasks:
            rows = data.train[data.label_mask[data.train, task_index]]
            weights[rows, task_index] = get_task_type(task).compute_balancing_weights(
                data.targets[task_index].values[rows]
            )
    return weights
