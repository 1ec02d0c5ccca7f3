"""Multi-task loss weighting: combining the tasks' losses into one gradient for the shared tail."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.models.network import Network
from mtl_core.training.reproducibility import use_global_seed

# The TorchJD class and its constructor arguments, by the value of the `weighting` setting.
_AGGREGATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "upgrad": ("UPGrad", {}),
    "pcgrad": ("PCGrad", {}),
    "cagrad": ("CAGrad", {"c": 0.5}),
    "mgda": ("MGDA", {}),
    "dualproj": ("DualProj", {}),
    "aligned_mtl": ("AlignedMTL", {}),
    "imtl_g": ("IMTLG", {}),
    "config": ("ConFIG", {}),
    "graddrop": ("GradDrop", {}),
    "fairgrad": ("FairGrad", {"alpha": 1.0}),
    "gradvac": ("GradVac", {}),
    "nash_mtl": ("NashMTL", {}),
}


class FixedWeighting(nn.Module):
    """The weighted sum of the task losses, and the base class of the other methods."""

    loss_weights: Tensor
    is_capturable = True  # whether a CUDA graph can hold the backward pass

    def __init__(self, loss_weights: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("loss_weights", torch.tensor(loss_weights), persistent=False)

    def start_epoch(self, rng: np.random.Generator) -> None:
        """Reset any per-epoch state."""

    def forward(self, losses: Tensor, label_fractions: Tensor) -> Tensor:
        """Return the (tasks,) weighted losses of one micro-batch.

        `losses` are its terms of the batch's mean losses, and `label_fractions` are its fractions of the
        batch's labeled rows.
        """
        return self.loss_weights * losses

    def finish_batch(self, network: Network) -> None:
        """Finalize the gradients, after the last micro-batch and before the optimizer step."""


class UncertaintyWeighting(FixedWeighting):
    """Scales each task's loss by a learned log variance (Kendall, Gal and Cipolla, 2018)."""

    def __init__(self, loss_weights: Sequence[float]) -> None:
        super().__init__(loss_weights)
        self.log_variances = nn.Parameter(torch.zeros(len(loss_weights)))  # The name is a resume state key.

    @override
    def forward(self, losses: Tensor, label_fractions: Tensor) -> Tensor:
        scaled_losses = losses * torch.exp(-self.log_variances) + label_fractions * self.log_variances / 2
        return super().forward(scaled_losses, label_fractions)


class GradientAggregation(FixedWeighting):
    """Combines the tasks' gradients for the tail with a TorchJD aggregator. A head gets its task's only."""

    is_capturable = False

    def __init__(self, loss_weights: Sequence[float], method: str) -> None:
        super().__init__(loss_weights)
        self.method = method
        self._gradients: dict[int, Tensor] = {}  # by task index: the rows of the batch's Jacobian

    @override
    def start_epoch(self, rng: np.random.Generator) -> None:
        from torchjd import aggregation

        # Some aggregators have state that can't be stored. Creating one per epoch keeps resuming exact.
        class_name, options = _AGGREGATORS[self.method]
        task_count_option = {"n_tasks": len(self.loss_weights)} if self.method == "nash_mtl" else {}
        self._aggregator = getattr(aggregation, class_name)(**options, **task_count_option)
        self._rng = rng.spawn(1)[0]

    def collect_task_gradient(self, task_index: int, network: Network) -> None:
        """Move the tail's gradient, which one task's backward pass has left, into the Jacobian."""
        gradient = torch.cat(
            [
                (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).flatten()
                for parameter in _list_trainable_parameters(network.tail)
            ]
        )
        self._gradients[task_index] = gradient.add_(self._gradients.get(task_index, 0))
        network.tail.zero_grad()

    @override
    def finish_batch(self, network: Network) -> None:
        jacobian, self._gradients = torch.stack(list(self._gradients.values())), {}
        # Some aggregators sample from the global generator, and their solvers warn about their accuracy.
        seed = int(self._rng.integers(2**32))
        with use_global_seed(seed, self.loss_weights.device), warnings.catch_warnings(action="ignore"):
            # A solver may raise on NaN, which would also end the other trials of the batch.
            gradient = self._aggregator(jacobian) if jacobian.isfinite().all() else jacobian.sum(dim=0)
        parameters = _list_trainable_parameters(network.tail)
        parts = gradient.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(part.view(parameter.shape))


def backpropagate(
    weightings: Sequence[FixedWeighting], networks: Sequence[Network], losses: Tensor, label_fractions: Tensor
) -> None:
    """Accumulate each trial's gradients from the (trials, tasks) `losses`. All weightings have one class."""
    pairs = zip(weightings, losses, strict=True)
    weighted = torch.stack([weighting(trial_losses, label_fractions) for weighting, trial_losses in pairs])
    aggregations = [weighting for weighting in weightings if isinstance(weighting, GradientAggregation)]
    if not aggregations:
        torch.autograd.backward(weighted.sum())
        return
    for task_index, task_loss in enumerate(weighted.sum(dim=0)):
        torch.autograd.backward(task_loss, retain_graph=True)
        for aggregation, network in zip(aggregations, networks, strict=True):
            aggregation.collect_task_gradient(task_index, network)


def check_weighting(method: str) -> None:
    """Raise `MtlError` if the method requires TorchJD, and that is not installed."""
    if method in _AGGREGATORS and importlib.util.find_spec("torchjd") is None:
        raise MtlError(f'weighting {method} requires TorchJD. Install it with: pip install "torchjd[full]"')


def create_weighting(method: str, loss_weights: Sequence[float]) -> FixedWeighting:
    """Create the weighting for `method`. A single task always uses the fixed one."""
    if method == "fixed" or len(loss_weights) == 1:
        return FixedWeighting(loss_weights)
    if method == "uncertainty":
        return UncertaintyWeighting(loss_weights)
    return GradientAggregation(loss_weights, method)


def _list_trainable_parameters(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
