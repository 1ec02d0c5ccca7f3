"""The regression probe head: one standardized target."""

from typing import override

import numpy as np

from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.inference.task import Floats, Task
from mtl_core.tasks.probe import ProbeHead

_MAX_TARGET = 4.0  # Least squares is sensitive to outliers, so the standardized targets are clipped.


class RegressionProbeHead(ProbeHead):
    @override
    def encode_targets(self, task: Task, values: Floats) -> Floats:
        standardized = TargetTransform(*task.constants).apply(values[:, None])
        return standardized.clip(-_MAX_TARGET, _MAX_TARGET).astype(np.float32)

    @override
    def compute_outputs(self, task: Task, scores: Floats) -> Floats:
        return scores

    @override
    def compute_uncertainty(self, scores: Floats) -> Floats:
        """Return 1 for every row. Regression has no margin, so diversity alone ranks its rows."""
        return np.ones(len(scores), np.float32)

    @override
    def predict_cells(self, task: Task, scores: Floats) -> list[str]:
        return [
            repr(float(f"{value:.4g}")) for value in TargetTransform(*task.constants).invert(scores[:, 0])
        ]
