"""Users' own metrics, called as scikit-learn's are: on one task's targets and its predictions."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.errors import MtlError
from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.extensions.identity import list_parameters
from mtl_core.inference.postprocessing import multiclass, multilabel, regression
from mtl_core.inference.task import Indices, Task
from mtl_core.tasks.base import LabeledOutputs

_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_RESERVED_NAME_PATTERN = re.compile(
    r"(balanced_)?accuracy|calibration_error|coverage|gain|loss|m[ai]cro_f1|mae|map|r2|score|skill"
)
_MIN_DRAWS, _MAX_DRAWS, _BOOTSTRAP_ROW_BUDGET = 200, 1000, 400_000
_MIN_DEFINED_FRACTION = 0.9  # of the draws; a draw may lack a class that the metric needs


@dataclass(frozen=True, kw_only=True)
class MetricEstimate:
    """A user's metric on one task and split."""

    name: str
    task: str
    split: str
    value: float
    interval: tuple[float, float] | None  # 95%, by a bootstrap of groups; None if that gives no spread


class CustomMetric:
    """A user's metric, bound to one task."""

    def __init__(self, extension: Extension, task: Task) -> None:
        self.name, self.task, self._extension = extension.name, task, extension
        if not _NAME_PATTERN.fullmatch(self.name) or _RESERVED_NAME_PATTERN.fullmatch(self.name):
            raise MtlError(
                f"{extension} can't be named {self.name!r}: that is a built-in metric, or has characters "
                "other than letters, digits and _ . -. Give it another `name`."
            )
        self._function = extension.create()
        parameters = list_parameters(self._function)
        self._takes_probabilities = bool(re.search("score|prob", "".join(list(parameters)[1:2])))
        labels = parameters.get("labels")
        if self._takes_probabilities and task.type_name == "label" and labels and labels.default is None:
            # A split may lack a class that has a column.
            self._function = partial(self._function, labels=np.arange(len(task.labels)))

    def compute(self, labeled: LabeledOutputs) -> float:
        return self._call(*self._prepare_arguments(labeled)[:2])

    def estimate(self, labeled: LabeledOutputs, groups: Indices, split: str) -> MetricEstimate:
        """Compute the metric and its interval. `groups` covers all rows that the model was run on."""
        targets, predictions, rows = self._prepare_arguments(labeled)
        value, interval = (
            self._call(targets, predictions),
            self._bootstrap(targets, predictions, groups[rows]),
        )
        if interval:
            interval = min(interval[0], value), max(interval[1], value)
        return MetricEstimate(
            name=self.name, task=self.task.name, split=split, value=value, interval=interval
        )

    def _bootstrap(
        self, targets: NDArray[Any], predictions: NDArray[Any], groups: Indices
    ) -> tuple[float, float] | None:
        group_indices = np.unique(groups, return_inverse=True)[1]
        if (group_count := int(group_indices.max(initial=0)) + 1) == 1:
            return None
        rng, values = np.random.default_rng(0), []
        draw_count = int(np.clip(_BOOTSTRAP_ROW_BUDGET // len(groups), _MIN_DRAWS, _MAX_DRAWS))
        for _ in range(draw_count):
            counts = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
            rows = np.arange(len(groups)).repeat(counts[group_indices])
            with suppress(ExtensionError), warnings.catch_warnings(action="ignore"):
                if math.isfinite(value := self._call(targets[rows], predictions[rows])):
                    values.append(value)
        if len(values) < _MIN_DEFINED_FRACTION * draw_count:
            return None
        low, high = np.quantile(values, [0.025, 0.975]).tolist()
        return (low, high) if low < high else None

    def _call(self, targets: NDArray[Any], predictions: NDArray[Any]) -> float:
        with self._extension.translate_errors():
            value = self._function(targets.copy(), predictions.copy())
        try:
            return float(value)
        except TypeError, ValueError:
            raise ExtensionError(
                f"{self._extension} returned {type(value).__name__} for {self.task.name}; expected a number."
            ) from None

    def _prepare_arguments(self, labeled: LabeledOutputs) -> tuple[NDArray[Any], NDArray[Any], Indices]:
        """Return the targets, the predictions or probabilities, and the rows that they belong to."""
        task, outputs, targets, rows = labeled.task, labeled.outputs, labeled.targets.values, labeled.rows
        if task.type_name == "number":
            return targets, regression.compute_predictions(task, outputs), rows
        if task.type_name == "set":
            values: NDArray[Any] = multilabel.compute_probabilities(task, outputs, labeled.calibration)
            if not self._takes_probabilities:
                values = multilabel.apply_thresholds(values, labeled.calibration).astype(np.int64)
            return targets[:, : len(task.labels)].astype(np.int64), values, rows
        if not self._takes_probabilities:
            return targets, outputs.argmax(axis=1), rows
        is_known = targets < len(task.labels)  # A label that never occurred in training has no column.
        values = multiclass.compute_probabilities(outputs[is_known], labeled.calibration)
        return targets[is_known], values[:, 1] if len(task.labels) == 2 else values, rows[is_known]


class CustomMetrics:
    """The user's metrics for all tasks. Those that only a stored run names are omitted."""

    def __init__(self, extensions: Sequence[Extension] = (), tasks: Sequence[Task] = ()) -> None:
        self._metrics_by_task = {
            task.name: {
                extension.name: CustomMetric(extension, task)
                for extension in extensions
                if extension.is_available and extension.applies_to(task.name)
            }
            for task in tasks
        }

    def list_metrics(self, task: Task) -> list[CustomMetric]:
        return list(self._metrics_by_task.get(task.name, {}).values())

    def compute_epoch_metrics(self, labeled_outputs: Sequence[LabeledOutputs]) -> dict[str, float]:
        """Return `val_<metric>/<task>` where that is finite, and their mean as `val_<metric>`."""
        values: dict[str, dict[str, float]] = defaultdict(dict)
        for labeled in labeled_outputs:
            for metric in self.list_metrics(labeled.task):
                if math.isfinite(value := metric.compute(labeled)):
                    values[f"val_{metric.name}"][f"val_{metric.name}/{labeled.task.name}"] = value
        means = {key: sum(by_task.values()) / len(by_task) for key, by_task in values.items()}
        return means | {key: value for by_task in values.values() for key, value in by_task.items()}

    def compute_selection_score(self, labeled: LabeledOutputs, name: str) -> float:
        """Compute the score that ranks a task, where `name` is a built-in metric or one of the user's."""
        if (metric := self._metrics_by_task.get(labeled.task.name, {}).get(name)) is None:
            return labeled.task_type.compute_selection_score(labeled, name)
        if not math.isfinite(value := metric.compute(labeled)):
            raise ExtensionError(
                f"score {name} is {value} for {labeled.task.name}; expected a finite number."
            )
        return value


NO_CUSTOM_METRICS = CustomMetrics()
