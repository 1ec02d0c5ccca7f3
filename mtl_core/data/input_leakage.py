"""Refusal of a table input that gives a task away (target leakage), or that identifies its rows."""

import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.readers.task_specs import format_task_specs
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import NUMBER
from mtl_core.inference.task import Floats

_MAX_UNEXPLAINED_FRACTION = 0.02  # of the disagreement between random rows
_MIN_CHANCE_DISAGREEMENT = 10.0  # With less, a column may agree with a task by chance.
_MIN_PAIRED_FRACTION = 0.25  # of the rows, which must share their category with an earlier one
_MIN_IDENTIFIER_COUNT = 20


def reject_leaking_inputs(dataset: Dataset) -> None:
    """Raise if an input determines a task on the rows outside the test split, or has no repeated category."""
    if not dataset.items.inputs:
        return
    rows = np.setdiff1d(np.flatnonzero(dataset.splits != "test"), dataset.augmented_rows).astype(np.int64)
    items = dataset.items[rows]
    for name, cells in items.inputs.items():
        item_ids, is_number = items.item_ids, items.schema.input_types[name] == NUMBER
        counts = Counter(cell for _, cell in set(zip(item_ids, cells, strict=True)) if cell)
        if not is_number and len(counts) == counts.total() >= _MIN_IDENTIFIER_COUNT:
            raise _build_error(
                dataset, name, "has a different category in every item, so it can teach nothing"
            )
        for task, task_cells in zip(dataset.tasks, dataset.cells, strict=True):
            samples = dict.fromkeys(zip(item_ids, cells, (task_cells[row] for row in rows), strict=True))
            pairs = [(cell, label) for _, cell, label in samples if label]
            if is_target_determined(pairs, is_input_number=is_number, is_target_number=not task.labels):
                reason = f"determines {task.name}, so the scores would say nothing about predicting it"
                raise _build_error(dataset, name, reason)


def is_target_determined(
    pairs: Sequence[tuple[str, str]], *, is_input_number: bool, is_target_number: bool
) -> bool:
    """Return whether (input, target) pairs with equal or adjacent inputs almost always have the same target.

    The distance between two targets is 1 for different labels, and the difference in quantile for numbers.
    Along a numeric input, even a perfect predictor passes once through all targets, which isn't counted.
    """
    if not pairs:
        return False
    cells, labels = zip(*pairs, strict=True)
    inputs = np.array([float(cell or "inf") for cell in cells] if is_input_number else cells)
    targets = np.array(list(map(float, labels)) if is_target_number else labels)
    _, codes, counts = np.unique(targets, return_inverse=True, return_counts=True)
    quantiles = (counts.cumsum() - counts / 2) / len(codes)

    def compute_distances(order: Sequence[int]) -> Floats:
        first, second = np.array(list(pairwise(codes[order])), np.int64).reshape(-1, 2).T
        return np.abs(quantiles[first] - quantiles[second]) if is_target_number else (first != second) * 1.0

    shuffled = np.random.default_rng(0).permutation(len(codes))
    order = shuffled[np.argsort(inputs[shuffled], kind="stable")]
    is_compared = is_input_number | (inputs[order][1:] == inputs[order][:-1])
    minimum = compute_distances(np.argsort(codes).tolist()).sum() if is_input_number else 0.0
    actual = compute_distances(order.tolist())[is_compared].sum() - minimum
    chance = compute_distances(shuffled.tolist())[is_compared].sum() - minimum
    return bool(
        is_compared.sum() >= _MIN_PAIRED_FRACTION * len(codes)
        and chance >= _MIN_CHANCE_DISAGREEMENT
        and actual <= _MAX_UNEXPLAINED_FRACTION * chance
    )


def _build_error(dataset: Dataset, name: str, reason: str) -> MtlError:
    others = [":".join(pair) for pair in dataset.items.schema.input_types.items() if pair[0] != name]
    fix = f"with:\n  --inputs {shlex.quote(format_task_specs(others))}" if others else "without --inputs."
    return MtlError(f"The input {name!r} {reason}. Run the command again {fix}")
