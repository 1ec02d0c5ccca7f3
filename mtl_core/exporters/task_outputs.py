"""The outputs of an exported graph: each task's logits, decoded, calibrated and named after the task."""

from typing import Any

import numpy as np
import onnx
import onnx.compose
from onnx.helper import make_node, make_tensor_value_info, np_dtype_to_tensor_dtype

from mtl_core.exporters.fusion_nodes import add_fusion_nodes
from mtl_core.exporters.tracing import TracedArray
from mtl_core.inference.bundle import FROZEN_EMBEDDING
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel
from mtl_core.inference.graphs.batching import BATCH_AXIS
from mtl_core.inference.graphs.builder import OnnxGraphBuilder
from mtl_core.inference.task import make_unique_name
from mtl_core.tasks import get_onnx_exporter


def add_task_outputs(
    model: onnx.ModelProto, decoder: Decoder, fusion: FusionModel | None = None
) -> dict[str, list[str]]:
    """Replace a batched graph's logits with the tasks' outputs, in place. Its other outputs follow them.

    Returns each task's output names, starting with the task's name.
    """
    prefix = "mtl/"  # A task may have any name.
    while any(task.name.startswith(prefix) for task in decoder.tasks):
        prefix += "/"
    network_prefix = f"{prefix}network/"
    graph = onnx.compose.add_prefix_graph(model.graph, network_prefix, inplace=True)
    logits_value, *other_values = graph.output
    builder, outputs, output_names = OnnxGraphBuilder(f"{prefix}tasks/"), [], {}
    logits: Any = TracedArray(
        builder, logits_value.name, np.zeros((1, sum(decoder.output_widths)), np.float32)
    )
    if fusion:
        logits = add_fusion_nodes(graph, fusion, decoder, logits, network_prefix + FROZEN_EMBEDDING)
    for task, task_logits in zip(decoder.tasks, decoder.split_logits(logits), strict=True):
        calibration = decoder.calibrations.get(task.name, {})
        results: dict[str, Any] = get_onnx_exporter(task).compute_outputs(task, task_logits, calibration)
        output_names[task.name] = [decoder.get_column_name(task, suffix) for suffix in results]
        for name, result in zip(output_names[task.name], results.values(), strict=True):
            builder.nodes.append(make_node("Identity", [result.name], [name]))
            element_type = np_dtype_to_tensor_dtype(result.dtype)
            outputs.append(make_tensor_value_info(name, element_type, [BATCH_AXIS, *result.shape[1:]]))
    for value in other_values:
        name = make_unique_name(value.name.removeprefix(network_prefix), decoder.tasks)
        builder.nodes.append(make_node("Identity", [value.name], [name]))
        outputs.append(onnx.ValueInfoProto(name=name, type=value.type))

    input_name = make_unique_name("image", decoder.tasks)
    graph.node.insert(0, make_node("Identity", [input_name], [graph.input[0].name]))
    graph.input[0].name = input_name
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.initializers)
    del graph.output[:]
    graph.output.extend(outputs)
    return output_names
