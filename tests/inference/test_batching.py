import io

import numpy as np
import onnx
import onnx.parser
import pytest

from mtl_core.inference.graphs.batching import add_batch_axis
from mtl_core.inference.session import OnnxSession

IMAGES = np.random.default_rng(1).integers(256, size=(5, 4, 6, 3), dtype=np.uint8)
# Each computes `y` from `x`, of shape (1, 4, 6, 3), and `rows`, of shape (4, 18).
BODIES = {
    "axis 0": "s = Softmax<axis=0>(rows) t = Transpose(s) y = Gather(t, one)",
    "reduction of all axes": "m = ReduceMax<keepdims=0>(rows) y = Div(rows, m)",
    "slice with default axes": "y = Slice(rows, ones, threes)",
    "concatenated constant": "c = ConstantOfShape(row_shape) y = Concat<axis=0>(c, rows)",
    "broadcast along axis 0": "m = ReduceMean(rows, zeros) y = Sub(rows, m)",
    "product of two values": "t = Transpose(rows) y = MatMul(rows, t)",
    "shape arithmetic": "s = Shape(x) m = ReduceMean(x, ones) y = Expand(m, s)",
    "tile": "r = Concat<axis=0>(threes, ones) y = Tile(rows, r)",
    "sequence of rows": "s = SplitToSequence<keepdims=0>(rows) y = SequenceAt(s, one)",
    "sequence of chunks": "t = Squeeze(threes) s = SplitToSequence(rows, t) y = SequenceAt(s, one)",
}


def build_model(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["" : 20]>
        network (uint8[1, 4, 6, 3] image) => (float[1, ?] logits)
        <int64 one = {{1}}, int64[1] zeros = {{0}}, int64[1] ones = {{1}}, int64[1] threes = {{3}},
         int64[2] row_shape = {{4, 18}}, float scale = {{100}}>
        {{
            pixels = Cast<to=1>(image) x = Div(pixels, scale) rows = Reshape(x, row_shape)
            {body}
            logits = Flatten<axis=0>(y)
        }}""")


def convert_and_compare(model, images):
    """Add the batch axis, assert that it changes no image's output, and return the reason for a Loop."""
    session = OnnxSession(model.SerializeToString())
    expected = np.concatenate([session.run(image[None])[0] for image in images])
    loop_reason = add_batch_axis(model)
    onnx.checker.check_model(model)
    np.testing.assert_allclose(OnnxSession(model.SerializeToString()).run(images)[0], expected, 1e-4, 1e-5)
    return loop_reason


@pytest.mark.parametrize("name", BODIES)
def test_add_batch_axis_gives_true_batch(name):
    model = build_model(BODIES[name])
    assert convert_and_compare(model, IMAGES) is None
    assert not {"Loop", "SplitToSequence", "SequenceAt"} & {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("y = Trilu(rows)", "Trilu"),
        ("pads = Concat<axis=0>(ones, zeros, zeros, zeros) y = Pad(rows, pads)", "batched form"),
    ],
)
def test_add_batch_axis_falls_back_to_loop(body, reason):
    assert reason in convert_and_compare(build_model(body), IMAGES)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_efficientnet", "swin"])
def test_timm_backbone_gets_true_batch(backbone):
    import timm
    import torch

    class Network(torch.nn.Sequential):
        def forward(self, images):
            return super().forward(images.permute(0, 3, 1, 2) / 255)

    torch.manual_seed(0)
    swin = {"img_size": 32, "embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 2}
    module = timm.models.SwinTransformer(**swin) if backbone == "swin" else timm.create_model(backbone)
    images, stream = np.random.default_rng(0).integers(256, size=(4, 32, 32, 3), dtype=np.uint8), io.BytesIO()
    torch.onnx.export(
        Network(module).eval(), (torch.tensor(images[:1]),), stream, dynamo=False, opset_version=20
    )
    assert convert_and_compare(onnx.load_from_string(stream.getvalue()), images) is None
