"""Accumulation of an epoch's losses and metrics over its batches, for each trial of a batch."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Indices
from mtl_core.tasks import Targets
from mtl_core.tasks.scoring import align_outputs

_MAX_PENDING_LOGITS = 2**24  # Scoring waits for the device, so batches are buffered.


class MetricAccumulator:
    """Averages each task's metrics over its labeled rows of one split."""

    def __init__(self, decoder: Decoder, targets: Sequence[Targets], split: str) -> None:
        self._decoder = decoder
        self._targets = targets
        self._split = split
        self._pending_batches: list[tuple[Tensor, Indices]] = []
        self._pending_logit_count = 0
        self._sums: dict[int, dict[str, dict[str, float]]] = {}  # by trial, metric and task
        self._row_counts = Counter[tuple[int, str]]()  # by trial and task
        self._diverged_trials: set[int] = set()

    def add(self, logits: Tensor, rows: Indices) -> None:
        """Add a batch of (trials, rows, outputs) logits."""
        self._pending_batches.append((logits, rows))
        self._pending_logit_count += logits.numel()
        if self._pending_logit_count >= _MAX_PENDING_LOGITS:
            self._score_pending_batches()

    def compute_metrics(self) -> list[dict[str, float] | None]:
        """Return each trial's `<split>_<metric>/<task>`, and their mean over the tasks, `<split>_<metric>`.

        A trial whose logits contain NaN or infinity has None.
        """
        self._score_pending_batches()
        return [
            None if trial in self._diverged_trials else self._compute_means(trial) for trial in self._sums
        ]

    def _compute_means(self, trial: int) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for metric, sums in self._sums[trial].items():
            name = f"{self._split}_{metric}"
            means = {f"{name}/{task}": total / self._row_counts[trial, task] for task, total in sums.items()}
            metrics |= {name: sum(means.values()) / len(means)} | means
        return metrics

    def _score_pending_batches(self) -> None:
        if not self._pending_batches:
            return
        logits_by_trial = torch.cat([logits for logits, _ in self._pending_batches], dim=1).cpu().numpy()
        rows = np.concatenate([rows for _, rows in self._pending_batches])
        targets = [task_targets[rows] for task_targets in self._targets]
        self._pending_batches, self._pending_logit_count = [], 0
        for trial, logits in enumerate(logits_by_trial):
            sums = self._sums.setdefault(trial, defaultdict(lambda: defaultdict(float)))
            if not np.isfinite(logits).all():
                self._diverged_trials.add(trial)
                continue
            for outputs in align_outputs(self._decoder, logits, targets):
                self._row_counts[trial, outputs.task.name] += len(outputs.rows)
                for metric, value in outputs.task_type.compute_epoch_metrics(outputs).items():
                    sums[metric][outputs.task.name] += value * len(outputs.rows)
