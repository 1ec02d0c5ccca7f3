"""The multiclass probe head: one-hot targets, and the margin between the two highest scores."""

from typing import override

import numpy as np

from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.tasks.base import PROBE_LOGIT_SCALE
from mtl_core.tasks.probe import ProbeHead


class MulticlassProbeHead(ProbeHead):
    @override
    def encode_targets(self, task: Task, values: Indices) -> Floats:
        return np.asarray(values[:, None] == np.arange(len(task.labels)), np.float32)

    @override
    def compute_outputs(self, task: Task, scores: Floats) -> Floats:
        return PROBE_LOGIT_SCALE * scores

    @override
    def compute_uncertainty(self, scores: Floats) -> Floats:
        second, first = np.partition(scores, -2, axis=1)[:, -2:].T
        return np.asarray(1 - np.minimum(first - second, 1))

    @override
    def predict_cells(self, task: Task, scores: Floats) -> list[str]:
        return [task.labels[index] for index in scores.argmax(axis=1)]
