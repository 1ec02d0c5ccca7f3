"""Adding a batch axis to every value of a single-image graph, as `vmap` does to a function.

A value's *layout* is a shape with its element count, whose first dimension the batch size multiplies. With
the value's own shape as its layout, images are concatenated along axis 0, which suits any operator that
treats that axis element by element. With `(1, *shape)`, they are stacked along a new axis, which suits any
operator once its axes are shifted. All layouts have the same memory order, so a Reshape converts them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from .builder import OnnxGraphBuilder, get_attributes, replace_nodes
from .folding import Shape, UnsupportedGraphError

_RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_BROADCASTING = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Cos", "Div", "Elu", "Equal", "Erf", "Exp"),
    *("Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "IsInf", "IsNaN"),
    *("LeakyRelu", "Less", "LessOrEqual", "Log", "MatMul", "Max", "Min", "Mish", "Mul", "Neg", "Not", "Or"),
    *("Pow", "PRelu", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Softplus", "Sqrt"),
    *("Sub", "Sum", "Tanh", "Where"),
}
_ROW_WISE = {  # Axis 0 of the first input is a batch axis already.
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "Gemm"),
    *("GlobalAveragePool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "MaxPool"),
    *("Pad", "Resize", "SpaceToDepth"),
}
_DEFAULT_AXES = {  # of the operators with an `axis` attribute
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "Gather", "Split"), 0),
    **dict.fromkeys(("LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax"), -1),
}
_AXES_INPUT_INDICES = {
    **dict.fromkeys(
        ("CumSum", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"), 1
    ),
    "Slice": 3,
}


def vectorize_graph(graph: GraphProto, shapes: Mapping[str, Shape]) -> None:
    """Rewrite the nodes in place for any batch size. `shapes` comes from `fold_constants`."""
    vectorizer = _Vectorizer(graph, shapes)
    for node in graph.node:
        vectorizer.add_node(node)
    builder = vectorizer.builder
    for output in graph.output:
        value = vectorizer.convert_layout(output.name, shapes[output.name])
        builder.nodes.append(helper.make_node("Identity", [value], [output.name]))
    graph.initializer.extend(builder.initializers)
    replace_nodes(graph, builder.nodes)


class _Vectorizer:
    def __init__(self, graph: GraphProto, shapes: Mapping[str, Shape]) -> None:
        self.builder = OnnxGraphBuilder("batch/")
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._shapes = {name: tuple(tensor.dims) for name, tensor in self._constants.items()} | dict(shapes)
        input_name = graph.input[0].name
        self._batch_size = self.builder.add_node("Shape", input_name, end=1)
        # For each original value, the batched values that hold it, by layout.
        self._values: dict[str, dict[Shape, str]] = {input_name: {shapes[input_name]: input_name}}

    def add_node(self, node: NodeProto) -> None:
        """Add the batched form of `node`."""
        operator = node.op_type
        if operator in _BROADCASTING:
            self._add_broadcasting(node)
        elif operator == "Concat":
            self._add_with_axis(node, len(node.input))
        elif any(name in self._values for name in node.input[1:]):
            raise UnsupportedGraphError(f"its operator {operator} has a parameter that depends on the image")
        elif operator in _RESHAPING:
            self._values[node.output[0]] = self._values[node.input[0]]
        elif operator in _ROW_WISE:
            self._add_row_wise(node)
        elif operator in _DEFAULT_AXES:
            self._add_with_axis(node, 1)
        elif operator in _AXES_INPUT_INDICES:
            self._add_with_axes_input(node)
        elif operator == "Transpose":
            self._add_transpose(node)
        elif operator in ("Expand", "Tile"):
            self._add_repetition(node)
        else:
            raise UnsupportedGraphError(f"its operator {operator} has no batching rule")

    def convert_layout(self, name: str, layout: Shape) -> str:
        """Return the batched value that holds `name` in `layout`. A constant is repeated for each image."""
        if name not in self._values:
            stacked_layout = (1, *self._shapes[name])
            target = self._prepend(self._batch_size, stacked_layout[1:])
            self._values[name] = {stacked_layout: self.builder.add_node("Expand", name, target)}
        layouts = self._values[name]
        if layout not in layouts:
            target_shape = np.array([-1, *layout[1:]], np.int64)
            layouts[layout] = self.builder.add_node("Reshape", next(iter(layouts.values())), target_shape)
        return layouts[layout]

    def _add_broadcasting(self, node: NodeProto) -> None:
        output_shape = self._shapes[node.output[0]]
        rank = len(output_shape)

        def is_aligned(name: str) -> bool:
            shape = self._shapes[name]
            if name in self._values:
                return len(shape) == rank and shape[0] == output_shape[0]
            return len(shape) < rank or shape[0] == 1

        is_matrix_product = node.op_type == "MatMul" and rank <= 2  # Axis 0 isn't broadcast.
        is_stacked = not rank or is_matrix_product or not all(map(is_aligned, filter(None, node.input)))
        inputs = list(node.input)
        for index, name in enumerate(inputs):
            if name in self._values:
                shape = self._shapes[name]
                padding = (1,) * (1 + rank - len(shape)) if is_stacked else ()
                inputs[index] = self.convert_layout(name, (*padding, *shape))
        self._append(node, inputs, is_stacked)

    def _add_row_wise(self, node: NodeProto) -> None:
        inputs = self._convert_inputs(node, is_stacked=False)
        if node.op_type == "Resize" and any(inputs[3:]):  # `sizes` includes the batch size.
            row_count = self.builder.add_node("Shape", inputs[0], end=1)
            inputs[3] = self._prepend(row_count, self._shapes[node.output[0]][1:])
        self._append(node, inputs, is_stacked=False)

    def _add_with_axis(self, node: NodeProto, data_input_count: int) -> None:
        axis = get_attributes(node).get("axis", _DEFAULT_AXES[node.op_type]) % self._get_rank(node)
        is_stacked = axis == 0
        inputs = self._convert_inputs(node, is_stacked, data_input_count)
        self._append(node, inputs, is_stacked, axis=axis + is_stacked)

    def _add_with_axes_input(self, node: NodeProto) -> None:
        index, rank = _AXES_INPUT_INDICES[node.op_type], self._get_rank(node)
        if any(node.input[index : index + 1]):
            axes = self._get_constant(node.input[index]).astype(np.int64) % rank
        else:
            axes = np.arange(self._shapes[node.input[1]][0] if node.op_type == "Slice" else rank)
        is_stacked = 0 in axes
        inputs = self._convert_inputs(node, is_stacked)
        inputs[index : index + 1] = [self.builder.add_initializer(np.asarray(axes + is_stacked))]
        self._append(node, inputs, is_stacked)

    def _add_transpose(self, node: NodeProto) -> None:
        permutation = get_attributes(node).get("perm", range(self._get_rank(node))[::-1])
        if is_stacked := permutation[0] != 0:
            permutation = [0, *(axis + 1 for axis in permutation)]
        self._append(node, self._convert_inputs(node, is_stacked), is_stacked, perm=list(permutation))

    def _add_repetition(self, node: NodeProto) -> None:
        shape, output_shape = self._shapes[node.input[0]], self._shapes[node.output[0]]
        layout = (1,) * (1 + len(output_shape) - len(shape)) + shape
        argument = output_shape if node.op_type == "Expand" else self._get_constant(node.input[1]).tolist()
        argument_name = self.builder.add_initializer(np.array([1, *argument], np.int64))
        self._append(node, [self.convert_layout(node.input[0], layout), argument_name], is_stacked=True)

    def _convert_inputs(self, node: NodeProto, is_stacked: bool, data_input_count: int = 1) -> list[str]:
        data_names, parameter_names = node.input[:data_input_count], node.input[data_input_count:]
        batched = (self.convert_layout(name, self._get_layout(name, is_stacked)) for name in data_names)
        return [*batched, *parameter_names]

    def _append(self, node: NodeProto, inputs: Sequence[str], is_stacked: bool, **attributes: Any) -> None:
        outputs = [name and f"batch/value/{name}" for name in node.output]
        batched_node = helper.make_node(node.op_type, inputs, outputs, **attributes)
        batched_node.attribute.extend(entry for entry in node.attribute if entry.name not in attributes)
        self.builder.nodes.append(batched_node)
        for name, output in zip(node.output, outputs, strict=True):
            if name:
                self._values[name] = {self._get_layout(name, is_stacked): output}

    def _prepend(self, dimension: str, shape: Shape) -> str:
        return self.builder.add_node("Concat", dimension, np.array(shape, np.int64), axis=0)

    def _get_layout(self, name: str, is_stacked: bool) -> Shape:
        return (1, *self._shapes[name]) if is_stacked else self._shapes[name]

    def _get_rank(self, node: NodeProto) -> int:
        return len(self._shapes[node.input[0]])

    def _get_constant(self, name: str) -> NDArray[Any]:
        return numpy_helper.to_array(self._constants[name])
