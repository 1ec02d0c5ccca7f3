"""Multiclass tasks, stored as `label`. The outputs are (rows, classes) logits."""

from typing import Any

import numpy as np
import pandas as pd

from ..task import Calibration, Floats, Task


def get_output_width(task: Task) -> int:
    return len(task.labels)


def compute_probabilities(outputs: Floats, calibration: Calibration) -> Floats:
    """Compute the (rows, classes) softmax at the calibrated temperature, in float64."""
    shifted = (outputs - outputs.max(axis=1, keepdims=True)).astype(np.float64)
    unnormalized = np.exp(shifted / calibration.get("temperature", 1.0))
    return np.asarray(unnormalized / unnormalized.sum(axis=1, keepdims=True))


def build_columns(
    task: Task, outputs: Floats, calibration: Calibration, top_k: int, probabilities: bool
) -> dict[str, Any]:
    """Return the predicted label and its probability, and on request the top k and all probabilities."""
    class_probabilities = compute_probabilities(outputs, calibration)
    by_suffix: dict[str, Any] = {
        "": pd.Series([task.labels[index] for index in outputs.argmax(axis=1)], dtype=str),
        "confidence": class_probabilities.max(axis=1),
    }
    if top_k:
        rankings = np.argsort(-outputs, kind="stable")[:, :top_k]
        by_suffix["top_k"] = [
            [{"label": task.labels[index], "confidence": float(row[index])} for index in ranking]
            for row, ranking in zip(class_probabilities, rankings, strict=True)
        ]
    if probabilities:
        by_suffix["probabilities"] = [
            dict(zip(task.labels, row.tolist(), strict=True)) for row in class_probabilities
        ]
    return by_suffix
