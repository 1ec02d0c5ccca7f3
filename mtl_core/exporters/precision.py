"""A bundle's graph with a batch axis, in the precision of an export."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from mtl_core.inference.graphs.batching import add_batch_axis
from mtl_core.inference.graphs.builder import OnnxGraphBuilder, get_attributes, replace_nodes
from mtl_core.inference.graphs.dequantization import dequantize_linear_layers, is_quantized
from mtl_core.inference.graphs.folding import UnsupportedGraphError, fold_constants
from mtl_core.models.quantization import quantize_linear_layers

_WEIGHTED_OPERATORS = ("Conv", "Gemm", "MatMul")
_MIN_QUANTIZED_WEIGHTS = 4096  # Smaller tensors, such as depthwise kernels, add error and save little.
_MAX_INT8 = 127


@dataclass(frozen=True)
class BatchNetwork:
    """A graph from any number of images to their logits and the bundle's other outputs."""

    model: onnx.ModelProto
    precision: str
    scored_precision: str  # the bundle's
    loop_reason: str | None  # why the batch is a Loop over its images, if it is one


def build_batch_network(graph_file: Path, precision: str | None = None) -> BatchNetwork:
    """Convert a bundle's graph to `precision`: fp32, fp16, int8, or by default the one that it has."""
    model = onnx.load_from_string(graph_file.read_bytes())
    scored_precision = "int8" if is_quantized(model.graph) else "fp32"
    precision = precision or scored_precision
    if precision != "int8":
        dequantize_linear_layers(model.graph)
    elif scored_precision != "int8":
        with suppress(UnsupportedGraphError):
            fold_constants(model)  # A fine-tuned layer's weight is otherwise the output of a Transpose.
        quantize_linear_layers(model.graph)
        _store_weights_as_int8(model.graph)
    loop_reason = add_batch_axis(model)
    if precision == "fp16":
        loop_bodies = (attribute.g for node in model.graph.node for attribute in node.attribute)
        _use_float16_products(next((body for body in loop_bodies if body.node), model.graph))
    return BatchNetwork(model, precision, scored_precision, loop_reason)


def _use_float16_products(graph: GraphProto) -> None:
    """Run matrix products and convolutions in float16, as mixed-precision training does.

    Normalization, softmax and the residual stream stay in float32, where they can't overflow or underflow.
    """
    builder, constants = OnnxGraphBuilder("half/"), {tensor.name: tensor for tensor in graph.initializer}
    half_names = {"": ""}  # An omitted optional input has the empty name.
    for node in graph.node:
        if node.op_type not in _WEIGHTED_OPERATORS:
            builder.nodes.append(node)
            continue
        for name in node.input:
            if name not in half_names:
                half_names[name] = (
                    builder.add_initializer(numpy_helper.to_array(constants[name]).astype(np.float16))
                    if name in constants
                    else builder.add_node("Cast", name, to=TensorProto.FLOAT16)
                )
        product = builder.add_node(
            node.op_type, *map(half_names.__getitem__, node.input), **get_attributes(node)
        )
        builder.nodes.append(onnx.helper.make_node("Cast", [product], node.output, to=TensorProto.FLOAT))
    graph.initializer.extend(builder.initializers)
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        del graph.node[:]  # Pruning would miss the values that a subgraph reads.
        graph.node.extend(builder.nodes)
    else:
        replace_nodes(graph, builder.nodes)


def _store_weights_as_int8(graph: GraphProto) -> None:
    """Store the weights of convolutions and of fully connected layers in int8. They compute in float32."""
    builder = OnnxGraphBuilder("int8/")
    for node, weight in _iter_float_weights(graph):
        values = numpy_helper.to_array(weight)
        scales = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True).clip(1e-12) / _MAX_INT8
        weight.CopyFrom(numpy_helper.from_array(np.rint(values / scales).astype(np.int8), weight.name))
        node.input[1] = builder.add_node(
            "Mul", builder.add_node("Cast", weight.name, to=TensorProto.FLOAT), scales
        )
    for node in reversed(builder.nodes):
        graph.node.insert(0, node)
    graph.initializer.extend(builder.initializers)


def _iter_float_weights(graph: GraphProto) -> Iterator[tuple[NodeProto, TensorProto]]:
    """Yield each Conv or Gemm node with its weight, if that is large and no other node reads it."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    reader_counts = Counter(name for node in graph.node for name in node.input)
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm") and reader_counts[node.input[1]] == 1:
            weight = constants.get(node.input[1])
            if weight and math.prod(weight.dims) >= _MIN_QUANTIZED_WEIGHTS:
                yield node, weight
