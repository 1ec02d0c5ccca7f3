"""Depth `token`: only the class token's path through a few blocks of a ViT trains.

Shapes: B images, N tokens other than the class token, D features, H attention heads of d features each.
Submodule and parameter names are checkpoint and ONNX keys, and the trunk's output names are cache keys.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers.attention import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.models.attention_pooling import AttentionPooling, compute_color_histograms
from mtl_core.models.backbones import Backbone
from mtl_core.models.layers import NormalizeImages
from mtl_core.settings.resolved import TrunkSpec

_ATTENTION_POOLING_INPUTS = ("palettes", "pooled")  # color histograms, and mean patches


class TokenTrunk(nn.Module):
    """Computes the features of every possible tail, `output_names`. This spec's are `tail_input_names`.

    For each block they are its input class token and patches. Patches are layer-normalized without the
    affine transform. In int8, they have one scale per image and channel, so no outlier is clipped.
    """

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        super().__init__()
        if not is_plain_vit(backbone.module):
            raise MtlError(
                f"depth token requires a plain ViT, but backbone is {backbone.name}. Pass --depth neck."
            )
        vit: Any = backbone.module
        block_count = len(vit.blocks)
        if spec.tail_start + spec.blocks > block_count:
            raise MtlError(
                f"tail_start is {spec.tail_start}; expected at most {block_count - spec.blocks}, since "
                f"{backbone.name} has blocks 0 to {block_count - 1} and blocks is {spec.blocks}. "
                "Lower --tail-start or --blocks."
            )
        self.normalise = NormalizeImages(backbone)
        self.vit = vit
        self.grid = tuple(vit.patch_embed.grid_size)
        self.has_int8_patches = spec.patch_precision == "int8"

        patch_prefixes = ("patches", "scales") if self.has_int8_patches else ("patches",)
        self.output_names = (
            *(
                f"{prefix}_{index}"
                for index in range(1, block_count)
                for prefix in ("token", *patch_prefixes)
            ),
            *_ATTENTION_POOLING_INPUTS,
        )
        tail_indices = range(spec.tail_start, spec.tail_start + spec.blocks)
        self.tail_input_names = (
            f"token_{tail_indices[0]}",
            *(f"{prefix}_{index}" for index in tail_indices for prefix in patch_prefixes),
            *(_ATTENTION_POOLING_INPUTS if _has_attention_pooling(vit, spec) else ()),
        )

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        vit: Any = self.vit
        register_count = vit.num_prefix_tokens - 1  # Registers are stored as patches, but have no color.
        pooled_indices = _list_pooled_blocks(vit)
        tokens = vit.norm_pre(vit._pos_embed(vit.patch_embed(self.normalise(images))))
        outputs, mean_patches = [], []
        for index in range(1, len(vit.blocks)):  # No tail reads the last block's output.
            tokens = vit.blocks[index - 1](tokens)
            patches = _normalize_tokens(tokens[:, 1:], vit.blocks[index].norm1.eps)
            outputs.append(tokens[:, 0])
            outputs += _quantize_patches(patches) if self.has_int8_patches else [patches.half()]
            if index in pooled_indices:
                mean_patches.append(patches[:, register_count:].mean(dim=1))
        histograms = compute_color_histograms(images, vit.patch_embed.grid_size)
        return *outputs, F.pad(histograms, (0, 0, register_count, 0)).half(), torch.cat(mean_patches, dim=1)


class TokenTail(nn.Module):
    """Updates the class token. A tail that ends at the last block adds an attention-pooling branch."""

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        super().__init__()
        vit: Any = backbone.module
        source_blocks = list(vit.blocks)[spec.tail_start : spec.tail_start + spec.blocks]
        self.blocks = nn.ModuleList(TokenBlock(block) for block in source_blocks)
        self.norm = copy.deepcopy(vit.fc_norm if isinstance(vit.norm, nn.Identity) else vit.norm)
        self.has_int8_patches = spec.patch_precision == "int8"
        self.widths: tuple[int, ...] = (vit.embed_dim,)
        self.glimpses: AttentionPooling | None = None
        if _has_attention_pooling(vit, spec):
            self.glimpses = AttentionPooling(vit.embed_dim, len(_list_pooled_blocks(vit)) * vit.embed_dim)
            self.widths += (self.glimpses.width,)
        self.requires_grad_(True)

    def forward(self, *features: Tensor) -> Tensor:
        token = self.compute_class_token(*features)
        if self.glimpses is None:
            return token
        return torch.cat([token, self.glimpses(*self.get_pooling_inputs(features))], dim=1)

    def compute_class_token(self, *features: Tensor) -> Tensor:
        """Compute the normalized (B, D) class token. Untrained, it is the backbone's after these blocks."""
        token = features[0]
        for index, block in enumerate(self.blocks):
            token = block(token, *self.get_patches(features, index))
        normalized: Tensor = self.norm(token)
        return normalized

    def get_pooling_inputs(self, features: Sequence[Tensor]) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        *_, histograms, mean_patches = features
        return *self.get_patches(features, 0), _upcast(histograms), mean_patches

    def get_patches(self, features: Sequence[Tensor], block_index: int) -> tuple[Tensor, Tensor | None]:
        """Return the patches of one of the tail's blocks, and their quantization scales if they have any."""
        if self.has_int8_patches:
            return _upcast(features[1 + 2 * block_index]), features[2 + 2 * block_index]
        return _upcast(features[1 + block_index]), None


