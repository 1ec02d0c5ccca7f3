"""The inputs, targets and row splits of one training run."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Indices, Mask
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.frozen_tail import FrozenTail
from mtl_core.models.low_rank import LowRankTail
from mtl_core.models.network import Network
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.stacking import run_networks
from mtl_core.models.token_tail import TokenTail
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.tasks import Targets, get_task_type
from mtl_core.training.loaders import BatchLoader
from mtl_core.training.reproducibility import use_global_seed

_MAX_NARROWING_ROWS, _NARROWING_BATCH_SIZE = 1024, 64


@dataclass(frozen=True)
class TrainingData:
    """The data that a trainer fits. `train`, `val` and `folds` are row indices of `targets` and `loader`."""

    partition: BackbonePartition
    loader: BatchLoader
    decoder: Decoder
    targets: Sequence[Targets]  # one for each task
    train: Indices
    val: Indices  # If it is empty, no epoch is selected.
    folds: tuple[Indices, ...] = ()  # Each is held out from `train` in turn, and their union covers `val`.

    @cached_property
    def label_mask(self) -> Mask:
        """The (rows, tasks) mask of the cells that contribute to the loss."""
        pairs = zip(self.decoder.tasks, self.targets, strict=True)
        return np.column_stack(
            [get_task_type(task).get_trainable_mask(task, targets) for task, targets in pairs]
        )

    def split_folds(self) -> list[Self]:
        """Return the training data of each cross-validation fold, or `[self]` if there are no folds."""
        if not self.folds:
            return [self]
        return [
            replace(
                self,
                train=self.train[~np.isin(self.train, fold)],
                val=np.intersect1d(fold, self.val),
                folds=(),
            )
            for fold in self.folds
        ]

    def create_network(self, config: TrainingConfig) -> Network:
        """Create an untrained network on the loader's device. Without training rows, it must load weights."""
        device = self.loader.device
        with use_global_seed(config.seed, device):
            tail = self.partition.create_tail()
            if not config.rank:
                return Network(tail, self.decoder.output_widths).to(device)
            assert isinstance(tail, TokenTail)
            frozen = FrozenTail(tail, device)
            network = Network(LowRankTail(frozen, config.rank), self.decoder.output_widths).to(device)
        if len(self.train):
            rng = np.random.default_rng(config.seed)
            rows = rng.permutation(self.train)[:_MAX_NARROWING_ROWS]
            with use_ieee_float32():
                frozen.fit(self.loader.iter_batches(_split_rows(rows, _NARROWING_BATCH_SIZE), rng))
        return network

    def compute_branch_logits(
        self,
        networks: Sequence[Network],
        rows: Indices,
        batch_size: int = 32,
        dtype: torch.dtype = torch.float32,
    ) -> list[Tensor]:
        """Compute each task's (networks, rows, width, branches) logits in evaluation mode."""
        for network in networks:
            network.eval()
        with torch.no_grad(), use_ieee_float32() if dtype == torch.float32 else nullcontext():
            batches = [
                run_networks(networks, features, dtype)
                for features in self.loader.iter_batches(_split_rows(rows, batch_size), dtype=dtype)
            ]
        return [torch.cat(task_batches, dim=1) for task_batches in zip(*batches, strict=True)]


def _split_rows(rows: Indices, max_size: int) -> list[Indices]:
    return np.array_split(rows, math.ceil(len(rows) / max_size))
