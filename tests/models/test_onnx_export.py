import logging
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from mtl_core.errors import MtlError
from mtl_core.inference.session import OnnxSession
from mtl_core.models import onnx_export, onnx_graph
from mtl_core.models.network import Network
from mtl_core.models.onnx_graph import TailGraph
from mtl_core.models.partition import BackbonePartition


def instantiate_template(template, network: Network, partition: BackbonePartition) -> onnx.ModelProto:
    member = TailGraph(template, network.state_dict(), partition.feature_names, np.ones(1, np.float32))
    return onnx_graph._instantiate_template(member, "")


def assert_graph_matches_network(model, network: Network, features):
    logits = OnnxSession(model.SerializeToString()).run(
        *(feature.contiguous().numpy() for feature in features)
    )[0]
    np.testing.assert_allclose(logits, network(*features).detach(), atol=1e-4)


def assert_weights_round_trip(partition: BackbonePartition):
    """Check that new, distinct weights in a template give PyTorch's logits, and load back strictly."""
    network = Network(partition.create_tail(), [3, 3])
    template = onnx_export.export_network(network, partition)
    assert b".py" not in template
    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.02 * torch.rand(tensor.shape, generator=generator)
    image = torch.randint(256, partition.example_image.shape, dtype=torch.uint8, generator=generator)
    outputs = dict(zip(partition.trunk.output_names, partition.trunk(image), strict=True))
    features = [outputs[name] for name in partition.feature_names]
    model = instantiate_template(template, network, partition)
    assert_graph_matches_network(model, network, features)

    initializers = {
        tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer
    }
    loaded_network = Network(partition.create_tail(), [3, 3])
    loaded_network.load_graph_weights(initializers, partition.example_features)
    assert torch.equal(loaded_network(*features), network(*features))


@pytest.mark.parametrize(
    "options",
    [
        {"depth": "token"},
        {"depth": "neck"},
        {"depth": "full"},
        {"depth": "partial", "backbone": "test_resnet", "backbone_file": None, "pretrained": False},
    ],
    ids=lambda options: options["depth"],
)
def test_traced_template_keeps_every_weight_separate(create_partition, options, monkeypatch):
    monkeypatch.delattr(onnx_export, "_export_with_dynamo")
    assert_weights_round_trip(create_partition(**options))


def test_dynamo_fallback_exports_network_and_logs_tracer_error(create_partition, monkeypatch, caplog):
    error = RuntimeError("aten::unsupported")
    monkeypatch.setattr(onnx_export, "_export_with_tracer", Mock(side_effect=error))
    # torch.export reads the legacy TF32 flags, which raise after this assignment.
    with torch.backends.flags(fp32_precision="ieee"), caplog.at_level(logging.DEBUG, onnx_export.__name__):
        assert_weights_round_trip(create_partition(blocks=1))
    (record,) = (record for record in caplog.records if record.name == onnx_export.__name__)
    assert (record.levelno, record.exc_info[1]) == (logging.DEBUG, error)


@pytest.mark.slow
def test_dynamo_fallback_exports_int8_trunk(create_partition, monkeypatch):
    monkeypatch.setattr(onnx_export, "_export_with_tracer", Mock(side_effect=RuntimeError))
    trunk = onnx.load_from_string(onnx_export.export_trunk(create_partition(trunk_precision="int8")))
    assert any(node.op_type == "MatMulInteger" for node in trunk.graph.node)


def test_export_error_gives_both_causes(create_partition, monkeypatch):
    monkeypatch.setattr(onnx_export, "_export_with_tracer", Mock(side_effect=RuntimeError("aten::first")))
    monkeypatch.setattr(onnx_export, "_export_with_dynamo", Mock(side_effect=ValueError("aten::second")))
    with pytest.raises(
        MtlError, match=r"(?s)--backbone.*RuntimeError: aten::first.*ValueError: aten::second"
    ):
        onnx_export.export_trunk(create_partition())


def test_exported_trunk_contains_no_source_path(create_partition):
    assert b".py" not in onnx_export.export_trunk(create_partition())


def test_float16_matrices_halve_graph_size_without_changing_logits(create_partition):
    partition: BackbonePartition = create_partition()
    network = Network(partition.create_tail(), [3])
    template = onnx_export.export_network(network, partition)
    network.load_weights(network.copy_weights(half=True))
    model = instantiate_template(template, network, partition)
    assert model.ByteSize() < 0.6 * len(template)
    assert_graph_matches_network(model, network, partition.example_features)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracer_failure_prints_nothing(capfd):
    """Standard output is reserved for `--json`. AlexNet and VGG pool like this at most image sizes."""
    with pytest.raises(torch.onnx.errors.OnnxExporterError):
        onnx_export._export_with_tracer(
            torch.nn.AdaptiveAvgPool2d(6), (torch.ones(1, 1, 2, 2),), {}, optimize=False
        )
    assert capfd.readouterr() == ("", "")
