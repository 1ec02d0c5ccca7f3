"""The multilabel probe head: multi-hot targets, and the margin of the tag that is nearest its threshold."""

import json
from itertools import compress
from typing import override

import numpy as np

from mtl_core.inference.task import Floats, Mask, Task
from mtl_core.tasks.base import PROBE_LOGIT_SCALE
from mtl_core.tasks.probe import ProbeHead

_THRESHOLD = 0.5


class MultilabelProbeHead(ProbeHead):
    @override
    def encode_targets(self, task: Task, values: Mask) -> Floats:
        return values[:, : len(task.labels)].astype(np.float32)

    @override
    def compute_outputs(self, task: Task, scores: Floats) -> Floats:
        # A head's outputs exclude the prior log odds, which the scores include.
        return PROBE_LOGIT_SCALE * (scores - _THRESHOLD) - np.array(task.constants, np.float32)

    @override
    def compute_uncertainty(self, scores: Floats) -> Floats:
        return np.asarray(1 - np.minimum(2 * np.abs(scores - _THRESHOLD).min(axis=1), 1))

    @override
    def predict_cells(self, task: Task, scores: Floats) -> list[str]:
        return [
            json.dumps(sorted(compress(task.labels, row)), ensure_ascii=False) for row in scores > _THRESHOLD
        ]
