"""The trainable part of a model: a shared tail, and one head for each task.

The names of submodules, parameters and buffers are checkpoint and ONNX keys, so they are part of the formats.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.models.attention_pooling import AttentionPooling
from mtl_core.models.depths import Tail
from mtl_core.models.devices import to_device
from mtl_core.models.low_rank import LowRankTail

_MAX_FLOAT16 = torch.finfo(torch.float16).max
_SECOND_BRANCH_WEIGHTS = (0.15, 0.3, 0.5, 0.7, 0.85)
# Label smoothing leaves logits underconfident, which must not influence the choice of the branch weights.
_INVERSE_TEMPERATURES = (1.0, 1.3, 1.7, 2.2)


class Head(nn.Module):
    """One task's linear layer on each branch of the tail, and the weights `mix` that average their logits.

    Each branch has its own loss. Trained jointly, the branch that fits the training rows first would leave
    no gradient for the other.
    """

    mix: Tensor

    def __init__(self, branch_widths: Sequence[int], output_width: int) -> None:
        super().__init__()
        self.branch_widths = list(branch_widths)
        self.branches: Any = nn.ModuleList(nn.Linear(width, output_width) for width in branch_widths)
        self.register_buffer("mix", torch.full((len(branch_widths),), 1 / len(branch_widths)))

    def forward(self, shared_features: Tensor) -> Tensor:
        """Map (B, sum of branch widths) features to (B, output width, branches) logits."""
        branch_inputs = shared_features.split(self.branch_widths, dim=1)
        return torch.stack(
            [branch(features) for branch, features in zip(self.branches, branch_inputs, strict=True)], dim=2
        )

    def average_branches(self, branch_logits: Tensor) -> Tensor:
        """Return the weighted mean over the last dimension of (B, output width, branches) logits."""
        return (branch_logits * self.mix).sum(dim=2)

    def pad_branches(self, branch_widths: Sequence[int]) -> None:
        """Widen each branch's input, with weight 0 for the added features."""
        self.branch_widths = list(branch_widths)
        for branch, width in zip(self.branches, branch_widths, strict=True):
            branch.weight = nn.Parameter(F.pad(branch.weight.detach(), (0, width - branch.in_features)))
            branch.in_features = width

    def fit_branch_weights(self, branch_logits: Tensor, compute_loss: Callable[[Tensor], Tensor]) -> None:
        """Set the weights of two branches to the candidate with the lowest mean loss on held-out logits."""
        if len(self.branch_widths) == 1 or not len(branch_logits):
            return
        weights = _get_candidate_mixes(branch_logits.device)
        losses = compute_loss(branch_logits @ weights.flatten(1)).mean(dim=0).view(weights.shape[1:])
        self.mix.copy_(weights[:, 0].index_select(1, losses.amin(dim=0).argmin()[None])[:, 0])


