"""The linear layers that int8 quantization leaves in float32."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from mtl_core.models.quantization import quantize_linear_layers


@pytest.mark.parametrize(("neuron_scale", "expected"), [(1, ["x1"]), (20, ["x1", "x7", "x8"])])
def test_mlp_with_an_outlier_neuron_stays_in_float32(neuron_scale, expected):
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in [(16, 64), (64, 16)] * 6]
    weights[6][:, 0] *= neuron_scale
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"x{index + 1}"]) for index in range(12)],
        "mlps",
        [],
        [],
        [numpy_helper.from_array(weight, f"w{index}") for index, weight in enumerate(weights)],
    )
    quantize_linear_layers(graph)
    assert [node.output[0] for node in graph.node if node.op_type == "MatMul"] == expected
