from dataclasses import replace

import pytest
import timm
import torch

from mtl_core.errors import MtlError
from mtl_core.models.backbones import Backbone
from mtl_core.models.fine_tuning import FineTuningTail


@pytest.fixture(scope="module")
def create_tail(create_partition):
    spec = create_partition(depth="partial").spec

    def create(name, block_count):
        with torch.device("meta"):
            module = timm.create_model(name, num_classes=0).requires_grad_(False)
        backbone = Backbone(name, module, module.num_features, (0,) * 3, (1,) * 3, "")
        return FineTuningTail(backbone, replace(spec, backbone=name, blocks=block_count))

    return create


@pytest.mark.parametrize(
    ("name", "expected_prefixes"),
    [
        ("twins_pcpvt_small", {"patch_embeds.3", "blocks.3", "pos_block.3", "norm.weight", "norm.bias"}),
        ("mvitv2_tiny", {"stages.3", "norm.weight", "norm.bias"}),
    ],
)
def test_only_last_stage_trains_despite_wrong_feature_info(create_tail, name, expected_prefixes):
    parameters = create_tail(name, 1).backbone.named_parameters()
    prefixes = {".".join(path.split(".")[:2]) for path, parameter in parameters if parameter.requires_grad}
    assert prefixes == expected_prefixes


def test_unresolvable_stage_raises(create_tail):
    with pytest.raises(MtlError, match=r"blocks.* 4.*hrnet_w18_small.* stem"):
        create_tail("hrnet_w18_small", 4)
