"""The definition of a task, and the array types of the package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Indices = NDArray[np.int64]
type Mask = NDArray[np.bool_]

# Parameters that a task type fits on held-out rows, as JSON values. Empty means uncalibrated.
type Calibration = Mapping[str, Any]


@dataclass(frozen=True)
class Task:
    """One target that a model predicts for each image."""

    name: str
    labels: tuple[str, ...]
    type_name: str = "label"  # a key of `POSTPROCESSORS`: label, set or number
    constants: tuple[float, ...] = ()  # statistics of the training targets, defined by the task type

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "labels": list(self.labels),
            "kind": self.type_name,
            "constants": list(self.constants),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["name"], tuple(stored["labels"]), stored["kind"], tuple(stored["constants"]))


def make_unique_name(name: str, tasks: tuple[Task, ...]) -> str:
    """Append underscores to a column name until no task has it, so that each task keeps its name."""
    while any(task.name == name for task in tasks):
        name += "_"
    return name
