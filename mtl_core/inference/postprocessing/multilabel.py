"""Multilabel tasks, stored as `set`. The outputs are (rows, labels) offsets from the prior log odds.

`Task.constants` holds each label's log odds in the training rows, so an untrained head predicts the prior.
"""

from typing import Any

import numpy as np
import pandas as pd

from ..task import Calibration, Floats, Mask, Task


def get_output_width(task: Task) -> int:
    return len(task.labels)


def compute_log_odds(task: Task, outputs: Floats, calibration: Calibration) -> Floats:
    """Compute the (rows, labels) calibrated log odds, in float64."""
    offsets = calibration.get("slope", 1.0) * outputs.astype(np.float64)
    log_odds: Floats = offsets + task.constants + calibration.get("shifts", 0.0)
    return log_odds


def compute_probabilities(task: Task, outputs: Floats, calibration: Calibration) -> Floats:
    """Compute the (rows, labels) calibrated probabilities."""
    return np.asarray(np.exp(-np.logaddexp(0, -compute_log_odds(task, outputs, calibration))))


def apply_thresholds(probabilities: Floats, calibration: Calibration) -> Mask:
    """Return whether each probability reaches its label's decision threshold."""
    return np.asarray(probabilities >= np.asarray(calibration.get("thresholds", 0.5)))


def build_columns(
    task: Task, outputs: Floats, calibration: Calibration, top_k: int, probabilities: bool
) -> dict[str, Any]:
    """Return the predicted labels and a confidence, and on request the top k and all probabilities.

    The confidence is the probability of the least certain decision, positive or negative.
    """
    label_probabilities = compute_probabilities(task, outputs, calibration)
    is_predicted = apply_thresholds(label_probabilities, calibration)
    predictions = [[task.labels[index] for index in np.flatnonzero(row)] for row in is_predicted]
    by_suffix: dict[str, Any] = {
        "": pd.Series(predictions, dtype=object),
        "confidence": np.where(is_predicted, label_probabilities, 1 - label_probabilities).min(axis=1),
    }
    if top_k:
        rankings = np.argsort(-label_probabilities, kind="stable")[:, :top_k]
        by_suffix["top_k"] = [
            [{"label": task.labels[index], "confidence": float(row[index])} for index in ranking]
            for row, ranking in zip(label_probabilities, rankings, strict=True)
        ]
    if probabilities:
        by_suffix["probabilities"] = [
            dict(zip(task.labels, row.tolist(), strict=True)) for row in label_probabilities
        ]
    return by_suffix
