"""The forward pass of several trials' networks at once. T is the number of trials, and B that of images."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from mtl_core.models.low_rank import LowRankTail
from mtl_core.models.network import Network


def run_networks(networks: Sequence[Network], features: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return each task's (T, B, width, branches) logits, with the tails in `dtype` and the heads in float32.

    Several networks must be copies of one with a low-rank tail.
    """
    tails = [network.tail for network in networks]
    with torch.autocast(features[0].device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        if len(tails) == 1:
            shared_features = tails[0](*features)[None]
        else:
            shared_features = LowRankTail.run_stacked(cast("list[LowRankTail]", tails), features)
    branch_logits = []
    for branch, inputs in enumerate(shared_features.float().split(list(tails[0].widths), dim=2)):
        layers = [head.branches[branch] for network in networks for head in network.heads]
        weight = torch.cat([layer.weight for layer in layers]).unflatten(0, (len(networks), -1))
        bias = torch.cat([layer.bias for layer in layers]).view(len(networks), 1, -1)
        branch_logits.append(torch.baddbmm(bias, inputs, weight.mT))
    widths = [head.branches[0].out_features for head in networks[0].heads]
    return list(torch.stack(branch_logits, dim=3).split(widths, dim=2))


def average_stacked_branches(networks: Sequence[Network], branch_logits: Sequence[Tensor]) -> Tensor:
    """Average the result of `run_networks` with each head's branch weights, giving (T, B, outputs) logits."""
    return torch.cat(
        [
            (logits * torch.stack([network.heads[task].mix for network in networks])[:, None, None]).sum(
                dim=3
            )
            for task, logits in enumerate(branch_logits)
        ],
        dim=2,
    )
