"""Postprocessing for each task type: from a task's raw outputs to its prediction columns."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ..task import Calibration, Floats, Task
from . import multiclass, multilabel, regression


class Postprocessor(Protocol):
    """The functions that each module of this package defines."""

    def get_output_width(self, task: Task) -> int:
        """Return the number of network outputs for `task`."""
        ...

    def build_columns(
        self, task: Task, outputs: Floats, calibration: Calibration, top_k: int, probabilities: bool
    ) -> dict[str, Any]:
        """Return the task's columns by name suffix. The predictions have the suffix ""."""
        ...


# The keys are stored in models and runs, and are what `--tasks column:TYPE` accepts.
POSTPROCESSORS: Mapping[str, Postprocessor] = {"label": multiclass, "number": regression, "set": multilabel}


def get_postprocessor(task: Task) -> Postprocessor:
    return POSTPROCESSORS[task.type_name]


def get_confidences(columns: Mapping[str, Any]) -> Floats:
    """Return the scores that rank predictions for review: all zero for a task type without a confidence."""
    return np.asarray(columns.get("confidence", np.zeros(len(columns[""]))), np.float64)
