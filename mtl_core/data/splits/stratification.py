"""Seeded, grouped, iterative stratification.

Strata are processed from the rarest to the most frequent. Each takes its held-out quota from its groups, in
the order of a hash of their images. So the result doesn't depend on the order of the rows, and new rows move
few existing ones. A row may be in several strata.
"""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.dataset import SplitNames
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.text_normalization import normalize_text

HOLDOUT_FRACTION = 0.15  # for each held-out split
MAX_HOLDOUT_SIZE = 5_000  # A 95% interval on this many rows is within 1.4 points. More only slow each epoch.

_MAX_OVERSIZE_RATIO = 7 / 6  # 35% held out in total, for a target of 30%
_SMALL_STRATUM_SIZE = 40  # A larger stratum gets a row in each split by chance alone.
_TRAIN, _SECOND_HOLDOUT = 0, 2  # split indices
_MAX_SPLIT_COUNT = 3

type ColumnStrata = Sequence[tuple[str, ...]]  # for each row, the names of its strata in one column


def compute_holdout_size(row_count: int) -> float:
    """Compute the target number of rows in each held-out split."""
    return min(HOLDOUT_FRACTION * row_count, MAX_HOLDOUT_SIZE)


def stratify_groups(
    strata: Sequence[ColumnStrata],
    digests: Sequence[str],
    groups: NDArray[np.int64],
    holdout_splits: Sequence[str],
    seed: int,
    fixed_splits: SplitNames | None = None,
    is_excluded_from_test: Mask | None = None,
) -> SplitNames:
    """Assign each row to "train" or to one of up to two `holdout_splits`, and never divide a group.

    Every stratum keeps a training row, so a held-out split may be empty. A row keeps its entry in
    `fixed_splits`, unless that is "". A row that `is_excluded_from_test` is not drawn for the second
    held-out split. Both arrays must be constant within each group.
    """
    groups = rank_groups_by_seeded_hash(groups, digests, seed)
    split_names, table = ["train", *holdout_splits], _StrataTable.from_columns(strata)
    allocator = _GroupAllocator(groups, table)
    if fixed_splits is not None:
        for split, split_name in enumerate(split_names):
            allocator.pin_groups(np.unique(groups[fixed_splits == split_name]), split)
    if is_excluded_from_test is not None:
        allocator.exclude_groups(groups[is_excluded_from_test], _SECOND_HOLDOUT)

    name_hashes = [zlib.crc32(ascii(normalize_text(name)).encode()) for name in table.names]
    random_bits = _hash_splitmix64(np.array(name_hashes, np.uint64), seed)
    holdout_indices = range(1, len(split_names))
    for stratum in np.lexsort((random_bits, np.array(table.sort_keys))).tolist():
        allocator.allocate_stratum(stratum, holdout_indices, int(random_bits[stratum]))
    for split in holdout_indices:
        allocator.shrink_oversized_split(split)
        allocator.fill_undersized_split(split)
    return np.asarray(np.array(split_names)[allocator.group_splits[groups]], np.str_)


@dataclass
class _StrataTable:
    """The strata of all columns, numbered consecutively."""

    # One entry for each membership of a row in a stratum.
    member_rows: list[int] = field(default_factory=list)
    member_strata: list[int] = field(default_factory=list)
    # One entry for each stratum.
    names: list[str] = field(default_factory=list)
    holdout_fractions: list[float] = field(default_factory=list)
    sort_keys: list[int] = field(default_factory=list)  # the lowest is allocated first

    @classmethod
    def from_columns(cls, strata: Sequence[ColumnStrata]) -> Self:
        table = cls()
        for column in strata:
            sizes = Counter(name for row_strata in column for name in row_strata)
            names, labeled_count = sorted(sizes), sum(map(bool, column))
            stratum_by_name = {name: stratum for stratum, name in enumerate(names, len(table.names))}
            table.names += names
            # Per column, since a large dataset may have a sparsely labeled one.
            table.holdout_fractions += [compute_holdout_size(labeled_count) / labeled_count for _ in names]
            # A column of mostly small strata would assign every group before another column's rare stratum.
            small_strata_size = sum(size for size in sizes.values() if size < _SMALL_STRATUM_SIZE)
            delay = _SMALL_STRATUM_SIZE if 2 * small_strata_size > sizes.total() else 0
            table.sort_keys += [sizes[name] + delay for name in names]
            for row, row_strata in enumerate(column):
                for name in row_strata:
                    table.member_rows.append(row)
                    table.member_strata.append(stratum_by_name[name])
        return table