class TokenBlock(nn.Module):
    """A copy of a transformer block that updates only the class token.

    With one query, keys and values need not be materialized: the key projection is folded into the query,
    and the value projection is applied once, to the attention-weighted mean. The key bias cancels in the
    softmax.
    """

    def __init__(self, source_block: Any) -> None:
        super().__init__()
        block, attention = copy.deepcopy(source_block), source_block.attn
        self.head_count, self.scale = attention.num_heads, attention.scale
        weights = attention.qkv.weight.detach().chunk(3)
        biases = (
            torch.zeros(3 * len(weights[0])) if attention.qkv.bias is None else attention.qkv.bias.detach()
        )
        self.query, self.key, self.value = (nn.Parameter(weight.clone()) for weight in weights)
        self.query_bias, _, self.value_bias = (nn.Parameter(bias.clone()) for bias in biases.chunk(3))
        self.norm1, self.projection, self.ls1 = block.norm1, block.attn.proj, block.ls1
        self.norm2, self.mlp, self.ls2 = block.norm2, block.mlp, block.ls2

    def forward(self, token: Tensor, patches: Tensor, scales: Tensor | None) -> Tensor:
        """Update the (B, D) `token` from (B, N, D) `patches`.

        Their (B, D) quantization `scales` are applied to the smaller operand of each product.
        """
        gamma, beta = self.norm1.weight, self.norm1.bias
        token_BD = _normalize_tokens(token, self.norm1.eps)
        query = self.scale * F.linear(token_BD * gamma + beta, self.query, self.query_bias)
        key_HdD, value_HdD = (weight.unflatten(0, (self.head_count, -1)) for weight in (self.key, self.value))
        query_HBd = query.unflatten(1, (self.head_count, -1)).transpose(0, 1)
        query_BHD = ((query_HBd @ key_HdD) * gamma).transpose(0, 1).contiguous()

        self_score_BH1 = (query_BHD * token_BD[:, None]).sum(dim=2, keepdim=True)
        scaled_BHD = query_BHD if scales is None else query_BHD * scales[:, None]
        attention = torch.cat([self_score_BH1, scaled_BHD @ patches.transpose(1, 2)], dim=2).softmax(dim=2)
        patch_sum_BHD = attention[..., 1:] @ patches
        if scales is not None:
            patch_sum_BHD = patch_sum_BHD * scales[:, None]
        mean_BHD = attention[..., :1] * token_BD[:, None] + patch_sum_BHD

        value_HBd = (mean_BHD * gamma + beta).transpose(0, 1) @ value_HdD.transpose(1, 2)
        token = token + self.ls1(self.projection(value_HBd.transpose(0, 1).flatten(1) + self.value_bias))
        updated_token: Tensor = token + self.ls2(self.mlp(self.norm2(token)))
        return updated_token


def is_plain_vit(module: nn.Module) -> bool:
    """Return whether the module is a ViT with a class token, whose blocks `TokenBlock` reproduces."""
    return (
        isinstance(module, VisionTransformer)
        and module.cls_token is not None
        and len(module.blocks) > 1
        and all(_is_plain_block(block) for block in module.blocks)
    )


def _is_plain_block(block: nn.Module) -> bool:
    if type(block) is not Block or type(block.attn) is not Attention:
        return False
    optional_layers = block.attn.q_norm, block.attn.k_norm, block.attn.norm, getattr(block.attn, "gate", None)
    return isinstance(block.norm1, nn.LayerNorm) and all(
        layer is None or isinstance(layer, nn.Identity) for layer in optional_layers
    )


def _normalize_tokens(tokens: Tensor, eps: float) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:], eps=eps)


def _quantize_patches(patches: Tensor) -> tuple[Tensor, Tensor]:
    scales = patches.abs().amax(dim=1).clamp_min(1e-6) / 127
    return (patches / scales[:, None]).round().to(torch.int8), scales


def _upcast(feature: Tensor) -> Tensor:
    """Convert a storage dtype to float32. The exported graph needs this; a batch loader has done it."""
    return feature.float() if feature.dtype in (torch.float16, torch.int8) else feature


def _has_attention_pooling(vit: VisionTransformer, spec: TrunkSpec) -> bool:
    # The branch needs the entire trunk, and an ensemble gains nothing from having it in several tails.
    return spec.tail_start + spec.blocks == len(vit.blocks)


def _list_pooled_blocks(vit: VisionTransformer) -> list[int]:
    """Return the indices of the blocks whose input patches are mean-pooled: one after each quarter."""
    block_count = len(vit.blocks)
    return sorted({min(max(block_count * quarter // 4, 1), block_count - 1) for quarter in (1, 2, 3, 4)})
