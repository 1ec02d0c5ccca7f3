from dataclasses import replace

import pytest
import timm
import torch

from mtl_core.models.backbones import Backbone
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.token_tail import TokenTail, is_plain_vit

PLAIN_VITS = [
    "vit_small_patch14_dinov2",  # layer scale
    "vit_small_patch14_reg4_dinov2",  # registers
    "vit_giant_patch14_dinov2",  # gated MLP
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",  # a second prefix token
    "deit3_small_patch16_224",
    "vit_base_patch16_clip_224",  # a norm before the blocks
]


@pytest.fixture(scope="module")
def spec(create_partition):
    return create_partition().spec


def extract_features(partition: BackbonePartition, images):
    outputs = dict(zip(partition.trunk.output_names, partition.trunk(images), strict=True))
    return [outputs[name] for name in partition.feature_names]


def create_small_vit(name, image_size=56, **options):
    torch.manual_seed(0)
    vit = timm.create_model(
        name, img_size=image_size, depth=4, embed_dim=48, num_heads=3, num_classes=0, **options
    )
    for parameter in vit.parameters():  # Biases initialized to 0 and norm weights to 1 would hide errors.
        parameter.data += 0.2 * torch.randn_like(parameter)
    return vit.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in PLAIN_VITS), ("vit_tiny_patch16_224", {"qkv_bias": False})]
)
@pytest.mark.parametrize(
    ("start", "block_count", "precision"), [(3, 1, "fp16"), (1, 3, "int8"), (1, 2, "fp16")]
)
def test_untrained_tail_reproduces_backbone_class_token(spec, name, options, start, block_count, precision):
    vit = create_small_vit(name, **options)
    assert is_plain_vit(vit)
    backbone = Backbone(name, vit, 48, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), "")
    images = torch.randint(256, (3, 56, 56, 3), dtype=torch.uint8)
    partition = BackbonePartition(
        backbone, replace(spec, tail_start=start, blocks=block_count, patch_precision=precision)
    )
    actual = TokenTail(backbone, partition.spec).compute_class_token(*extract_features(partition, images))
    vit.blocks = vit.blocks[: start + block_count]
    expected = vit.forward_features(partition.trunk.normalise(images))[:, 0]
    torch.testing.assert_close(actual, expected, atol=3e-3 if precision == "fp16" else 0.05, rtol=0)


@pytest.mark.parametrize("name", [*PLAIN_VITS, "vit_tiny_r_s16_p8_224"])
def test_non_square_image_has_color_histogram_for_every_patch(spec, name):
    backbone = Backbone(name, create_small_vit(name, (224, 448)), 48, (0.5,) * 3, (0.5,) * 3, "")
    partition = BackbonePartition(backbone, replace(spec, tail_start=2))
    tail = partition.create_tail()
    features = extract_features(partition, torch.zeros(2, 224, 448, 3, dtype=torch.uint8))
    assert tail(*features).shape == (2, sum(tail.widths))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"qk_norm": True}),
        ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg"}),
        ("eva02_tiny_patch14_224", {}),  # rotary position embeddings
        ("vit_base_patch16_rpn_224", {}),  # post-norm blocks
    ],
)
def test_is_plain_vit_rejects_other_architectures(name, options):
    assert not is_plain_vit(create_small_vit(name, **options))