class Network(nn.Module):
    """Maps the trunk's features to the concatenated logits of all tasks, (B, sum of output widths)."""

    def __init__(self, tail: Tail | LowRankTail, output_widths: Sequence[int]) -> None:
        super().__init__()
        self.tail = tail
        self.heads: Any = nn.ModuleList(Head(tail.widths, width) for width in output_widths)

    def forward(self, *features: Tensor) -> Tensor:
        shared_features = self.tail(*features)
        return torch.cat([head.average_branches(head(shared_features)) for head in self.heads], dim=1)

    def merge_updates(self, half: bool) -> Network:
        """Return this network with a plain tail. With `half`, merged matrices are rounded to float16."""
        if not isinstance(self.tail, LowRankTail):
            return self
        merged = copy.deepcopy(self)
        merged.tail = self.tail.merge_updates()
        for head in merged.heads:
            head.pad_branches(merged.tail.widths)
        merged.load_weights(merged.copy_weights(half))
        return merged

    def split_parameters(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the parameters that train at the tail's learning rate, and those at the heads'."""
        head_parameters: list[Tensor] = [
            parameter
            for layer in self.modules()
            if isinstance(layer, Head | AttentionPooling)
            for parameter in layer.parameters()
        ]
        excluded = set(head_parameters)
        tail_parameters: list[Tensor] = [
            parameter
            for parameter in self.parameters()
            if parameter.requires_grad and parameter not in excluded
        ]
        return tail_parameters, head_parameters

    def copy_weights(self, half: bool = False) -> dict[str, Tensor]:
        """Copy the trainable layers' parameters and buffers to the CPU; with `half`, matrices as float16."""
        return {key: _copy_to_cpu(tensor, half) for key, tensor in self._get_trainable_state().items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load the result of `copy_weights`. A missing, unexpected or misshapen key raises `MtlError`."""
        check_state_dict(weights, self._get_trainable_state(), "Checkpoint")
        self.load_state_dict(self.state_dict() | dict(weights))

    def load_graph_weights(
        self, initializers: Mapping[str, Tensor], example_features: Sequence[Tensor]
    ) -> None:
        """Load the initializers of this network's ONNX graph, and switch to evaluation mode.

        The graph may add constants: names outside `tail` and `heads`, and tensors that are not in the state
        dict, such as non-persistent buffers. It may omit only aliases of tied weights, batch norm's counters,
        and tensors that the logits for `example_features` don't depend on, such as an auxiliary classifier's.
        Any other missing, unexpected or misshapen key raises `MtlError`.
        """
        state = self.state_dict(keep_vars=True)
        weights = {
            key: tensor for key, tensor in initializers.items() if key in state or not self._is_constant(key)
        }
        check_state_dict(weights, {key: state[key] for key in state if key in weights}, "ONNX graph")
        self.load_state_dict(weights, strict=False)  # The omitted keys are checked below.
        self.eval()

        loaded_tensors = {state[key] for key in weights}
        omitted = {
            key: tensor
            for key, tensor in state.items()
            if tensor not in loaded_tensors and not key.endswith(".num_batches_tracked")
        }
        if omitted and self._is_output_dependent(omitted, example_features):
            required = {
                key: tensor
                for key, tensor in omitted.items()
                if self._is_output_dependent({key: tensor}, example_features)
            }
            check_state_dict({}, required, "ONNX graph")

    def _get_trainable_state(self) -> dict[str, Tensor]:
        frozen_layers = {
            key.rpartition(".")[0]
            for key, parameter in self.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        state = self.state_dict()
        return {key: tensor for key, tensor in state.items() if key.rpartition(".")[0] not in frozen_layers}

    def _is_constant(self, initializer_name: str) -> bool:
        """Return whether a name that is not in the state dict is one that an exporter adds."""
        if not initializer_name.startswith(("tail.", "heads.")):
            return True
        path, _, attribute = initializer_name.rpartition(".")
        try:
            return isinstance(getattr(self.get_submodule(path), attribute), Tensor)
        except AttributeError:
            return False

    def _is_output_dependent(self, tensors: Mapping[str, Tensor], features: Sequence[Tensor]) -> bool:
        """Return whether NaN in these tensors reaches the logits. Integer tensors are assumed to be used."""
        if not all(tensor.is_floating_point() for tensor in tensors.values()):
            return True
        with torch.no_grad():
            replacements = {key: torch.full_like(tensor, torch.nan) for key, tensor in tensors.items()}
            logits = torch.func.functional_call(self, replacements, tuple(features), tie_weights=False)
        return bool(logits.isnan().any())


def check_state_dict(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: str) -> None:
    """Raise `MtlError` unless both have the same keys and shapes. `source` names `actual` in the message."""
    mismatches = []
    for key, tensor in expected.items():
        if key not in actual:
            mismatches.append(f"key {key} is missing; expected shape {tuple(tensor.shape)}")
        elif actual[key].shape != tensor.shape:
            mismatches.append(
                f"key {key} has shape {tuple(actual[key].shape)}; expected {tuple(tensor.shape)}"
            )
    mismatches += [
        f"key {key}, of shape {tuple(tensor.shape)}, is unexpected"
        for key, tensor in actual.items()
        if key not in expected
    ]
    if mismatches:
        total = f" In total, {len(mismatches)} keys don't match the network." if len(mismatches) > 1 else ""
        raise MtlError(f"{source} {mismatches[0]}.{total}")


def _get_candidate_mixes(device: torch.device) -> Tensor:
    """Return the (branches, inverse temperatures, candidates) factors, with inverse temperature 1 first."""
    mixes = np.array([[1 - weight, weight] for weight in _SECOND_BRANCH_WEIGHTS]).T
    return to_device((mixes[:, None] * np.array(_INVERSE_TEMPERATURES)[:, None]).astype(np.float32), device)


def _copy_to_cpu(tensor: Tensor, half: bool) -> Tensor:
    is_matrix = tensor.dim() > 1 and tensor.dtype == torch.float32
    dtype = torch.float16 if half and is_matrix and tensor.abs().max() < _MAX_FLOAT16 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True).contiguous()
