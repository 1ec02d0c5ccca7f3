import pytest
import torch
from torch import nn

from mtl_core.errors import MtlError
from mtl_core.models.network import Network
from mtl_core.models.partition import BackbonePartition

FEATURES = [torch.zeros(1, 4)]
HEAD_BIAS = "heads.0.branches.0.bias"
MISMATCHES = {
    "missing": ({HEAD_BIAS: None}, rf"{HEAD_BIAS} .*\(3,\)"),
    "misshapen": ({HEAD_BIAS: torch.zeros(5)}, rf"{HEAD_BIAS} .*\(5,\).*\(3,\)"),
    "unexpected": ({"tail.renamed.weight": torch.zeros(2, 7)}, r"tail\.renamed\.weight.*\(2, 7\)"),
}


class ExampleTail(nn.Module):
    """Has each type of tensor that an exporter omits or adds."""

    widths = (4,)

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.auxiliary = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)
        self.alias = self.linear
        self.register_buffer("offset", torch.ones(4), persistent=False)

    def forward(self, features):
        return self.norm(self.alias(features)).relu() + self.offset


def create_network() -> Network:
    return Network(ExampleTail(), [3]).eval()


def override_keys(weights, overrides):
    """Replace or add keys, and remove those whose override is None."""
    return {key: tensor for key, tensor in (weights | overrides).items() if tensor is not None}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_load_weights_error_gives_key_and_shapes(mismatch):
    network = create_network()
    overrides, pattern = MISMATCHES[mismatch]
    with pytest.raises(MtlError, match=pattern):
        network.load_weights(override_keys(network.copy_weights(), overrides))


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_load_graph_weights_error_gives_key_and_shapes(mismatch):
    network = create_network()
    overrides, pattern = MISMATCHES[mismatch]
    with pytest.raises(MtlError, match=pattern):
        network.load_graph_weights(override_keys(network.copy_weights(), overrides), FEATURES)


@pytest.mark.parametrize("key", ["tail.norm.running_var", "tail.norm.weight", "heads.0.mix"])
def test_load_graph_weights_requires_every_tensor_that_logits_depend_on(key):
    network = create_network()
    initializers = override_keys(network.copy_weights(), {"tail.auxiliary.weight": None, key: None})
    with pytest.raises(MtlError, match=key):
        network.load_graph_weights(initializers, FEATURES)


def test_load_graph_weights_accepts_omitted_unused_tensors_and_added_constants():
    source, network = create_network(), create_network()
    omitted = [
        "tail.auxiliary.weight",
        "tail.auxiliary.bias",
        "tail.alias.weight",
        "tail.norm.num_batches_tracked",
    ]
    constants = {"shares": torch.ones(3), "val_7": torch.ones(1), "tail.offset": torch.ones(4)}
    network.load_graph_weights(
        override_keys(source.copy_weights(), dict.fromkeys(omitted) | constants), FEATURES
    )
    features = torch.randn(2, 4)
    assert torch.equal(network(features), source(features))


def test_half_weights_use_float16_unless_matrix_would_overflow(create_partition):
    partition: BackbonePartition = create_partition()
    network = Network(partition.create_tail(), [3])
    network.state_dict()["heads.0.branches.0.weight"][0, 0] = 1e6
    half_weights, full_weights = network.copy_weights(half=True), network.copy_weights()
    half_size, full_size = (
        sum(tensor.nbytes for tensor in weights.values()) for weights in (half_weights, full_weights)
    )
    assert half_size < 0.55 * full_size
    for key, tensor in full_weights.items():
        torch.testing.assert_close(half_weights[key].float(), tensor, rtol=5e-4, atol=1e-7)
