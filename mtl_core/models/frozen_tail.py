"""The frozen weights that a batch of low-rank tails shares: a token tail with folded norms and narrow MLPs.

A class token's MLP output comes mostly from a few hidden units, and the MLP is two thirds of a block's
arithmetic. So the units that matter most on the training images are kept, and the output layer is refitted to
stand in for the others.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from mtl_core.models.token_tail import TokenTail

_MLP_FRACTION = 0.25
_RIDGE_PENALTY = 0.05  # relative to the kept units' mean sum of squares


class FrozenTail(nn.Module):
    """Its state dict holds only the narrow MLPs; the rest follows from the backbone. Copies share it."""

    def __init__(self, tail: TokenTail, device: torch.device) -> None:
        super().__init__()
        self._tails = [tail.requires_grad_(False)]  # In a list, it is no submodule.
        self.blocks: list[Any] = list(tail.blocks)
        for block in self.blocks:
            _fold_norms(block)
        tail.to(device)
        self.mlps: Any = nn.ModuleList(_NarrowMlp(block.mlp) for block in self.blocks)
        self._weights_by_dtype: dict[torch.dtype, dict[str, Tensor]] = {}
        self.register_load_state_dict_post_hook(lambda module, _: module._weights_by_dtype.clear())  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def tail(self) -> TokenTail:
        """The tail with its whole MLPs."""
        return self._tails[0]

    def get_weights(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Return the blocks' weights by their keys in a `TokenTail`, with the matrices in `dtype`."""
        if dtype not in self._weights_by_dtype:
            weights = self.tail.blocks.state_dict(prefix="blocks.")
            for index, mlp in enumerate(self.mlps):
                prefix = f"blocks.{index}.mlp"
                for name in ("weight", "bias"):
                    weights[f"{prefix}.fc1.{name}"] = weights[f"{prefix}.fc1.{name}"][mlp.units]
                    weights[f"{prefix}.fc2.{name}"] = mlp.get_buffer(name)
            self._weights_by_dtype[dtype] = {
                key: tensor.to(dtype) if tensor.dim() > 1 else tensor for key, tensor in weights.items()
            }
        return self._weights_by_dtype[dtype]

    @torch.no_grad()
    def fit(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Narrow each MLP for the class tokens of these batches of features."""
        activations: list[Tensor] = []
        hooks = [
            block.mlp.act.register_forward_hook(lambda _, __, output: activations.append(output))
            for block in self.blocks
        ]
        for features in batches:
            self.tail.compute_class_token(*features)
        for index, (hook, block, mlp) in enumerate(zip(hooks, self.blocks, self.mlps, strict=True)):
            hook.remove()
            mlp.fit(block, torch.cat(activations[index :: len(self.blocks)]))
        self._weights_by_dtype.clear()


class _NarrowMlp(nn.Module):
    """The indices of the hidden units that are kept, and the output layer's weight and bias for them."""

    units: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, mlp: Any) -> None:
        super().__init__()
        units = torch.arange(max(int(mlp.fc1.out_features * _MLP_FRACTION), 1), device=mlp.fc2.bias.device)
        self.register_buffer("units", units)
        self.register_buffer("weight", mlp.fc2.weight[:, units])
        self.register_buffer("bias", mlp.fc2.bias.clone())

    def fit(self, block: Any, activations: Tensor) -> None:
        """Keep the units whose (images, units) `activations` vary the output most, and regress the rest."""
        fc2, mean = block.mlp.fc2, activations.mean(dim=0)
        centered = activations - mean
        importance = centered.norm(dim=0) * block.ls2(fc2.weight.T).norm(dim=1)
        units = importance.argsort(descending=True, stable=True)[: len(self.units)]
        kept, kept_weight = centered[:, units], fc2.weight[:, units]
        residual, gram = centered @ fc2.weight.T - kept @ kept_weight.T, (kept.T @ kept).cpu()
        gram.diagonal().add_(_RIDGE_PENALTY * gram.diagonal().mean() + 1e-12)
        weight = kept_weight + torch.linalg.solve(gram, (kept.T @ residual).cpu()).T.to(kept.device)
        self.units.copy_(units)
        self.weight.copy_(weight)
        self.bias.copy_(fc2(mean) - weight @ mean[units])


def _fold_norms(block: Any) -> None:
    """Move a `TokenBlock`'s norm weights and biases, and its value bias, into the layers after them."""
    gamma, beta = block.norm1.weight, block.norm1.bias
    block.query_bias += block.query @ beta
    block.projection.bias += block.projection.weight @ (block.value_bias + block.value @ beta)
    block.value_bias.zero_()
    for matrix in (block.query, block.key, block.value):
        matrix *= gamma
    block.mlp.fc1.bias += block.mlp.fc1.weight @ block.norm2.bias
    block.mlp.fc1.weight *= block.norm2.weight
    block.norm1.reset_parameters()
    block.norm2.reset_parameters()
