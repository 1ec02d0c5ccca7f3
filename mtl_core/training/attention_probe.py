"""An attentive probe on cached patches, cross-validated. It finds what a pooled feature averages away.

A few learned queries pool an image's patches, and a linear layer regresses the targets on the result. The
folds train together on the same batches, each with the loss of its held-out groups masked.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mtl_core.inference.task import Floats, Indices
from mtl_core.statistics.kernel_ridge import TargetSource

_FOLD_COUNT, _QUERY_COUNT = 5, 4
_BATCH_SIZE = 32
_EPOCH_COUNT, _MAX_STEP_COUNT = 25, 400
_LEARNING_RATE, _WEIGHT_DECAY = 0.01, 0.1
_STATISTICS_ROW_COUNT = 128  # from which the patches' mean and deviation are estimated

type PatchSource = Callable[[Indices], Tensor]  # returns the (rows, patches, width) features of some rows


class AttentionProbe:
    """Fits on construction. `groups` has an element for each row that the two sources accept."""

    def __init__(self, get_patches: PatchSource, get_targets: TargetSource, groups: Indices) -> None:
        rng = np.random.default_rng(0)
        _, group_indices = np.unique(groups, return_inverse=True)
        self._folds = rng.permutation(group_indices.max() + 1)[group_indices] % _FOLD_COUNT
        self._get_patches = get_patches
        sample = get_patches(rng.permutation(len(groups))[:_STATISTICS_ROW_COUNT])
        self._mean, self._deviation = sample.mean(dim=(0, 1)), sample.std(dim=(0, 1), correction=0) + 1e-6
        width, output_count = sample.shape[2], get_targets(np.arange(1)).shape[1]
        queries = rng.normal(0, 0.02, (_FOLD_COUNT * _QUERY_COUNT, width))
        self._queries = sample.new_tensor(queries).requires_grad_()
        self._weights = sample.new_zeros(_FOLD_COUNT, _QUERY_COUNT * width, output_count).requires_grad_()
        mean_rows = rng.permutation(len(groups))[: _MAX_STEP_COUNT * _BATCH_SIZE]
        self._intercept = sample.new_tensor(get_targets(mean_rows).mean(axis=0))
        self._fit(get_targets, rng)

    @torch.no_grad()
    def predict_held_out(self, rows: Indices) -> Floats:
        """Return the (rows, outputs) predictions of the folds that didn't train on each row's group."""
        predictions = [
            self._compute_scores(self._get_patches(batch))
            .cpu()
            .numpy()[np.arange(len(batch)), self._folds[batch]]
            for batch in np.array_split(rows, math.ceil(len(rows) / _BATCH_SIZE))
        ]
        return np.vstack(predictions)

    @torch.enable_grad()  # type: ignore[no-untyped-call,untyped-decorator,unused-ignore]
    def _fit(self, get_targets: TargetSource, rng: np.random.Generator) -> None:
        row_count = len(self._folds)
        step_count = min(_EPOCH_COUNT * math.ceil(row_count / _BATCH_SIZE), _MAX_STEP_COUNT)
        optimizer = torch.optim.AdamW([self._queries, self._weights], weight_decay=_WEIGHT_DECAY)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=step_count)
        for _ in range(step_count):
            rows = rng.choice(row_count, min(_BATCH_SIZE, row_count), replace=False)
            patches = self._get_patches(rows)
            # Half of the patches regularize as dropout does, in half the time.
            patch_indices = rng.permutation(patches.shape[1])[: math.ceil(patches.shape[1] / 2)]
            patches = patches[:, torch.from_numpy(patch_indices).to(patches.device)]
            errors = self._compute_scores(patches) - patches.new_tensor(get_targets(rows))[:, None]
            is_trained = patches.new_tensor(self._folds[rows, None] != np.arange(_FOLD_COUNT))
            optimizer.zero_grad()
            torch.autograd.backward((errors.square().sum(dim=2) * is_trained).mean())
            optimizer.step()
            schedule.step()

    def _compute_scores(self, patches: Tensor) -> Tensor:
        """Compute the (rows, folds, outputs) scores. Standardization is applied to the smaller operands."""
        attention = (patches @ (self._queries / self._deviation).T).softmax(dim=1)
        pooled = (attention.transpose(1, 2) @ patches - self._mean) / self._deviation
        scores = torch.einsum("bfd,fdo->bfo", pooled.reshape(len(patches), _FOLD_COUNT, -1), self._weights)
        return scores / math.sqrt(self._weights.shape[1]) + self._intercept
