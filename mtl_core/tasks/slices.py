"""Scores for each value of a column, such as a site or a camera."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices
from mtl_core.runtime.text_normalization import get_natural_sort_key
from mtl_core.tasks.base import Scores, Targets
from mtl_core.tasks.scoring import align_outputs, score_tasks

MAX_SLICES = 50
MISSING_SLICE, OTHER_SLICE = "(missing)", "(other)"

_BIN_COUNT = 5


@dataclass(frozen=True)
class SliceColumn:
    name: str
    values: Sequence[tuple[str, ...]]  # for each scored row: none if it is missing, several for a set of tags


@dataclass(frozen=True, kw_only=True)
class Slices:
    """The scores for each value of the column that `slice_by` names."""

    column: str
    scores: dict[str, Scores]  # by value, then by task


def score_slices(
    column: SliceColumn, decoder: Decoder, logits: Floats, targets: Sequence[Targets], groups: Indices
) -> Slices:
    """Score each slice that has a label. `logits`, `targets` and `groups` have the rows of `column`."""
    scores = {
        value: score_tasks(
            align_outputs(decoder, logits[rows], [task_targets[rows] for task_targets in targets]),
            groups[rows],
        )
        for value, rows in assign_slices(column.values).items()
    }
    return Slices(column=column.name, scores={value: scores[value] for value in scores if scores[value]})


def assign_slices(values: Sequence[tuple[str, ...]]) -> dict[str, Indices]:
    """Return the rows of each value, in natural order, and then the rows that have none.

    Beyond `MAX_SLICES` values, numbers are binned by quantile, and the rarest of other values are pooled.
    """
    rows_by_value: dict[str, list[int]] = defaultdict(list)
    for row, row_values in enumerate(values):
        for value in row_values:
            rows_by_value[value].append(row)
    slices = {value: rows_by_value[value] for value in sorted(rows_by_value, key=get_natural_sort_key)}
    if len(slices) > MAX_SLICES:
        slices = _merge_into_ranges(slices) or _pool_rare_values(slices)
    if missing_rows := [row for row, row_values in enumerate(values) if not row_values]:
        slices[MISSING_SLICE] = [*slices.pop(MISSING_SLICE, []), *missing_rows]
    return {value: np.unique(rows) for value, rows in slices.items()}


def build_slice_metrics(prefix: str, slices: Slices | None) -> dict[str, float]:
    """Return each task's primary metric in each slice, as `<prefix>_slice_<metric>/<task>.<value>`."""
    metrics = {}
    for value, scores in slices.scores.items() if slices else ():
        for task_name, task_scores in scores.items():
            metric, score = next(iter(task_scores.to_metrics().items()))
            metrics[f"{prefix}_slice_{metric}/{task_name}.{value}"] = score
    return metrics


def _merge_into_ranges(slices: dict[str, list[int]]) -> dict[str, list[int]] | None:
    """Merge the slices into ranges of about equal size. Return None unless every value is a number."""
    numbers = None
    with suppress(ValueError):
        numbers = {value: float(value) for value in slices}
    if numbers is None or not np.isfinite(list(numbers.values())).all():
        return None
    row_count, preceding_count = sum(map(len, slices.values())), 0
    values_by_bin = defaultdict(list)
    for value in sorted(numbers, key=numbers.__getitem__):
        values_by_bin[_BIN_COUNT * preceding_count // row_count].append(value)
        preceding_count += len(slices[value])
    return {
        " to ".join(dict.fromkeys([values[0], values[-1]])): [
            row for value in values for row in slices[value]
        ]
        for values in values_by_bin.values()
    }


def _pool_rare_values(slices: dict[str, list[int]]) -> dict[str, list[int]]:
    by_size = sorted(slices, key=lambda value: -len(slices[value]))
    frequent = set(by_size[: MAX_SLICES - 1]) - {OTHER_SLICE}
    other_rows = [row for value, rows in slices.items() if value not in frequent for row in rows]
    return {value: rows for value, rows in slices.items() if value in frequent} | {OTHER_SLICE: other_rows}
