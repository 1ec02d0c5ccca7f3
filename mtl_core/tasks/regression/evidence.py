"""Evidence for the saliency maps of a regression task."""

from typing import override

import numpy as np

from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import Evidence


class RegressionEvidence(Evidence):
    """A regression has no confidence, so the support is the negated distance from the reference output."""

    @override
    def compute_support(
        self, task: Task, calibration: Calibration, reference: Floats, outputs: Floats
    ) -> Floats:
        return np.asarray(-np.abs(outputs[:, 0] - reference[0]))

    @override
    def compute_direction(self, task: Task, calibration: Calibration, reference: Floats) -> Floats:
        return np.ones(1)
