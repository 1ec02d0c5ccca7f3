"""The outputs of a regression task in an exported ONNX graph."""

from typing import Any, override

from mtl_core.inference.postprocessing.regression import build_columns
from mtl_core.inference.task import Calibration, Floats, Task
from mtl_core.tasks.base import OnnxExporter


class RegressionExporter(OnnxExporter):
    output_description = (
        "the number itself, in the units of its training data, then the two ends of its 90% interval."
    )
    decoding_snippet = "answer = float(values[0])"
    javascript_snippet = (
        "const [number, low, high] = [values, ...otherOutputs].map(([value]) =>\n"
        '  value.toLocaleString("en", { maximumSignificantDigits: 4, roundingPriority: "morePrecision" }));\n'
        "return `${number} (90% interval: ${low} to ${high})`;"
    )

    @override
    def compute_outputs(self, task: Task, outputs: Floats, calibration: Calibration) -> dict[str, Floats]:
        columns = build_columns(task, outputs, calibration, top_k=0, probabilities=False)
        return {suffix: column[:, None] for suffix, column in columns.items()}

    @override
    def get_metadata(self, task: Task, calibration: Calibration) -> dict[str, Any]:
        return {}
