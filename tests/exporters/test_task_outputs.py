"""The exported graph's decoding, compared with `Decoder`. The input "image" has one byte per logit."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from scipy.special import expit, softmax

from mtl_core.exporters.task_outputs import add_task_outputs
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.graphs.batching import add_batch_axis
from mtl_core.inference.hierarchy import ANY_PARENT, HierarchyEdge
from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.inference.task import Task


def run_both_decoders(decoder, input_bytes):
    """Return the exported outputs by name, and the decoder's table. The graph has an extra output, `raw`."""
    width = sum(decoder.output_widths)
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["image"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("Flatten", ["floats"], ["raw"]),
            helper.make_node("Sub", ["raw", "middle"], ["logits"]),
        ],
        "bytes",
        [helper.make_tensor_value_info("image", TensorProto.UINT8, [1, 1, width, 1])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in ("logits", "raw")],
        [numpy_helper.from_array(np.float32(4), "middle")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    assert add_batch_axis(model) is None
    add_task_outputs(model, decoder)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(
        None, {session.get_inputs()[0].name: input_bytes.astype(np.uint8)[:, None, :, None]}
    )
    names = [output.name for output in session.get_outputs()]
    table = decoder.decode(input_bytes.astype(np.float32) - 4, probabilities=True)
    return dict(zip(names, outputs, strict=True)), table


def get_probabilities(table, task):
    return np.array([list(row.values()) for row in table[f"{task.name}_probabilities"]])


@st.composite
def draw_hierarchy(draw):
    sizes = draw(st.lists(st.integers(2, 4), min_size=2, max_size=4))
    pairs = draw(st.sets(st.permutations(range(len(sizes))).map(lambda order: tuple(order[:2])), max_size=4))
    edges = [
        HierarchyEdge(
            child,
            parent,
            (0, *(draw(st.integers(ANY_PARENT, sizes[parent] - 1)) for _ in range(sizes[child] - 1))),
        )
        for child, parent in pairs
    ]
    tasks = tuple(Task(f"task {index}", tuple(map(str, range(size)))) for index, size in enumerate(sizes))
    return Decoder(
        tasks, tuple(edges), {task.name: {"temperature": draw(st.floats(0.2, 5))} for task in tasks}
    )


@given(draw_hierarchy())
@settings(max_examples=40, deadline=None, derandomize=True)
def test_hierarchy_decoding_matches_decoder_including_ties(decoder):
    outputs, table = run_both_decoders(
        decoder, np.random.default_rng(0).integers(0, 6, (40, sum(decoder.output_widths)))
    )
    for task in decoder.tasks:
        assert np.isfinite(outputs[task.name]).all()
        assert [task.labels[label] for label in outputs[task.name].argmax(axis=1)] == list(table[task.name])
        assert softmax(outputs[task.name], axis=1) == pytest.approx(get_probabilities(table, task), abs=1e-5)


@pytest.mark.parametrize("calibration", [{}, {"slope": 0.7, "shifts": [0.3, -1.0]}])
def test_multilabel_output_is_calibrated_log_odds(calibration):
    task = Task("tags", ("a", "b"), "set", (-2.0, 0.5))
    outputs, table = run_both_decoders(
        Decoder((task,), (), {"tags": calibration}), np.arange(10).reshape(5, 2)
    )
    assert expit(outputs["tags"]) == pytest.approx(get_probabilities(table, task), abs=1e-6)


@pytest.mark.parametrize(
    "calibration", [{}, {"radius": 0.4}, {"radius": 0.4, "knots": [-1, 0, 2], "scales": [0.5, 1, 3]}]
)
@pytest.mark.parametrize(
    "transform",
    [
        TargetTransform(0, 0, 5, 4, 0, 14),
        TargetTransform(-3, 2, 1, 1.5, -40, 300),
        TargetTransform(0, 0, 1.7e9, 3, 1.7e9 - 8, 2e9),
    ],
)
def test_regression_outputs_are_in_target_units(transform, calibration):
    decoder = Decoder((Task("age", (), "number", tuple(transform)),), (), {"age": calibration})
    outputs, table = run_both_decoders(decoder, np.arange(10)[:, None])
    for name in "age", "age_low", "age_high":
        assert outputs[name][:, 0] == pytest.approx(table[name].to_numpy(), rel=1e-12, abs=1e-9)


def test_task_output_keeps_its_name_on_collision():
    names = "image", "logits", "raw", "mtl/network/logits", "mtl//network/image", "größe_low"
    tasks = (*(Task(name, ("a", "b")) for name in names), Task("größe", (), "number", (0, 0, 0, 1, -9, 9)))
    input_bytes = np.random.default_rng(0).integers(0, 9, (3, 13))
    outputs, table = run_both_decoders(Decoder(tasks), input_bytes)
    assert list(outputs) == [*names, "größe", "größe_low_", "größe_high", "raw_"]
    assert (outputs["logits"] == input_bytes[:, 2:4] - 4).all()
    assert (outputs["raw_"] == input_bytes).all()
    assert outputs["größe_low_"][:, 0] == pytest.approx(table["größe_low_"].to_numpy())


def test_empty_batch_gives_empty_outputs():
    outputs, _ = run_both_decoders(Decoder((Task("direction", ("left", "right")),)), np.zeros((0, 2)))
    assert outputs["direction"].shape == (0, 2)
