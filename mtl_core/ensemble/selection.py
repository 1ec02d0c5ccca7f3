"""Greedy ensemble selection (Caruana et al., 2004): each candidate's weight for each task."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Task
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.tasks import Targets, get_task_type
from mtl_core.tasks.scoring import EQUAL_IMPORTANCE, Importance, get_importance_weights

MAX_ENSEMBLE_SIZE = 4  # Six were no more accurate, and each member adds inference latency.
_SELECTION_ROUNDS = 12
_SHRINKAGE_FACTORS = (0.5, 0.25)  # tried in this order
_MAX_STANDARD_ERRORS = 2


def select_ensemble_weights(
    decoder: Decoder,
    candidate_logits: Sequence[Floats],
    targets: Sequence[Targets],
    balanced_tasks: Collection[str],
    importance: Importance = EQUAL_IMPORTANCE,
) -> Floats:
    """Return the (candidates, tasks) factors for the candidates' logits, including their temperatures.

    `candidate_logits` are held-out (rows, logits) arrays, best candidate first. At most `MAX_ENSEMBLE_SIZE`
    candidates get a nonzero factor.
    """
    logits_by_task = np.split(
        np.stack(candidate_logits, axis=2), np.cumsum(decoder.output_widths)[:-1], axis=1
    )
    task_weights = get_importance_weights(decoder.tasks, importance)
    with use_ieee_float32():
        selectors = [
            GreedyEnsembleSelector(task, logits, task_targets, task.name in balanced_tasks)
            for task, logits, task_targets in zip(decoder.tasks, logits_by_task, targets, strict=True)
        ]
        members = list(range(len(candidate_logits)))
        while True:
            weights = np.column_stack([selector.select_weights(members) for selector in selectors])
            members = [index for index in members if weights[index].any()]
            if len(members) <= MAX_ENSEMBLE_SIZE:
                break
            # Of members with equal contributions, the lower-ranked one is dropped.
            members.remove(min(reversed(members), key=lambda index: (weights[index] * task_weights).sum()))
        return np.column_stack(
            [
                selector.shrink_to_uniform(greedy_weights, members) * selector.inverse_temperatures
                for selector, greedy_weights in zip(selectors, weights.T, strict=True)
            ]
        )


def allocate_refit_tails(
    ensemble_weights: Floats, tail_count: int, importance: Floats | float = 1.0
) -> list[int]:
    """Return how many tails to refit for each member, from (members, tasks) `ensemble_weights`.

    Each member gets one. Each further tail goes to the member with the highest contribution per tail.
    """
    contributions = (ensemble_weights / ensemble_weights.sum(axis=0) * importance).sum(axis=1)
    counts = np.ones(len(ensemble_weights), int)
    for _ in range(tail_count - len(ensemble_weights)):
        counts[np.argmax(contributions / counts)] += 1
    return list(counts.tolist())


class GreedyEnsembleSelector:
    """Forward selection with replacement on one task's loss. `logits` is (rows, width, candidates)."""

    def __init__(self, task: Task, logits: Floats, targets: Targets, is_balanced: bool) -> None:
        self._task = task
        self._task_type = get_task_type(task)
        has_label = self._task_type.get_trainable_mask(task, targets)
        values = targets.values[has_label]
        sample_weights = (
            self._task_type.compute_balancing_weights(values)
            if is_balanced and has_label.any()
            else np.ones(len(values))
        )
        self._targets = torch.from_numpy(self._task_type.encode_targets(task, values))
        self._sample_weights = torch.from_numpy(sample_weights).float()
        self._logits = torch.from_numpy(logits[has_label])
        self.inverse_temperatures = np.ones(logits.shape[2])
        # Without temperature scaling, the most confident candidate would win, not the most accurate.
        if has_label.any():
            grid = self._task_type.inverse_temperatures
            losses = torch.stack([self._compute_total_losses(scale * self._logits) for scale in grid])
            self.inverse_temperatures = np.array(grid)[losses.argmin(dim=0).numpy()]
            self._logits = self._logits * torch.from_numpy(self.inverse_temperatures).float()

    def select_weights(self, eligible: list[int]) -> Floats:
        """Return a weight for each candidate, summing to 1. With no labeled row, `eligible[0]` has it all."""
        weights = np.zeros(len(self.inverse_temperatures))
        logits = self._logits[:, :, eligible]
        logit_sum = torch.zeros_like(logits[:, :, :1])
        for size in range(1, _SELECTION_ROUNDS + 1):
            best = int(self._compute_total_losses((logit_sum + logits) / size).argmin()) if len(logits) else 0
            logit_sum += logits[:, :, best : best + 1]
            weights[eligible[best]] += 1 / _SELECTION_ROUNDS
        return weights

    def shrink_to_uniform(self, weights: Floats, members: list[int]) -> Floats:
        """Shrink the overfitted greedy `weights` towards uniform, unless the loss rises significantly.

        This applies to multiclass tasks only. A poor member merely flattens their logits, but would bias a
        regression towards the mean.
        """
        if not self._task_type.is_single_label or len(self._logits) < 2:
            return weights
        uniform = np.isin(np.arange(len(weights)), members) / len(members)
        alternatives = [weights + factor * (uniform - weights) for factor in _SHRINKAGE_FACTORS]
        ensemble_logits = self._logits @ torch.from_numpy(np.column_stack([weights, *alternatives])).float()
        losses = (self._sample_weights[:, None] * self._compute_row_losses(ensemble_logits)).numpy()
        for alternative, increases in zip(alternatives, (losses[:, 1:] - losses[:, :1]).T, strict=True):
            if increases.mean() <= _MAX_STANDARD_ERRORS * increases.std() / len(increases) ** 0.5:
                return alternative
        return weights

    def _compute_total_losses(self, logits: Tensor) -> Tensor:
        return self._sample_weights @ self._compute_row_losses(logits)

    def _compute_row_losses(self, logits: Tensor) -> Tensor:
        # Without smoothing, rows that are all classified correctly would reward confidence alone.
        label_smoothing = 1 / (len(logits) + 2)
        return self._task_type.compute_loss(self._task, logits, self._targets, label_smoothing)
