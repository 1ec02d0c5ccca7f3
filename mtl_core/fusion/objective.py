"""A task's own training loss as the objective of a small model, and its minimization."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import scipy  # Loads its subpackages on first use.
import torch
from torch import Tensor

from mtl_core.inference.postprocessing import get_postprocessor
from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.tasks import Targets, get_task_type

_MAX_ITERATIONS = 60


@dataclass(frozen=True)
class TaskObjective:
    """The labeled samples of one task."""

    task: Task
    targets: Targets
    is_balanced: bool  # whether rare labels count as much as frequent ones, as they did for the network

    def __len__(self) -> int:
        return len(self.targets.values)

    def __getitem__(self, indices: Indices) -> Self:
        return type(self)(self.task, self.targets[indices], self.is_balanced)

    @property
    def width(self) -> int:
        return get_postprocessor(self.task).get_output_width(self.task)

    @cached_property
    def sample_weights(self) -> Floats:
        """The (samples,) weights, with mean 1."""
        if not (self.is_balanced and len(self)):
            return np.ones(len(self))
        return get_task_type(self.task).compute_balancing_weights(self.targets.values)

    @cached_property
    def least_squares_targets(self) -> Floats:
        """The (samples, width) targets of a least squares fit."""
        probe_head = get_task_type(self.task).probe_head
        return probe_head.encode_targets(self.task, self.targets.values).astype(np.float64)

    def compute_losses(self, logits: Tensor) -> Tensor:
        """Return the weighted (samples, models) losses of (samples, width, models) `logits`.

        Label smoothing of 1 / (samples + 2) keeps the minimum finite if the classes are separable.
        """
        losses = get_task_type(self.task).compute_loss(self.task, logits, self._values, 1 / (len(self) + 2))
        return losses * torch.from_numpy(self.sample_weights)[:, None]

    @cached_property
    def _values(self) -> Tensor:
        values = torch.tensor(get_task_type(self.task).encode_targets(self.task, self.targets.values))
        return values.double() if values.is_floating_point() else values


def minimize(
    compute_objective: Callable[[Tensor], Tensor], initial: Floats, lower_bounds: Floats | None = None
) -> Floats:
    """Minimize a function of one float64 tensor with L-BFGS-B, starting from `initial`."""

    def evaluate(flat: Floats) -> tuple[float, Floats]:
        parameters = torch.tensor(flat.reshape(initial.shape), requires_grad=True)
        with torch.enable_grad():
            value = compute_objective(parameters)
            (gradient,) = torch.autograd.grad(value, parameters)
        return value.item(), gradient.numpy().ravel()

    bounds = None if lower_bounds is None else scipy.optimize.Bounds(lower_bounds.ravel(), np.inf)
    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-6}
    result = scipy.optimize.minimize(
        evaluate, initial.ravel(), jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return np.asarray(result.x.reshape(initial.shape))
