"""Giving the test split its proportion of the singletons: the labels and tags that occur in one group only.

Their frequency estimates how often a new image has a label that the data lacks (Good-Turing). Stratification
keeps them all in training, so a test split without this step would omit exactly those errors.
"""

from collections.abc import Sequence

import numpy as np

from mtl_core.data.dataset import SplitNames
from mtl_core.data.splits.stratification import ColumnStrata, rank_groups_by_seeded_hash
from mtl_core.inference.task import Indices, Mask

MIN_SINGLETON_GROUPS = 4  # 15% of fewer rounds to 0, so their labels all stay in the model.


def hold_out_singletons(
    strata: Sequence[ColumnStrata],
    digests: Sequence[str],
    groups: Indices,
    splits: SplitNames,
    *,
    is_movable: Mask,
    seed: int,
) -> SplitNames:
    """Return `splits` with each column's singleton groups in "test" at the same rate as the other rows.

    Only training groups that are `is_movable` move, in the order of a seeded hash of their images. A column
    of `strata` may have further rows, which are ignored.
    """
    if not {"val", "test"} <= set(splits.tolist()):
        return splits
    groups = rank_groups_by_seeded_hash(groups, digests, seed)
    singletons_by_column = [find_singleton_groups(column[: len(groups)], groups) for column in strata]
    is_regular = ~np.isin(groups, np.concatenate(singletons_by_column))
    test_rate = float(np.mean(splits[is_regular] == "test")) if is_regular.any() else 0.0
    for singletons in singletons_by_column:
        if len(singletons) < MIN_SINGLETON_GROUPS:
            is_movable = is_movable & ~np.isin(groups, singletons)
    splits = splits.copy()
    for singletons in singletons_by_column:
        held_out_count = np.isin(singletons, groups[splits == "test"]).sum()
        deficit = max(round(test_rate * len(singletons)) - held_out_count, 0)
        candidates = np.intersect1d(singletons, groups[is_movable & (splits == "train")])
        splits[np.isin(groups, candidates[:deficit])] = "test"
    return splits


def find_singleton_groups(column: ColumnStrata, groups: Indices) -> Indices:
    """Return the sorted IDs of the groups that have a stratum which no other group has."""
    only_group_by_stratum: dict[str, int | None] = {}
    for row_strata, group in zip(column, groups.tolist(), strict=True):
        for stratum in row_strata:
            if only_group_by_stratum.setdefault(stratum, group) != group:
                only_group_by_stratum[stratum] = None
    return np.array(sorted({group for group in only_group_by_stratum.values() if group is not None}), np.intp)
