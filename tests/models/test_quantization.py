import numpy as np
import onnx
import pytest
import torch

from mtl_core.inference.session import OnnxSession
from mtl_core.models.onnx_export import export_trunk
from mtl_core.models.partition import BackbonePartition

IMAGES = np.random.default_rng(0).integers(256, size=(4, 1, 48, 48, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def partition(create_partition) -> BackbonePartition:
    return create_partition(trunk_precision="int8", patch_precision="fp16")


@pytest.fixture(scope="module")
def int8_trunk(partition):
    return export_trunk(partition)


def test_all_but_first_linear_layers_have_7_bit_weights(int8_trunk):
    graph = onnx.load_from_string(int8_trunk).graph
    assert sum(node.op_type == "MatMulInteger" for node in graph.node) == 18  # of the 20 in five blocks
    weights = [
        onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.data_type == tensor.INT8
    ]
    assert max(np.abs(weight).max() for weight in weights) <= 64


def test_int8_trunk_is_independent_of_thread_count(int8_trunk):
    session = OnnxSession(int8_trunk, 1)
    for image, features in zip(
        IMAGES, OnnxSession(int8_trunk, 2).map(lambda image: [image], IMAGES), strict=True
    ):
        np.testing.assert_equal(features, session.run(image))


def test_int8_trunk_approximates_float32_trunk(partition: BackbonePartition, int8_trunk):
    session = OnnxSession(int8_trunk, 1)
    for image in IMAGES:
        for actual, expected in zip(session.run(image), partition.trunk(torch.tensor(image)), strict=True):
            assert (torch.tensor(actual).float() - expected).norm() < 0.05 * expected.float().norm()
