"""The `weight.<task>` dimensions of a search. Each value is that task's fraction of the total loss weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mtl_core.errors import MtlError
from mtl_core.settings.loading import suggest_closest_match
from mtl_core.settings.types import SearchRange
from mtl_core.statistics.factors import WEIGHT_PREFIX

_DECIMALS = 12  # so that the rest of 0.7 is logged as 0.3


def validate_weight_dimensions(
    ranges: Mapping[str, SearchRange | list[Any]], task_names: Sequence[str]
) -> dict[str, SearchRange | list[float]]:
    """Return the weight dimensions in `ranges`, by task name."""
    dimensions: dict[str, SearchRange | list[float]] = {}
    max_total, keys = 0.0, [WEIGHT_PREFIX + name for name in task_names]
    for key, dimension in ranges.items():
        if not key.startswith(WEIGHT_PREFIX):
            continue
        if key not in keys:
            raise MtlError(
                f"search can't vary {key!r}, which names no task. {suggest_closest_match(key, keys)}"
            )
        values = dimension if isinstance(dimension, list) else [dimension.low, dimension.high]
        fractions = [_parse_fraction(key, value) for value in values]
        dimensions[key.removeprefix(WEIGHT_PREFIX)] = fractions if isinstance(dimension, list) else dimension
        max_total += max(fractions)
    if len(dimensions) == len(task_names):
        raise MtlError(
            f"search lists every task's weight, but they must sum to 1. Omit {keys[-1]}, which gets the rest."
        )
    if round(max_total, _DECIMALS) > 1:
        raise MtlError(f"The weights in search sum to as much as {max_total:g}; expected at most 1.")
    return dimensions


def divide_remaining_weight(
    fractions: Mapping[str, float], proportions: Mapping[str, float]
) -> dict[str, float]:
    """Return each task's weight: its fraction, or else a part of the rest that follows `proportions`."""
    others = {task: value for task, value in proportions.items() if task not in fractions}
    if not any(others.values()):
        others = dict.fromkeys(others, 1.0)
    rest, total = max(round(1 - sum(fractions.values()), _DECIMALS), 0.0), sum(others.values())
    return {
        task: fractions[task] if task in fractions else rest * others[task] / total for task in proportions
    }


def _parse_fraction(key: str, value: Any) -> float:
    try:
        fraction = float(value)
    except TypeError, ValueError:
        fraction = math.nan
    if not 0 <= fraction <= 1:
        raise MtlError(
            f"search gives {key} the value {value!r}; expected a fraction of the total, from 0 to 1."
        )
    return fraction
