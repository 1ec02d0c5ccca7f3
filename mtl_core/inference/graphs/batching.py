"""Converting a single-image graph to one that accepts any number of images."""

import numpy as np
import onnx.compose
from onnx import GraphProto, ModelProto, TensorProto
from onnx.helper import make_graph, make_node, make_tensor_value_info

from ..session import OnnxSession
from .builder import OnnxGraphBuilder, get_static_shape
from .dequantization import is_quantized
from .folding import UnsupportedGraphError, fold_constants
from .vectorization import vectorize_graph

BATCH_AXIS = "images"

_VERIFIED_IMAGE_COUNT = 3
_TOLERANCE = (
    0.01  # of an output's largest value. Another summation order can round an int8 patch differently.
)


def add_batch_axis(model: ModelProto) -> str | None:
    """Convert `model` in place. Return None for a true batch, or the reason why it is a Loop over images."""
    try:
        model.CopyFrom(_vectorize_model(model))
        reason = None
    except UnsupportedGraphError as error:
        _wrap_in_loop(model.graph)
        reason = str(error)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = BATCH_AXIS
    return reason


def _vectorize_model(model: ModelProto) -> ModelProto:
    """Return a vectorized copy, verified against the original on a batch of random images."""
    if is_quantized(model.graph):
        raise UnsupportedGraphError("its int8 layers would share one input scale among a batch's images")
    _, *image_shape = get_static_shape(model.graph.input[0])
    rng = np.random.default_rng(0)
    maxima = np.linspace(256, 64, _VERIFIED_IMAGE_COUNT, dtype=int)
    images = np.stack([rng.integers(maximum, size=image_shape, dtype=np.uint8) for maximum in maxima])
    session = OnnxSession(model.SerializeToString())
    expected = [
        np.concatenate(rows) for rows in zip(*(session.run(image[None]) for image in images), strict=True)
    ]
    del session

    vectorized = ModelProto()
    vectorized.CopyFrom(model)
    try:
        vectorize_graph(vectorized.graph, fold_constants(vectorized))
        for value in (*vectorized.graph.input, *vectorized.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = BATCH_AXIS
        actual = OnnxSession(vectorized.SerializeToString()).run(images)
    except UnsupportedGraphError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise UnsupportedGraphError(f"its batched form fails: {str(error)[:200]}") from error
    for actual_output, output in zip(actual, expected, strict=True):
        tolerance = _TOLERANCE * np.abs(output).max()
        if actual_output.shape != output.shape or not np.allclose(actual_output, output, 0, tolerance):
            raise UnsupportedGraphError("its batched form gives other outputs")
    return vectorized


def _wrap_in_loop(graph: GraphProto) -> None:
    network = onnx.compose.add_prefix_graph(graph, "image/")
    body_nodes, index_name, condition_name = OnnxGraphBuilder("body/"), "loop/index", "loop/condition"
    index = body_nodes.add_node("Reshape", index_name, np.array([1], np.int64))
    body_nodes.nodes += [make_node("Gather", [graph.input[0].name, index], [network.input[0].name])]
    body_nodes.nodes += network.node
    outputs = [make_tensor_value_info(body_nodes.add_node("Identity", condition_name), TensorProto.BOOL, [])]
    for value in network.output:
        row = body_nodes.add_node("Gather", value.name, np.int64(0))
        shape = [size or None for size in get_static_shape(value)[1:]]
        outputs.append(make_tensor_value_info(row, value.type.tensor_type.elem_type, shape))
    inputs = [
        make_tensor_value_info(index_name, TensorProto.INT64, []),
        make_tensor_value_info(condition_name, TensorProto.BOOL, []),
    ]
    initializers = [*network.initializer, *body_nodes.initializers]
    value_info = [*network.input, *network.value_info]
    body = make_graph(body_nodes.nodes, "one image", inputs, outputs, initializers, value_info=value_info)

    nodes = OnnxGraphBuilder("loop/")
    batch_size = nodes.add_node("Gather", nodes.add_node("Shape", graph.input[0].name), np.int64(0))
    condition = nodes.add_node("Identity", np.bool_(True))
    loop = make_node("Loop", [batch_size, condition], [value.name for value in graph.output], body=body)
    graph.CopyFrom(
        make_graph([*nodes.nodes, loop], graph.name, graph.input, graph.output, nodes.initializers)
    )
