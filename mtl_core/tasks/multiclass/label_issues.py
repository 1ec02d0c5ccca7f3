"""Multiclass label issues: rows whose label the label noise model finds improbable."""

from collections.abc import Iterator
from typing import override

import numpy as np

from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.statistics.label_noise import MIN_ERROR_PROBABILITY, LabelNoiseModel, fit_label_noise
from mtl_core.tasks.base import (
    MIN_OUT_OF_GROUP_EXAMPLES,
    PROBE_LOGIT_SCALE,
    LabelIssue,
    LabelIssueDetector,
    Targets,
)


class MulticlassIssueDetector(LabelIssueDetector):
    def __init__(self, targets: Targets, groups: Indices) -> None:
        self._classes = targets.values
        self._labels = targets.labels
        self._is_eligible = has_out_of_group_examples(targets.values, groups)
        self._noise_model: LabelNoiseModel | None = None

    @override
    def find_issues(self, rows: Indices, scores: Floats) -> Iterator[LabelIssue]:
        rows, logits = rows[self._is_eligible[rows]], PROBE_LOGIT_SCALE * scores[self._is_eligible[rows]]
        if not len(rows):
            return
        classes, predictions = self._classes[rows], logits.argmax(axis=1)
        self._noise_model = self._noise_model or fit_label_noise(logits, classes)
        error_probabilities = self._noise_model.compute_error_probabilities(logits, classes)
        for index in np.flatnonzero(
            (predictions != classes) & (error_probabilities >= MIN_ERROR_PROBABILITY)
        ):
            yield LabelIssue(
                row=int(rows[index]),
                observed_label=self._labels[classes[index]],
                predicted_label=self._labels[predictions[index]],
                suggested_cell=self._labels[predictions[index]],
                confidence=float(error_probabilities[index]),
            )


def has_out_of_group_examples(classes: Indices, groups: Indices) -> Mask:
    """Return, for each row, whether other groups have at least `MIN_OUT_OF_GROUP_EXAMPLES` of its class."""
    group_class_keys = np.unique(groups, return_inverse=True)[1] * (classes.max() + 1) + classes
    _, key_indices, key_counts = np.unique(group_class_keys, return_inverse=True, return_counts=True)
    return np.asarray(np.bincount(classes)[classes] - key_counts[key_indices] >= MIN_OUT_OF_GROUP_EXAMPLES)
