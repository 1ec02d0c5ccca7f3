"""The optimizer, its stored state and its learning rate schedule."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mtl_core.models.depths import DEPTHS
from mtl_core.models.network import Network, check_state_dict
from mtl_core.settings.resolved import TrainingConfig

_WARMUP_FRACTION = 0.15
_LOSS_WEIGHTING_LR = 0.025  # Learned loss weights must change by order 1 within a few hundred steps.


def create_optimizer(network: Network, weighting: nn.Module, config: TrainingConfig) -> torch.optim.Optimizer:
    """Create an optimizer with parameter groups for the tail, the heads and the loss weighting, in order."""
    tail_parameters, head_parameters = network.split_parameters()
    groups = [
        {"params": tail_parameters, "peak_lr": config.lr},
        {"params": head_parameters, "peak_lr": config.lr * config.head_lr_factor},
        {"params": list(weighting.parameters()), "peak_lr": _LOSS_WEIGHTING_LR, "weight_decay": 0.0},
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, weight_decay=config.weight_decay)
    betas = config.momentum, DEPTHS[config.trunk.depth].adam_beta2
    return torch.optim.AdamW(groups, betas=betas, weight_decay=config.weight_decay, fused=True)


def set_learning_rates(
    optimizer: torch.optim.Optimizer, config: TrainingConfig, elapsed_epochs: float
) -> None:
    """Set the scheduled learning rates. The schedule is stateless, so resuming has nothing to restore."""
    fraction = elapsed_epochs / config.epochs
    if config.schedule == "constant":
        factor = 1.0
    elif config.schedule == "step":
        factor = 0.1 ** (elapsed_epochs // config.step_epochs)
    elif fraction < _WARMUP_FRACTION:
        factor = 0.04 + 0.96 * math.sin(math.pi / 2 * fraction / _WARMUP_FRACTION) ** 2
    else:
        factor = math.cos(math.pi / 2 * (fraction - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)) ** 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor


def flatten_optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's state on the CPU, with keys of the form `<parameter index>.<name>`."""
    return {
        f"{index}.{name}": tensor.cpu()
        for index, parameter_state in optimizer.state_dict()["state"].items()
        for name, tensor in parameter_state.items()
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, flat_state: Mapping[str, Tensor]) -> None:
    """Load the result of `flatten_optimizer_state`, after checking its keys and shapes.

    A parameter that has never had a gradient has no state. Any other must have all of its entries.
    """
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stored_indices = {key.partition(".")[0] for key in flat_state}
    expected: dict[int, dict[str, Tensor]] = {
        index: (
            {"momentum_buffer": parameter}
            if isinstance(optimizer, torch.optim.SGD)
            else {"step": torch.zeros(()), "exp_avg": parameter, "exp_avg_sq": parameter}
        )
        for index, parameter in enumerate(parameters)
        if str(index) in stored_indices
    }
    flat_expected = {
        f"{index}.{name}": expected[index][name] for index in expected for name in expected[index]
    }
    check_state_dict(flat_state, flat_expected, "Optimizer state")
    state = {index: {name: flat_state[f"{index}.{name}"] for name in expected[index]} for index in expected}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
