"""Conversion of an int8 trunk's linear layers to float32."""

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from .builder import replace_nodes


def is_quantized(graph: GraphProto) -> bool:
    return any(node.op_type == "MatMulInteger" for node in graph.node)


def dequantize_linear_layers(graph: GraphProto) -> None:
    """Replace each int8 layer with a MatMul, in place. Weights keep their rounding; activations lose theirs.

    A layer is `Cast(MatMulInteger(DynamicQuantizeLinear(x), weight)) * (input_scale * weight_scales)`.
    """
    if not is_quantized(graph):
        return
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    consumers = {name: node for node in graph.node for name in node.input}
    for product in [node for node in graph.node if node.op_type == "MatMulInteger"]:
        rescaling = consumers[consumers[product.output[0]].output[0]]
        scales = numpy_helper.to_array(initializers[producers[rescaling.input[1]].input[1]])
        weights = numpy_helper.to_array(initializers[product.input[1]]).astype(np.float32) * scales
        weight_name = f"{product.output[0]}/dequantized"
        graph.initializer.append(numpy_helper.from_array(weights, weight_name))
        inputs = [producers[product.input[0]].input[0], weight_name]
        rescaling.CopyFrom(helper.make_node("MatMul", inputs, list(rescaling.output)))
    replace_nodes(graph, graph.node)
