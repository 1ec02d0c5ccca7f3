"""Evidence for the saliency maps of a multiclass task."""

from typing import override

import numpy as np

from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import Evidence

_MIN_LOGIT = -1e4  # Replaces the -inf of a class that a hierarchy rules out.


class MulticlassEvidence(Evidence):
    """The support is the log odds of the predicted class against all others."""

    @override
    def compute_support(
        self, task: Task, calibration: Calibration, reference: Floats, outputs: Floats
    ) -> Floats:
        logits, predicted_class = _scale_logits(outputs, calibration), reference.argmax()
        other_logits = np.delete(logits, predicted_class, axis=1)
        return np.asarray(logits[:, predicted_class] - np.logaddexp.reduce(other_logits, axis=1))

    @override
    def compute_direction(self, task: Task, calibration: Calibration, reference: Floats) -> Floats:
        is_predicted = np.arange(len(reference)) == reference.argmax()
        other_logits = np.where(is_predicted, -np.inf, _scale_logits(reference, calibration))
        return np.asarray(is_predicted - np.exp(other_logits - np.logaddexp.reduce(other_logits)))


def _scale_logits(outputs: Floats, calibration: Calibration) -> Floats:
    return np.asarray(np.maximum(outputs, _MIN_LOGIT) / calibration.get("temperature", 1.0), np.float64)
