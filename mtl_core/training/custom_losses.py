"""Users' own losses, which see only the labeled rows of one trial, one task and one branch at a time."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.extensions.identity import list_parameters
from mtl_core.inference.task import Task


def find_loss(extensions: Sequence[Extension], task_name: str) -> Extension | None:
    """Return the loss that names the task, or else the one for all tasks."""
    matches = (extension for extension in extensions if extension.applies_to(task_name))
    return max(matches, key=lambda extension: bool(extension.record.tasks), default=None)


def create_losses(
    extensions: Sequence[Extension], tasks: Sequence[Task], device: torch.device
) -> dict[int, CustomLoss]:
    """Create one trial's losses, by the index of each task that doesn't use its default loss."""
    return {
        index: CustomLoss(extension, task, device)
        for index, task in enumerate(tasks)
        if (extension := find_loss(extensions, task.name))
    }


class CustomLoss:
    """One trial's copy of a user's loss for one task. It waits for the device, so it can't be captured."""

    def __init__(self, extension: Extension, task: Task, device: torch.device) -> None:
        self._extension, self._task = extension, task
        function = extension.create(**_convert_tensor_arguments(extension, device))
        if isinstance(function, nn.Module):
            if any(parameter.requires_grad for parameter in function.parameters()):
                raise ExtensionError(f"{extension} has trainable parameters, which wouldn't be optimized.")
            function = copy.deepcopy(function).to(device)
        self._function, self._unreduced_function = function, _disable_mean_reduction(function)
        # A multilabel head's outputs are offsets from each label's prior log odds.
        self._offsets = torch.tensor(task.constants if task.type_name == "set" else 0.0, device=device)

    def compute_row_losses(self, branch_logits: Tensor, targets: Tensor, row_weights: Tensor) -> Tensor:
        """Map (B, width, branches) logits to (B,) losses, summed over the branches. Weight 0 is unlabeled."""
        losses = branch_logits.sum(dim=(1, 2)) * 0  # It has a gradient even if no row is labeled.
        if not losses.isfinite().all():  # The trial has diverged, which is not the loss's error.
            return losses
        is_labeled = row_weights > 0
        weights = row_weights[is_labeled].unique()
        function, masks = self._function, [row_weights == weight for weight in weights]
        if len(weights) > 1 and self._unreduced_function:
            function, masks = self._unreduced_function, [is_labeled]
        # A mean over rows of equal weight stands for each of them.
        for rows in (mask.nonzero()[:, 0] for mask in masks):
            for logits in branch_logits[rows].unbind(2):
                outputs = logits[:, 0] if self._task.type_name == "number" else logits + self._offsets
                losses = losses.index_add(0, rows, self._call(function, outputs, targets[rows]).to(losses))
        return losses

    def _call(self, function: Callable[..., Any], outputs: Tensor, targets: Tensor) -> Tensor:
        with self._extension.translate_errors():
            losses = function(outputs, targets)
        if not isinstance(losses, Tensor) or (losses.dim() and len(losses) not in (1, len(outputs))):
            actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
            raise ExtensionError(
                f"{self._extension} returned {actual} for {self._task.name}; expected a scalar tensor, or "
                f"one of shape ({len(outputs)}, ...)."
            )
        if not losses.requires_grad:
            raise ExtensionError(f"{self._extension} returned a tensor that has no gradient for the outputs.")
        return (losses.flatten(1).mean(1) if losses.dim() > 1 else losses).expand(len(outputs))


def _convert_tensor_arguments(extension: Extension, device: torch.device) -> dict[str, Tensor]:
    """Convert YAML's lists for parameters that are annotated as tensors, such as class weights."""
    parameters = list_parameters(extension.target)
    with extension.translate_errors():
        return {
            name: torch.tensor(value, dtype=torch.float32, device=device)
            for name, value in extension.record.args.items()
            if isinstance(value, list) and name in parameters and "Tensor" in str(parameters[name].annotation)
        }


def _disable_mean_reduction(function: Any) -> Callable[..., Any] | None:
    """Return the loss with `reduction="none"`, if it follows PyTorch's convention and reduces to a mean."""
    if getattr(function, "reduction", None) == "mean":
        unreduced = copy.copy(function)
        unreduced.reduction = "none"
        return unreduced  # type: ignore[no-any-return]
    reduction = list_parameters(function).get("reduction")
    return partial(function, reduction="none") if reduction and reduction.default == "mean" else None
