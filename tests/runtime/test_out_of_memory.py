import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

import mtl_core
from mtl_core import MtlError
from mtl_core.inference.session import OnnxSession
from mtl_core.runtime.out_of_memory import translate_memory_errors

UNADDRESSABLE_SIZE = 2**58  # elements


def allocate_in_torch():
    torch.empty(UNADDRESSABLE_SIZE)


def allocate_in_numpy():
    np.empty(UNADDRESSABLE_SIZE)


def allocate_in_onnx_runtime():
    shape = helper.make_tensor_value_info("shape", TensorProto.INT64, [1])
    zeros = helper.make_tensor_value_info("zeros", TensorProto.FLOAT, [None])
    node = helper.make_node("ConstantOfShape", ["shape"], ["zeros"])
    graph = helper.make_graph([node], "allocate", [shape], [zeros])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    OnnxSession(model.SerializeToString()).run(np.array([UNADDRESSABLE_SIZE]))


@pytest.mark.parametrize("allocate", [allocate_in_torch, allocate_in_numpy, allocate_in_onnx_runtime])
def test_failed_allocation_is_translated(allocate):
    with pytest.raises(MtlError, match=r"--batch-size.*OMP_NUM_THREADS"), translate_memory_errors():
        allocate()


def test_unrelated_error_propagates():
    with pytest.raises(RuntimeError, match="size"), translate_memory_errors():
        torch.ones(2) @ torch.ones(3)


def test_failed_backbone_allocation_is_not_reported_as_bad_file(shapes, tiny, monkeypatch):
    monkeypatch.setattr("timm.create_model", lambda *arguments, **options: allocate_in_torch())
    with pytest.raises(MtlError, match=r"^Out of memory"):
        mtl_core.check(shapes, **tiny)
