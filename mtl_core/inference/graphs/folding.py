"""Constant folding of a graph whose input has a static shape."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from ..session import OnnxSession
from .builder import OnnxGraphBuilder, get_attributes, get_static_shape, replace_nodes

type Shape = tuple[int, ...]


class UnsupportedGraphError(ValueError):
    """The graph has an operator that can't be rewritten."""


def fold_constants(model: ModelProto) -> dict[str, Shape]:
    """Replace, in place, each value that doesn't depend on the pixels with an initializer.

    That includes all shape arithmetic. Sequences become slices. Returns the shapes of the other values.
    """
    graph = model.graph
    variable_names, variable_nodes = {graph.input[0].name}, []
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise UnsupportedGraphError(f"its operator {node.op_type} has a subgraph")
        if node.op_type not in ("Shape", "Size") and not variable_names.isdisjoint(node.input):
            variable_names.update(filter(None, node.output))
            variable_nodes.append(node)
    splits = {node.output[0]: node for node in variable_nodes if node.op_type == "SplitToSequence"}
    constant_names = {name for node in variable_nodes for name in node.input if name} - variable_names
    computed_names = constant_names - {tensor.name for tensor in graph.initializer}
    values, shapes = _probe_graph(model, sorted(computed_names), sorted(variable_names - splits.keys()))
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in values.items())

    builder, constants = OnnxGraphBuilder("folded/"), {tensor.name: tensor for tensor in graph.initializer}
    for node in variable_nodes:
        if node.op_type == "SequenceAt" and (split := splits.get(node.input[0])):
            arguments = (numpy_helper.to_array(constants[name]) for name in (node.input[1], *split.input[1:]))
            _add_sequence_element(builder, split, shapes[split.input[0]], *arguments)
            builder.nodes[-1].output[0] = node.output[0]
        else:
            builder.nodes.append(node)
    graph.initializer.extend(builder.initializers)
    replace_nodes(graph, builder.nodes)
    return shapes


def _probe_graph(
    model: ModelProto, value_names: list[str], shape_names: list[str]
) -> tuple[dict[str, NDArray[Any]], dict[str, Shape]]:
    """Run the graph on a black image. Return the values of `value_names` and the shapes of `shape_names`."""
    probe = ModelProto()
    probe.CopyFrom(model)
    shape_nodes = [helper.make_node("Shape", [name], [f"probe/{name}"]) for name in shape_names]
    probe.graph.node.extend(shape_nodes)
    del probe.graph.output[:]
    output_names = [*value_names, *(node.output[0] for node in shape_nodes)]
    probe.graph.output.extend(ValueInfoProto(name=name) for name in output_names)
    session = OnnxSession(probe.SerializeToString(), optimize=False)
    outputs = session.run(np.zeros(get_static_shape(probe.graph.input[0]), np.uint8))
    shapes = (tuple(shape.tolist()) for shape in outputs[len(value_names) :])
    return dict(zip(value_names, outputs, strict=False)), dict(zip(shape_names, shapes, strict=True))


def _add_sequence_element(
    builder: OnnxGraphBuilder,
    split: NodeProto,
    shape: Shape,
    index: NDArray[Any],
    sizes: NDArray[Any] | None = None,
) -> None:
    """Add one node that computes element `index` of a SplitToSequence node, whose input has `shape`."""
    attributes = get_attributes(split)
    axis = attributes.get("axis", 0)
    if sizes is None:
        builder.add_node(
            "Gather", split.input[0], index[None] if attributes.get("keepdims", 1) else index, axis=axis
        )
        return
    bounds = np.cumsum([0, *sizes]) if sizes.ndim else np.arange(0, shape[axis] + int(sizes), int(sizes))
    start, end = bounds[:-1][index], bounds[1:][index]
    builder.add_node("Slice", split.input[0], *np.array([[start], [end], [axis]], np.int64))
