"""Dynamic int8 quantization of the linear layers of an exported ViT trunk."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MAX_QUANTIZED_WEIGHT = 63  # 7 bits, since AVX2 kernels overflow with 8.
_MAX_NEURON_NORM_RATIO = 6  # to the median. DINOv2-B's block 8 has 10.7, and its other MLPs under 3.


def quantize_linear_layers(graph: onnx.GraphProto) -> None:
    """Replace the graph's linear layers with int8 ones, in place.

    Activations are scaled at run time. The batch size is 1, so no image affects another's scale. Outliers in
    a layer's input account for nearly all of the quantization error, so two kinds of layer stay in float32:
    the first twelfth, and both layers of an MLP that has an outlier neuron.
    """
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    layers = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in initializers]
    quantized_outputs = {node.output[0] for node in layers[round(len(layers) / 12) :]}
    for first, second in pairwise(layers):
        if _has_outlier_neuron(initializers[first.input[1]], initializers[second.input[1]]):
            quantized_outputs -= {first.output[0], second.output[0]}
    nodes = []
    for node in graph.node:
        if node.output[0] in quantized_outputs:
            nodes += _quantize_matmul(node, initializers[node.input[1]], graph)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _has_outlier_neuron(first: onnx.TensorProto, second: onnx.TensorProto) -> bool:
    """Return whether two (inputs, outputs) weights form an MLP in which one hidden neuron dominates."""
    if list(first.dims) != list(second.dims)[::-1] or first.dims[0] >= first.dims[-1]:
        return False
    norms = np.linalg.norm(numpy_helper.to_array(first), axis=0)
    return bool(norms.max() > _MAX_NEURON_NORM_RATIO * np.median(norms))


def _quantize_matmul(
    node: onnx.NodeProto, weight: onnx.TensorProto, graph: onnx.GraphProto
) -> list[onnx.NodeProto]:
    """Quantize `weight` per output channel, in place, and return the nodes that replace `node`.

    They are the nodes that ONNX Runtime's quantizer emits, which would add two seconds to a first study.
    """
    values, output = numpy_helper.to_array(weight), node.output[0]
    scales = np.maximum(np.abs(values).max(axis=0), 1e-12) / _MAX_QUANTIZED_WEIGHT
    weight.CopyFrom(numpy_helper.from_array(np.rint(values / scales).astype(np.int8), weight.name))
    quantized_input, input_scale, zero_point = f"{output}/whole", f"{output}/step", f"{output}/zero"
    integer_product, float_product = f"{output}/sums", f"{output}/floats"
    weight_scales, combined_scales = f"{output}/steps", f"{output}/both"
    graph.initializer.append(numpy_helper.from_array(scales, weight_scales))
    return [
        helper.make_node("DynamicQuantizeLinear", node.input[:1], [quantized_input, input_scale, zero_point]),
        helper.make_node("MatMulInteger", [quantized_input, weight.name, zero_point], [integer_product]),
        helper.make_node("Cast", [integer_product], [float_product], to=onnx.TensorProto.FLOAT),
        helper.make_node("Mul", [input_scale, weight_scales], [combined_scales]),
        helper.make_node("Mul", [float_product, combined_scales], [output]),
    ]
