"""The statistical test of a subject: rows with equal values agree in label or appearance beyond chance.

Each anchor row is compared with a positive, which has its value, and with negatives, which have other
values. Under the null hypothesis the positive is exchangeable with the negatives, so its rank is uniform.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprints import Fingerprints
from mtl_core.inference.task import Floats, Indices, Mask

type RowKeys = NDArray[np.int64]  # one for each row; negative where the row has none

_MAX_PAIR_COUNT = 2000
_NEGATIVE_COUNT = 15
_MAX_P_VALUE = 0.002  # applies to a Chernoff bound, which is about 10 times the exact p-value
_MIN_EFFECT_SIZE = 0.2  # as a fraction of the excess rank that perfect agreement would have
_MIN_NUMERIC_AUC = 0.6  # A label that is a step function of a measurement reaches less.
_GRID_SIZE = 8


@dataclass(frozen=True, kw_only=True)
class RowSignals:
    """What rows can agree in. Every array has one element per row."""

    splits: RowKeys
    strata: RowKeys  # equal for rows with the same split and categorical labels
    labels: Sequence[RowKeys]  # per categorical task
    numbers: Sequence[Floats]  # per regression task; NaN where the target is missing
    appearance: Floats  # the output of `compute_appearance`


def compute_appearance(fingerprints: Fingerprints) -> Floats:
    """Compute (n, 2, d) descriptors: a color thumbnail, and its quantiles, which ignore the layout."""

    def downsample(planes: NDArray[np.uint8]) -> Floats:
        block_size = planes.shape[-1] // _GRID_SIZE
        blocks = planes.reshape(len(planes), -1, _GRID_SIZE, block_size, _GRID_SIZE, block_size)
        block_sums = blocks.sum(3, dtype=np.float32).sum(-1)
        return np.asarray(block_sums.reshape(len(planes), -1, _GRID_SIZE**2) / block_size**2)

    planes = np.concatenate([downsample(fingerprints["luma"]), 2 * downsample(fingerprints["chroma"])], 1)
    return np.stack([planes, np.sort(planes)], 1).reshape(len(planes), 2, -1).astype(np.float16)


def has_label_agreement(values: RowKeys, units: RowKeys, signals: RowSignals, *, is_numeric: bool) -> bool:
    """Return whether rows with equal `values`, in different `units`, agree in the labels of some task.

    Only rows of one split are paired, because a running index restarts in each. With `is_numeric`, `values`
    are ranks of numbers, and the negatives have adjacent ranks: an id differs from those, unlike an age.
    """
    tasks = [(labels, labels >= 0, np.not_equal) for labels in signals.labels]
    regressions = [(numbers, ~np.isnan(numbers), np.subtract) for numbers in signals.numbers]
    for targets, is_labeled, compute_difference in (*tasks, *regressions):
        labeled_values = np.where(is_labeled, values, -1)
        anchors, others = _sample_comparisons(
            labeled_values, units, signals.splits, signals.splits, is_numeric=is_numeric
        )
        distances = abs(compute_difference(targets[anchors, None], targets[others]))
        if _is_positive_nearer(distances, others >= 0, is_numeric=is_numeric):
            return True
    return False


def has_appearance_agreement(
    values: RowKeys, units: RowKeys, signals: RowSignals, *, is_numeric: bool
) -> bool:
    """Return whether rows with equal `values` look more alike than other rows with the same labels do."""
    anchors, others = _sample_comparisons(
        values, units, np.zeros_like(values), signals.strata, is_numeric=is_numeric
    )
    differences = signals.appearance[others].astype(np.float32) - signals.appearance[anchors, None]
    distances = abs(differences).sum(-1)
    return any(
        _is_positive_nearer(descriptor_distances, others >= 0, is_numeric=is_numeric)
        for descriptor_distances in np.moveaxis(distances, -1, 0)
    )


def _sample_comparisons(
    values: RowKeys, units: RowKeys, scopes: RowKeys, strata: RowKeys, *, is_numeric: bool
) -> tuple[Indices, Indices]:
    """Return anchor rows, and for each its positive followed by its distinct negatives, padded with -1.

    A pair lies in one of `scopes`, and the negatives in the positive's stratum. Each unit contributes one
    row per value, since its rows are known to agree.
    """
    generator = np.random.default_rng(0)
    rows = generator.permutation(np.flatnonzero(values >= 0))
    pair_keys = values * (scopes.max(initial=0) + 1) + scopes
    rows = rows[np.sort(np.unique(pair_keys[rows] * (units.max() + 1) + units[rows], return_index=True)[1])]
    rows = rows[pair_keys[rows].argsort(kind="stable")]
    pair_starts = np.flatnonzero(pair_keys[rows[:-1]] == pair_keys[rows[1:]])
    # Values that never repeat may be another population, such as photos among video frames.
    pool = rows[np.union1d(pair_starts, pair_starts + 1)]
    pair_starts = generator.permutation(pair_starts)[:_MAX_PAIR_COUNT]
    anchors, positives = rows[pair_starts], rows[pair_starts + 1]

    # In the sorted pool, the negatives are those in [start, end) and outside [equal_start, equal_end).
    stride = values.max(initial=0) + 2
    keys = strata * stride + values
    pool = pool[keys[pool].argsort(kind="stable")]
    pool_keys, positive_keys = keys[pool], keys[positives]
    equal_starts, equal_ends = np.searchsorted(pool_keys, [positive_keys, positive_keys + 1])
    starts, ends = np.searchsorted(pool_keys, [strata[positives] * stride, (strata[positives] + 1) * stride])
    if is_numeric:
        previous_keys, next_keys = pool_keys.take([equal_starts - 1, equal_ends], mode="clip")
        starts = np.maximum(starts, np.searchsorted(pool_keys, previous_keys))
        ends = np.minimum(ends, np.searchsorted(pool_keys, next_keys + 1))
    equal_counts = equal_ends - equal_starts
    negative_counts = ends - starts - equal_counts
    # Systematic sampling, without replacement: a repeated negative would not be exchangeable.
    sample_sizes = np.clip(negative_counts, 1, _NEGATIVE_COUNT)[:, None]
    positions = np.arange(_NEGATIVE_COUNT) + generator.random((len(anchors), 1))
    offsets = (positions * negative_counts[:, None] / sample_sizes).astype(np.intp)
    indices = starts[:, None] + offsets
    indices += (indices >= equal_starts[:, None]) * equal_counts[:, None]
    negatives = np.where(positions < sample_sizes, pool.take(indices, mode="clip"), -1)
    has_negatives = negative_counts > 0
    return anchors[has_negatives], np.column_stack([positives, negatives])[has_negatives]


def _is_positive_nearer(distances: Floats, is_valid: Mask, *, is_numeric: bool) -> bool:
    """Return whether column 0 of `distances` is significantly, and substantially, below the other columns."""
    distances = distances.astype(np.float32)
    # Centered midranks in [-1, 1]; higher is nearer.
    valid_counts = is_valid.sum(1, keepdims=True)
    comparisons = np.sign(distances[:, None, :] - distances[:, :, None])
    ranks = np.sum(comparisons, -1, where=is_valid[:, None, :]) / (valid_counts - 1)
    rank_sum = ranks[:, 0].sum()
    max_rank_sum = (((distances > 0) & is_valid)[:, 1:] / (valid_counts - 1)).sum()
    min_rank_sum = (2 * _MIN_NUMERIC_AUC - 1) * len(ranks) if is_numeric else _MIN_EFFECT_SIZE * max_rank_sum
    if rank_sum <= min_rank_sum:
        return False
    log_p_value = min(
        np.log(np.exp(tilt * ranks).mean(1, where=is_valid)).sum() - tilt * rank_sum
        for tilt in np.geomspace(0.1, 30, 16)
    )
    return bool(log_p_value < np.log(_MAX_P_VALUE))
