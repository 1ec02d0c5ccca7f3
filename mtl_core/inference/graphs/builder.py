"""A builder of ONNX nodes, and in-place edits of a graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper


class OnnxGraphBuilder:
    """Collects nodes and their initializers, under unique names that start with `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._prefix = prefix

    def add_node(self, operator: str, *inputs: str | NDArray[Any] | np.generic, **attributes: Any) -> str:
        """Append a node and return the name of its output.

        A string input names a value of the graph. An array or a scalar becomes an initializer.
        """
        input_names = [
            value if isinstance(value, str) else self.add_initializer(np.asarray(value)) for value in inputs
        ]
        output_name = f"{self._prefix}{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def add_initializer(self, value: NDArray[Any]) -> str:
        name = f"{self._prefix}constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(value, name))
        return name


def replace_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Replace the graph's nodes, and drop the nodes and initializers that its outputs don't depend on."""
    required_names = {value.name for value in graph.output}
    required_nodes = []
    for node in reversed(list(nodes)):
        if not required_names.isdisjoint(node.output):
            required_nodes.append(node)
            required_names.update(filter(None, node.input))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(reversed(required_nodes))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required_names:
            del graph.initializer[index]


def get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def get_static_shape(value: ValueInfoProto) -> list[int]:
    """Return the declared shape, with 0 for a symbolic or unknown dimension."""
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
