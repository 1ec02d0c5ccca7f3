"""Low-rank updates (Hu et al., 2021) of a token tail, which let several trials share one step.

The trials read the same patches and the same frozen weights, so each frozen product is one large one.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from timm.layers.mlp import Mlp
from torch import Tensor, nn

from mtl_core.models.attention_pooling import AttentionPooling
from mtl_core.models.frozen_tail import FrozenTail
from mtl_core.models.stacked_block import StackedBlock
from mtl_core.models.token_tail import TokenTail, is_plain_vit

# A block's matrices that get a low-rank update, and its vectors that get an offset. They, the two constants
# after them and the order of the sorted keys are part of the checkpoint format.
_MATRICES = ("query", "projection.weight", "mlp.fc1.weight", "mlp.fc2.weight")
_VECTORS = ("query_bias", "projection.bias", "mlp.fc1.bias", "mlp.fc2.bias", "ls1.gamma", "ls2.gamma")
_UPDATE_GAIN = 768  # An update is scaled by this over its rank, so that one learning rate suits every rank.
_POOLING_HIDDEN_WIDTH = 64


def supports_low_rank(vit: nn.Module) -> bool:
    """Return whether it is a plain ViT whose blocks have the layers into which its norms can be folded."""
    return is_plain_vit(vit) and all(
        type(block.mlp) is Mlp
        and isinstance(block.mlp.norm, nn.Identity)
        and isinstance(block.norm2, nn.LayerNorm)
        and all(
            layer.bias is not None
            for layer in (block.norm1, block.norm2, block.attn.proj, block.mlp.fc1, block.mlp.fc2)
        )
        for block in cast("Any", vit).blocks
    )


class LowRankTail(nn.Module):
    """One trial's token tail. Its parameters are concatenated, since each tensor costs time in every step."""

    def __init__(self, frozen: FrozenTail, rank: int) -> None:
        super().__init__()
        self.frozen, weights = frozen, frozen.get_weights()
        self._matrix_shapes, self._vector_shapes = (
            {key: weights[key].shape for key in sorted(weights) if key.split(".", 2)[2] in names}
            for names in (_MATRICES, _VECTORS)
        )
        shapes = self._matrix_shapes.values()
        self.down = nn.Parameter(torch.cat([torch.randn(width, rank) / width**0.5 for _, width in shapes]))
        self.up = nn.Parameter(torch.zeros(sum(width for width, _ in shapes), rank))
        self.offsets = nn.Parameter(torch.zeros(sum(width for (width,) in self._vector_shapes.values())))
        # Each attention head applies these to a different vector, which makes a dense update the cheaper one.
        self._dense_keys = [key for key in sorted(weights) if key.endswith((".key", ".value"))]
        self.dense = nn.ParameterList(weights[key].clone() for key in self._dense_keys)
        self.widths = frozen.tail.widths[:1]
        self.glimpses: AttentionPooling | None = None
        if pooling := frozen.tail.glimpses:
            self.glimpses = AttentionPooling(
                self.widths[0], len(pooling.standardise.mean), _POOLING_HIDDEN_WIDTH
            )
            self.widths += (self.glimpses.width,)

    def forward(self, *features: Tensor) -> Tensor:
        return self.run_stacked([self], features)[0]

    @staticmethod
    def run_stacked(tails: Sequence[LowRankTail], features: Sequence[Tensor]) -> Tensor:
        """Return the (trials, images, width) outputs of copies of one tail. No trial affects another."""
        first, plain = tails[0], tails[0].frozen.tail
        down, up, offsets = (
            torch.stack([tail.get_parameter(name) for tail in tails]) for name in ("down", "up", "offsets")
        )
        dtype = plain.get_patches(features, 0)[0].dtype
        weights = first.frozen.get_weights(dtype) | first._add_offsets(offsets[:, None])
        for index, key in enumerate(first._dense_keys):
            weights[key] = torch.stack([tail.dense[index] for tail in tails]).to(dtype)
        factors = first._split_factors(down.to(dtype), up.to(dtype))
        token = features[0][None]
        for index, block in enumerate(first.frozen.blocks):
            stacked_block = StackedBlock(block, _select_block(weights, index), _select_block(factors, index))
            token = stacked_block.update_token(token, *plain.get_patches(features, index))
        outputs = [plain.norm(token)]
        if poolings := [tail.glimpses for tail in tails if tail.glimpses]:
            outputs.append(AttentionPooling.run_stacked(poolings, *plain.get_pooling_inputs(features)))
        return torch.cat(outputs, dim=2)

    @torch.no_grad()
    def merge_updates(self) -> TokenTail:
        """Return the plain tail that computes the same. Its further hidden units and outputs are always 0."""
        weights = self.frozen.get_weights() | self._add_offsets(self.offsets)
        weights |= zip(self._dense_keys, self.dense, strict=True)
        for key, (down, up) in self._split_factors(self.down, self.up).items():
            weights[key] = weights[key] + up @ down.T
        if self.glimpses:
            weights |= self.glimpses.state_dict(prefix="glimpses.")
        tail = copy.deepcopy(self.frozen.tail)
        state = tail.state_dict()
        for key, tensor in weights.items():
            state[key].zero_()[tuple(map(slice, tensor.shape))] = tensor
        return tail.requires_grad_(True)

    def _split_factors(self, down: Tensor, up: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each matrix's (..., inputs, rank) and scaled (..., outputs, rank) factors, by its key."""
        output_widths, input_widths = zip(*self._matrix_shapes.values(), strict=True)
        scaled_up = up * (_UPDATE_GAIN / up.shape[-1])
        pairs = zip(down.split(input_widths, dim=-2), scaled_up.split(output_widths, dim=-2), strict=True)
        return dict(zip(self._matrix_shapes, pairs, strict=True))

    def _add_offsets(self, offsets: Tensor) -> dict[str, Tensor]:
        """Return each vector with its part of the (..., total width) `offsets` added, by its key."""
        weights, shapes = self.frozen.get_weights(), self._vector_shapes
        vectors = offsets + torch.cat([weights[key] for key in shapes])
        return dict(zip(shapes, vectors.split([width for (width,) in shapes.values()], dim=-1), strict=True))


def _select_block[T](items: Mapping[str, T], index: int) -> dict[str, T]:
    prefix = f"blocks.{index}."
    return {key.removeprefix(prefix): item for key, item in items.items() if key.startswith(prefix)}
