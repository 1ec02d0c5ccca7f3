"""The outputs of a multiclass task in an exported ONNX graph."""

from typing import Any, override

import numpy as np

from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import OnnxExporter

_MIN_LOGIT = -1e9  # replaces a hierarchy's -inf, which a caller couldn't serialize as JSON


class MulticlassExporter(OnnxExporter):
    output_description = (
        "a calibrated logit for each of its `labels`. The highest is the answer, and their softmax gives the "
        "probabilities. Tasks of a hierarchy are decoded together already, so their answers agree."
    )
    decoding_snippet = (
        "odds = np.exp(values - values.max())\n"
        'answer = task["labels"][values.argmax()], float(odds.max() / odds.sum())'
    )
    javascript_snippet = (
        "const best = values.reduce((a, b) => Math.max(a, b));\n"
        "const total = values.reduce((sum, value) => sum + Math.exp(value - best), 0);\n"
        "return `${task.labels[values.indexOf(best)]} (${(100 / total).toFixed(1)}%)`;"
    )

    @override
    def compute_outputs(self, task: Task, outputs: Floats, calibration: Calibration) -> dict[str, Floats]:
        return {"": np.maximum(outputs, _MIN_LOGIT) / float(calibration.get("temperature", 1.0))}

    @override
    def get_metadata(self, task: Task, calibration: Calibration) -> dict[str, Any]:
        return {"labels": task.labels}
