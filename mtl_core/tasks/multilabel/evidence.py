"""Evidence for the saliency maps of a multilabel task."""

from typing import override

import numpy as np

from mtl_core.inference.postprocessing.multilabel import (
    apply_thresholds,
    compute_log_odds,
    compute_probabilities,
)
from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import Evidence


class MultilabelEvidence(Evidence):
    """The support is the mean log odds of the predicted tags.

    For an empty prediction, it is the log odds against the most probable tag.
    """

    @override
    def compute_support(
        self, task: Task, calibration: Calibration, reference: Floats, outputs: Floats
    ) -> Floats:
        tag_weights = self.compute_direction(task, calibration, reference)
        return np.asarray(compute_log_odds(task, outputs, calibration) @ tag_weights)

    @override
    def compute_direction(self, task: Task, calibration: Calibration, reference: Floats) -> Floats:
        probabilities = compute_probabilities(task, reference, calibration)
        if (is_predicted := apply_thresholds(probabilities, calibration)).any():
            return np.asarray(is_predicted / is_predicted.sum())
        return np.where(np.arange(len(probabilities)) == probabilities.argmax(), -1.0, 0.0)