class _GroupAllocator:
    """The split index of each group, and the resulting row count of each stratum in each split."""

    def __init__(self, groups: Indices, table: _StrataTable) -> None:
        from scipy.sparse import coo_array

        self._group_sizes = np.bincount(groups)
        group_count, stratum_count = len(self._group_sizes), len(table.names)
        counts = coo_array(
            (np.ones(len(table.member_rows), np.int64), (groups[table.member_rows], table.member_strata)),
            (group_count, stratum_count),
        )
        self._counts_by_group, self._counts_by_stratum = counts.tocsr(), counts.tocsc()
        self._stratum_sizes = np.bincount(table.member_strata, minlength=stratum_count)
        self._holdout_fractions = np.array(table.holdout_fractions)
        # The targets are for each held-out split.
        self._target_size = compute_holdout_size(len(groups))
        self._target_counts = self._holdout_fractions * self._stratum_sizes

        self.group_splits = np.full(group_count, _TRAIN, np.int64)
        self._split_counts = np.zeros((_MAX_SPLIT_COUNT, stratum_count), np.int64)
        self._split_counts[_TRAIN] = self._stratum_sizes
        self._pinned_counts = np.zeros_like(self._split_counts)
        self._is_candidate = self._group_sizes <= 2 * self._target_size
        self._is_pinned = np.zeros(group_count, bool)
        self._is_excluded = np.zeros((_MAX_SPLIT_COUNT, group_count), bool)

    def pin_groups(self, groups: Indices, split: int) -> None:
        """Assign `groups` to `split` permanently. Call it at most once for each split, before allocating."""
        self._pinned_counts[split] = self._counts_by_group[groups].sum(axis=0)
        self._split_counts[_TRAIN] -= self._pinned_counts[split]
        self._split_counts[split] += self._pinned_counts[split]
        self.group_splits[groups], self._is_candidate[groups], self._is_pinned[groups] = split, False, True

    def exclude_groups(self, groups: Indices, split: int) -> None:
        """Prevent `groups` from being drawn for `split`."""
        self._is_excluded[split, groups] = True

    def allocate_stratum(self, stratum: int, holdout_splits: range, random_bits: int) -> None:
        """Hold out the stratum's quota, from the groups that no rarer stratum has decided."""
        span = slice(*self._counts_by_stratum.indptr[stratum : stratum + 2])
        groups, row_counts = self._counts_by_stratum.indices[span], self._counts_by_stratum.data[span]
        # New rows make up a split's deficit only up to a limit, since most of them are needed for training.
        new_row_count = self._stratum_sizes[stratum] - self._pinned_counts[:, stratum].sum()
        max_new_count = 1 + 2 * self._holdout_fractions[stratum] * new_row_count
        # Test draws first. A stratum of two groups can spare only one, and test must get its full proportion.
        for split in reversed(holdout_splits):
            quota = min(self._target_counts[stratum], self._pinned_counts[split, stratum] + max_new_count)
            # Stochastic rounding gives the strata whose quota is under one row their fraction on average.
            rounding = (random_bits >> 16 * split) % 2**16 / 2**16
            candidates = np.flatnonzero(self._is_candidate[groups] & ~self._is_excluded[split, groups])
            # The two splits draw from opposite ends, so that a change in one doesn't shift the other.
            if split == _SECOND_HOLDOUT:
                candidates = candidates[::-1]
            # The first pass takes only the groups that fit the targets of their other strata too.
            for is_first_pass, index in product((True, False), candidates[: int(10 * quota) + 10].tolist()):
                held_count, group = self._split_counts[split, stratum], groups[index]
                if held_count + row_counts[index] * (rounding if held_count else min(rounding, 0.5)) >= quota:
                    break
                if self.group_splits[group] != _TRAIN or (
                    is_first_pass and self._has_full_stratum(group, split)
                ):
                    continue
                self._try_hold_out(group, split)
        self._is_candidate[groups] = False

    def shrink_oversized_split(self, split: int) -> None:
        """Return groups to training if `split` is too large, as when strata of four rows all round up."""
        split_size = self._count_rows(split)
        if split_size <= _MAX_OVERSIZE_RATIO * self._target_size:
            return
        # For each group that alone exceeds a stratum's target: the lowest training fraction of its strata.
        train_fractions = {}
        for group in np.flatnonzero((self.group_splits == split) & ~self._is_pinned).tolist():
            strata, row_counts = self._get_strata(group)
            exceeds_target = row_counts > self._target_counts[strata]
            # The group may also be the quota of another column's rare stratum.
            fills_small_stratum = ~exceeds_target & (self._stratum_sizes[strata] < _SMALL_STRATUM_SIZE)
            if exceeds_target.any() and not fills_small_stratum.any():
                train_fractions[group] = (
                    self._split_counts[_TRAIN, strata] / self._stratum_sizes[strata]
                ).min()
        for group in sorted(train_fractions, key=train_fractions.__getitem__):
            group_size = int(self._group_sizes[group])
            if group_size < split_size and split_size - group_size / 2 > self._target_size:
                self._move_group(group, _TRAIN)
                split_size -= group_size

    def fill_undersized_split(self, split: int) -> None:
        """Add the smallest groups that training can spare, if few or large groups left `split` too small."""
        split_size = self._count_rows(split)
        for group in np.argsort(self._group_sizes, kind="stable").tolist():
            group_size = int(self._group_sizes[group])
            if split_size >= self._target_size / 2 or (split_size and group_size > 2 * self._target_size):
                break
            if (
                self.group_splits[group] != _TRAIN
                or self._is_pinned[group]
                or self._is_excluded[split, group]
            ):
                continue
            can_spare = group_size == 1 or 2 * group_size <= self._count_rows(_TRAIN)
            if can_spare and self._try_hold_out(group, split):
                split_size += group_size

    def _count_rows(self, split: int) -> int:
        return int(self._group_sizes[self.group_splits == split].sum())

    def _get_strata(self, group: int) -> tuple[Indices, Indices]:
        """Return the group's strata, and its row count in each."""
        span = slice(*self._counts_by_group.indptr[group : group + 2])
        return self._counts_by_group.indices[span], self._counts_by_group.data[span]

    def _has_full_stratum(self, group: int, split: int) -> bool:
        strata, _ = self._get_strata(group)
        return bool((self._split_counts[split, strata] >= self._target_counts[strata]).any())

    def _try_hold_out(self, group: int, split: int) -> bool:
        """Move a training group to `split`, unless that would leave a stratum with no training row."""
        strata, row_counts = self._get_strata(group)
        if (self._split_counts[_TRAIN, strata] <= row_counts).any():
            return False
        self._move_group(group, split)
        return True

    def _move_group(self, group: int, split: int) -> None:
        strata, row_counts = self._get_strata(group)
        self._split_counts[self.group_splits[group], strata] -= row_counts
        self._split_counts[split, strata] += row_counts
        self.group_splits[group], self._is_candidate[group] = split, False


def rank_groups_by_seeded_hash(groups: NDArray[np.int64], digests: Sequence[str], seed: int) -> Indices:
    """Replace each group ID with the group's rank under a seeded hash of its smallest digest."""
    groups = np.unique(groups, return_inverse=True)[1]
    min_digests = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(min_digests, groups, np.array([int(digest[:16], 16) for digest in digests], np.uint64))
    return np.argsort(np.argsort(_hash_splitmix64(min_digests, seed), kind="stable"))[groups]


def _hash_splitmix64(keys: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Hash `keys` with SplitMix64, which orders them uniformly, and differently for each seed."""
    state = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray(state ^ (state >> np.uint64(31)))
