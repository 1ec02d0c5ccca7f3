"""The outputs of a multilabel task in an exported ONNX graph."""

from typing import Any, override

import numpy as np

from mtl_core.inference.postprocessing.multilabel import compute_log_odds
from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import OnnxExporter


class MultilabelExporter(OnnxExporter):
    output_description = (
        "a calibrated logit for each of its `labels`, whose sigmoid is that tag's probability. The answer is "
        "the tags whose probabilities reach their `thresholds`."
    )
    decoding_snippet = (
        "chances = np.exp(-np.logaddexp(0, -values))\n"
        'answer = [task["labels"][tag] for tag in np.flatnonzero(chances >= task["thresholds"])]'
    )
    javascript_snippet = (
        "const isPredicted = index => 1 / (1 + Math.exp(-values[index])) >= task.thresholds[index];\n"
        'return task.labels.filter((_, index) => isPredicted(index)).join(", ") || "(none)";'
    )

    @override
    def compute_outputs(self, task: Task, outputs: Floats, calibration: Calibration) -> dict[str, Floats]:
        return {"": compute_log_odds(task, outputs, calibration).astype(np.float32)}

    @override
    def get_metadata(self, task: Task, calibration: Calibration) -> dict[str, Any]:
        thresholds = np.broadcast_to(calibration.get("thresholds", 0.5), len(task.labels))
        return {"labels": task.labels, "thresholds": thresholds.tolist()}
