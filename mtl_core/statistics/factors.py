"""A searched setting as columns of a design matrix."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, override

import numpy as np

from mtl_core.inference.task import Floats

WEIGHT_PREFIX = "weight."  # of the parameter that holds a task's loss weight

_MAX_NUMERIC_LEVELS = 5  # A number with more distinct values is continuous.
_MIN_WEIGHT = 1e-3  # keeps the logarithm of a weight of 0 finite
_COMPARED_QUANTILES = (0.1, 0.9)  # The fit is least certain at the extremes.
_GRID_SIZE = 21


class Factor(ABC):
    values: Sequence[Any]  # by trial
    levels: Sequence[Any]  # the values that are compared, in order
    grid: Sequence[Any]  # the values at which a chart shows the fit

    @abstractmethod
    def encode(self, values: Sequence[Any]) -> Floats:
        """Return the (values, columns) block of the design matrix."""

    @cached_property
    def columns(self) -> Floats:
        return self.encode(self.values)

    @cached_property
    def grid_columns(self) -> Floats:
        return self.encode(self.grid)


class _CategoricalFactor(Factor):
    """A fixed effect for each value."""

    def __init__(self, values: Sequence[Any], levels: Sequence[Any]) -> None:
        self.values, self.levels, self.grid = values, levels, levels

    @override
    def encode(self, values: Sequence[Any]) -> Floats:
        return np.array([[value == level for level in self.levels] for value in values], float)


class _ContinuousFactor(Factor):
    """A parabola in the logit of a loss weight, in the logarithm of a positive number, or else in the number.

    Its low, middle and high values are compared, so an optimum inside the range is an effect too.
    """

    def __init__(self, values: Sequence[float], is_loss_weight: bool) -> None:
        self.values, self._is_loss_weight, self._is_positive = values, is_loss_weight, min(values) > 0
        coordinates = self._transform(values)
        self._center, self._scale = coordinates.mean(), np.ptp(coordinates) or 1.0
        low, high = np.quantile(coordinates, _COMPARED_QUANTILES)
        if low == high:
            low, high = coordinates.min(), coordinates.max()
        self.levels = self._invert(np.linspace(low, high, 3)).tolist()
        self.grid = self._invert(np.linspace(coordinates.min(), coordinates.max(), _GRID_SIZE)).tolist()

    @override
    def encode(self, values: Sequence[float]) -> Floats:
        coordinates = (self._transform(values) - self._center) / self._scale
        return np.column_stack([coordinates, coordinates**2])

    def _transform(self, values: Sequence[float]) -> Floats:
        if self._is_loss_weight:
            weights = np.clip(values, _MIN_WEIGHT, 1 - _MIN_WEIGHT)
            return np.asarray(np.log(weights / (1 - weights)))
        return np.log(values) if self._is_positive else np.array(values, float)

    def _invert(self, coordinates: Floats) -> Floats:
        if self._is_loss_weight:
            return np.asarray(1 / (1 + np.exp(-coordinates)))
        return np.exp(coordinates) if self._is_positive else coordinates


def encode_factor(name: str, values: Sequence[Any]) -> Factor:
    """Encode the setting `name`. It is categorical if it isn't a number, or has a few values that recur."""
    values = [float(f"{value:.9g}") if isinstance(value, float) else value for value in values]
    levels = list({repr(value): value for value in values}.values())
    if not all(isinstance(value, int | float) and not isinstance(value, bool) for value in levels):
        return _CategoricalFactor(values, sorted(levels, key=str))
    if len(levels) <= max(min(_MAX_NUMERIC_LEVELS, len(values) // 2), 2):
        return _CategoricalFactor(values, sorted(levels))
    return _ContinuousFactor(values, is_loss_weight=name.startswith(WEIGHT_PREFIX))


def encode_weight_ratios(weights: Sequence[Sequence[float]]) -> Floats:
    """Return the (trials, tasks - 1) log ratios of the (tasks, trials) loss `weights` to the first task's."""
    log_weights = np.log(np.maximum(weights, _MIN_WEIGHT)).T
    return np.asarray(log_weights[:, 1:] - log_weights[:, :1])
