import itertools
import threading

import numpy as np
import pytest
from onnx import TensorProto, helper

from mtl_core.inference.session import OnnxSession


def make_matmul_session(threads):
    """Return a session that multiplies two matrices, whose input names are not in alphabetical order."""
    left, right, product = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "zao"
    )
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["z", "a"], ["o"])], "product", [left, right], [product]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return OnnxSession(model.SerializeToString(), threads)


def make_doubling_inputs(number):
    return np.float32([[number]]), np.float32([[2]])


def test_map_and_run_are_bitwise_equal():
    rng = np.random.default_rng(0)
    pairs = [(rng.random((257, 384), np.float32), rng.random((384, 300), np.float32)) for _ in range(6)]
    session = make_matmul_session(3)
    for pair, (streamed,) in zip(pairs, session.map(lambda pair: pair, pairs), strict=True):
        np.testing.assert_array_equal(streamed, session.run(*pair)[0])
        np.testing.assert_allclose(streamed, pair[0] @ pair[1], rtol=1e-4)


def test_map_preserves_order_when_later_item_finishes_first():
    third_item_started = threading.Event()

    def preprocess(number):
        if number == 0:
            assert third_item_started.wait(30)
        if number == 2:
            third_item_started.set()
        return make_doubling_inputs(number)

    assert [product.item() for (product,) in make_matmul_session(2).map(preprocess, range(30))] == list(
        range(0, 60, 2)
    )


def test_map_bounds_prefetching_and_joins_threads():
    initial_threads, numbers = set(threading.enumerate()), itertools.count()
    stream = make_matmul_session(2).map(make_doubling_inputs, numbers)
    assert next(stream)[0].item() == 0
    stream.close()
    assert next(numbers) <= 10
    assert set(threading.enumerate()) <= initial_threads


def test_failure_is_raised_at_its_position():
    session = make_matmul_session(2)
    stream = session.map(lambda number: make_doubling_inputs(1 / number), [1, 0, 2])
    assert next(stream)[0].item() == 2
    with pytest.raises(ZeroDivisionError):
        next(stream)
    futures = session.submit(lambda number: make_doubling_inputs(1 / number), [1, 0, 2])
    assert [future.exception() is None for future in futures] == [True, False, True]
