import pytest
import timm
import torch
from safetensors.torch import save_file

from mtl_core.errors import MtlError
from mtl_core.models.backbones import Backbone, _compute_digest, load_backbone
from mtl_core.settings.model import ModelSettings


def load(seed=0, **options) -> Backbone:
    return load_backbone(ModelSettings(**{"image_size": 64} | options), seed)


def increment_by_one_ulp(tensor):
    tensor.copy_(torch.nextafter(tensor, tensor + 1))


@pytest.mark.parametrize("class_count", [0, 7])
@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_backbone_file_loads_with_or_without_classifier(tmp_path, class_count, suffix):
    source, path = (
        timm.create_model("test_resnet", num_classes=class_count).eval(),
        tmp_path / f"weights{suffix}",
    )
    (save_file if suffix == ".safetensors" else torch.save)(source.state_dict(), path)
    source.reset_classifier(0)
    image = torch.randn(1, 3, 64, 64)
    assert torch.equal(load(backbone="test_resnet", backbone_file=path).module(image), source(image))


@pytest.mark.parametrize("name", ["test_resnet", "shufflenet_v2_x0_5"])
def test_backbone_file_of_other_architecture_raises(tiny, name):
    with pytest.raises(MtlError, match=rf"{tiny['backbone_file'].name}.*{name}.*--backbone"):
        load(backbone=name, backbone_file=tiny["backbone_file"])


@pytest.mark.parametrize(
    ("name", "suggestion"), [("resnet_18", "'resnet18'"), ("resnet18.tv", r"resnet18\.tv_in1k")]
)
def test_misspelled_name_error_suggests_closest_match(name, suggestion):
    with pytest.raises(MtlError, match=suggestion):
        load(backbone=name)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5"])
def test_torchvision_name_loads_without_classifier(name):
    assert load(backbone=name, pretrained=False).width == 1024


def test_normalization_comes_from_pretrained_config(tiny):
    assert load(**tiny).mean == (0.5, 0.5, 0.5)
    assert load(backbone="resnet10t", pretrained=False).mean == (0.485, 0.456, 0.406)


@pytest.mark.parametrize("name", ["mobilenetv2_035", "test_resnet", "shufflenet_v2_x0_5"])
def test_resolved_name_loads_same_backbone(name):
    backbone = load(backbone=name, pretrained=False)
    assert load(backbone=backbone.name, pretrained=False).digest == backbone.digest


def test_seed_determines_random_weights():
    digests = [load(seed, backbone="test_resnet", pretrained=False).digest for seed in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


def test_digest_ignores_only_position_embedding_rounding(tiny):
    backbone = load(**tiny)
    increment_by_one_ulp(backbone.module.pos_embed)
    assert _compute_digest(backbone.module) == backbone.digest
    backbone.module.pos_embed.mul_(1.1)
    assert _compute_digest(backbone.module) != backbone.digest
    other_module = load(**tiny).module
    increment_by_one_ulp(other_module.cls_token)
    assert _compute_digest(other_module) != backbone.digest


def test_has_digest_accepts_format_1_digest(tiny):
    backbone = load(**tiny)
    assert backbone.has_digest(_compute_digest(backbone.module, exact=True))
