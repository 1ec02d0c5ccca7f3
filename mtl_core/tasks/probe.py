"""The interface between a task type and the kernel ridge probe that `mtl check` and `mtl select` fit."""

from abc import ABC, abstractmethod
from typing import Any

from numpy.typing import NDArray

from mtl_core.inference.task import Floats, Task


class ProbeHead(ABC):
    """Encodes a task for least squares, and interprets the probe's (rows, width) `scores`."""

    @abstractmethod
    def encode_targets(self, task: Task, values: NDArray[Any]) -> Floats:
        """Convert the `Targets.values` of labeled rows to (rows, width) regression targets."""

    @abstractmethod
    def compute_outputs(self, task: Task, scores: Floats) -> Floats:
        """Convert `scores` to the outputs of a network's head, on which the task's metrics are defined."""

    @abstractmethod
    def compute_uncertainty(self, scores: Floats) -> Floats:
        """Compute the (rows,) uncertainty of the predictions: 1 at a decision boundary, 0 far from any."""

    @abstractmethod
    def predict_cells(self, task: Task, scores: Floats) -> list[str]:
        """Return each row's prediction as a canonical cell."""
