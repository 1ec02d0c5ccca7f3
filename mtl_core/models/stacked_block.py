"""`TokenBlock`'s computation for many trials at once, each with its own low-rank updates.

`TokenBlock` is arranged for one image, and this for the fewest passes over the largest tensors.
Shapes: T trials, B images, N patches, D features, H heads of d features each, G = T * H, and rank r.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class StackedBlock:
    block: Any  # a `TokenBlock` whose norms have no affine transform, and which has no value bias
    # By their keys in `block`: shared matrices, (T, D, D) keys and values, and (T, 1, width) vectors.
    weights: Mapping[str, Tensor]
    factors: Mapping[str, tuple[Tensor, Tensor]]  # of each updated matrix: (T, inputs, r) and (T, outputs, r)

    def update_token(self, token: Tensor, patches: Tensor, scales: Tensor | None) -> Tensor:
        """Update the (T, B, D) `token`, or the (1, B, D) one that all trials start from."""
        block, width = self.block, token.shape[2:]
        if scales is not None:
            patches = patches * scales[:, None].to(patches.dtype)
        attended = self._attend(F.layer_norm(token, width, eps=block.norm1.eps).to(patches.dtype), patches)
        token = self._add_residual(
            token, self._project(attended, "projection.weight", "projection.bias"), "ls1"
        )
        normalized = F.layer_norm(token, width, eps=block.norm2.eps).to(patches.dtype)
        hidden = block.mlp.act(self._project(normalized, "mlp.fc1.weight", "mlp.fc1.bias"))
        return self._add_residual(token, self._project(hidden, "mlp.fc2.weight", "mlp.fc2.bias"), "ls2")

    def _project(self, inputs: Tensor, matrix: str, bias: str) -> Tensor:
        down, up = self.factors[matrix]
        update = torch.baddbmm(self.weights[bias].to(inputs.dtype), inputs @ down, up.mT)
        return update.add_(F.linear(inputs, self.weights[matrix]))

    def _add_residual(self, token: Tensor, update: Tensor, layer_scale: str) -> Tensor:
        gamma = self.weights.get(f"{layer_scale}.gamma")
        return token + update if gamma is None else torch.addcmul(token, update, gamma)

    def _attend(self, token: Tensor, patches: Tensor) -> Tensor:
        head_count, (_, patch_count, width) = int(self.block.head_count), patches.shape
        query_TBD = self._project(token, "query", "query_bias") * float(self.block.scale)
        query_THBd = query_TBD.unflatten(2, (head_count, -1)).transpose(1, 2)
        key_GdD, value_GdD = (
            self.weights[name].view(-1, width // head_count, width) for name in ("key", "value")
        )
        query_GBD = query_THBd.flatten(0, 1) @ key_GdD

        query_BGD = query_GBD.transpose(0, 1)
        if len(token) == 1 and not token.requires_grad:  # A constant token is one more patch.
            rows = torch.cat([token.transpose(0, 1), patches], dim=1)
            mean_GBD = ((query_BGD @ rows.mT).softmax(dim=2).to(rows.dtype) @ rows).transpose(0, 1)
        else:
            self_score_GB = (query_GBD.unflatten(0, (-1, head_count)) * token[:, None]).sum(3).flatten(0, 1)
            weights = torch.cat([self_score_GB.T[..., None], query_BGD @ patches.mT], dim=2).softmax(dim=2)
            self_weight_BG1, weights_BGN = weights.to(token.dtype).split([1, patch_count], dim=2)
            patch_sum_THBD, self_weight_THB1 = (
                tensor.transpose(0, 1).unflatten(0, (-1, head_count))
                for tensor in (weights_BGN @ patches, self_weight_BG1)
            )
            mean_GBD = torch.addcmul(patch_sum_THBD, self_weight_THB1, token[:, None]).flatten(0, 1)
        value_GBd: Tensor = mean_GBD @ value_GdD.mT
        return value_GBd.view(query_THBd.shape).transpose(1, 2).flatten(2)
