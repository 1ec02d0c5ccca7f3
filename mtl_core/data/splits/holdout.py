"""Holding out validation and test rows: new groups are drawn, and known ones inherit their split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.data.dataset import SPLIT_DISPLAY_NAMES, SPLIT_DTYPE, SPLITS, SplitNames
from mtl_core.data.readers.table_layout import AUGMENT_SPLIT_COLUMN
from mtl_core.data.records import NOT_AUGMENTED, Inventory
from mtl_core.data.splits.groups import GroupIds, compute_groups
from mtl_core.data.splits.history import (
    EMPTY_SPLIT_HISTORY,
    InheritedSplits,
    SplitHistory,
    get_inherited_splits,
)
from mtl_core.data.splits.singletons import hold_out_singletons
from mtl_core.data.splits.strata import compute_column_strata, compute_task_strata
from mtl_core.data.splits.stratification import ColumnStrata, compute_holdout_size, stratify_groups
from mtl_core.data.splits.subject_validation import build_grouping_error
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.settings.data import DataSettings

_SPLITS_BY_RANK = np.array(["", *SPLITS], SPLIT_DTYPE)


def resolve_split_seed(settings: DataSettings, history: SplitHistory) -> int:
    """Return `settings.split_seed`, or the seed of the earlier runs if it is unset."""
    return history.split_seed if settings.split_seed is None else settings.split_seed


def draw_holdout_splits(
    inventory: Inventory,
    rows: Indices,
    is_in_pool: Mask,
    holdout_splits: Sequence[str],
    settings: DataSettings,
    history: SplitHistory,
    notes: list[str],
) -> tuple[SplitNames, GroupIds]:
    """Divide `rows[is_in_pool]` between "train" and `holdout_splits`, and append to `notes`.

    Return the splits of those rows, with "" for a row to exclude, and the groups of all `rows`.
    """
    data_file, unlabeled_rows = inventory.rows[0].source, _find_unlabeled_rows(inventory)
    all_rows = np.concatenate([rows, unlabeled_rows])
    is_drawn = np.concatenate([is_in_pool, np.ones(len(unlabeled_rows), bool)])
    seed = resolve_split_seed(settings, history)
    pool = _Pool(inventory, all_rows[is_drawn], int(is_in_pool.sum()), holdout_splits, seed)
    inherited = _resolve_inherited_splits(pool, history, notes)

    column_indices = range(len(inventory.subject_columns))
    groups = compute_groups(
        inventory, all_rows, include_near_duplicates=True, subject_column_indices=column_indices
    )
    fine_groups = compute_groups(
        inventory, all_rows, include_near_duplicates=False, subject_column_indices=column_indices
    )
    if groups.max() < fine_groups.max() and _should_separate_near_duplicates(
        pool, groups[is_drawn], fine_groups[is_drawn], inherited, has_group_setting=bool(settings.group)
    ):
        groups = fine_groups

    pool_groups = groups[is_drawn]
    splits, is_conflicting = pool.draw_splits(pool_groups, inherited), _mask_conflicts(pool_groups, inherited)
    if _is_majority_of_training(is_conflicting, inherited):
        raise MtlError(
            f"{is_conflicting.sum():,} images in {data_file} now share a group with images that earlier runs "
            f"of {history.model_name} held out, and would have to be excluded. "
            "Pass another --name, which draws new splits."
        )
    if any(column.has_few_subjects for column in inventory.subject_columns) and not pool.is_usable(splits):
        group_count = format_count(pool.count_groups(pool_groups), "group")
        raise build_grouping_error(
            inventory, f"{group_count} would leave a held-out split with too few images or only one label"
        )
    if "val" not in splits and "test" in splits:
        splits = np.where(splits == "test", "val", splits)
    if "val" not in splits:
        raise MtlError(
            "No validation split can be held out from the "
            f"{format_count(pool.labeled_count, 'labeled image')} in {data_file}: they form "
            f"{format_count(pool.count_groups(pool_groups), 'independent group')}, and every label must "
            "keep a training image. Add images of each label, or pass --val."
        )
    splits[is_conflicting] = ""
    notes += _describe_splits(pool, splits, inherited, history)
    return splits, groups[: len(rows)]


@dataclass(frozen=True)
class _Pool:
    """The rows to draw from: first the labeled rows, and then those with no label in the selected tasks.

    The unlabeled rows take part so that the draw is the same for any selection of tasks.
    """

    inventory: Inventory
    rows: Indices
    labeled_count: int
    holdout_splits: Sequence[str]
    seed: int

    @property
    def labeled_rows(self) -> Indices:
        return self.rows[: self.labeled_count]

    @property
    def min_holdout_size(self) -> float:
        return compute_holdout_size(self.labeled_count) / 3

    def count_groups(self, groups: GroupIds) -> int:
        """Count the groups that have a labeled row."""
        return len(np.unique(groups[: self.labeled_count]))

    def draw_splits(self, groups: GroupIds, inherited: InheritedSplits | None = None) -> SplitNames:
        """Return the splits of the labeled rows. A group takes the latest split that its rows inherit."""
        labeled = slice(self.labeled_count)
        fixed_splits, is_trained = np.full(len(groups), "", SPLIT_DTYPE), np.zeros(len(groups), bool)
        if inherited:
            fixed_splits = _get_latest_group_splits(groups, inherited.splits)
            is_trained = np.isin(groups, groups[labeled][inherited.is_trained])

        def stratify_subset(
            strata: Sequence[ColumnStrata], indices: Indices, holdout_splits: Sequence[str], fixed: SplitNames
        ) -> SplitNames:
            return stratify_groups(
                [[column[index] for index in indices.tolist()] for column in strata],
                [self.inventory.digests[row] for row in self.rows[indices]],
                groups[indices],
                holdout_splits,
                self.seed,
                fixed[indices],
                is_trained[indices],
            )

        # Stratify by the tasks alone only if stratifying by all columns leaves a split empty.
        task_strata = compute_task_strata(self.inventory, self.labeled_rows)
        for strata in filter(None, (compute_column_strata(self.inventory, self.rows, groups), task_strata)):
            # A row with no label and no stratum isn't part of the data for any selection of tasks.
            is_used = [
                index < self.labeled_count or any(row_strata)
                for index, row_strata in enumerate(zip(*strata, strict=True))
            ]
            splits = stratify_subset(strata, np.flatnonzero(is_used), self.holdout_splits, fixed_splits)[
                labeled
            ]
            if set(self.holdout_splits) <= set(splits.tolist()):
                break

        fixed_splits = fixed_splits[labeled]
        is_new = (fixed_splits == "") & ~is_trained[labeled]
        if (fixed_splits == "train").any() and (splits == "val").sum() < self.min_holdout_size:
            # Validation only selects a model, so it may take rows that earlier models trained on.
            indices = np.flatnonzero(splits != "test")
            splits[indices] = stratify_subset(
                task_strata, indices, ["val"], np.where(splits == "val", "val", "")
            )
            fixed_splits = np.where(fixed_splits == "train", "", fixed_splits)
        _ensure_strata_in_training(task_strata, groups[labeled], splits, is_movable=fixed_splits == "")
        if "test" not in self.holdout_splits:
            return splits
        digests = [self.inventory.digests[row] for row in self.labeled_rows]
        return hold_out_singletons(
            [*strata, *task_strata], digests, groups[labeled], splits, is_movable=is_new, seed=self.seed
        )

    def is_usable(self, splits: SplitNames) -> bool:
        """Return whether each held-out split has `min_holdout_size` rows, whose labels aren't all equal."""
        holdout_rows = [self.labeled_rows[splits == split] for split in self.holdout_splits]
        return all(
            len(rows) >= self.min_holdout_size and len({self.inventory.rows[row].labels for row in rows}) > 1
            for rows in holdout_rows
        )


def _find_unlabeled_rows(inventory: Inventory) -> Indices:
    rows = [
        row
        for row in inventory.get_readable_indices()
        if not any(inventory.rows[row].labels)
        and inventory.rows[row].split in ("", "train")
        and inventory.source_ids[row] == NOT_AUGMENTED
    ]
    return np.array(sorted(rows, key=inventory.digests.__getitem__), np.intp)


def _resolve_inherited_splits(pool: _Pool, history: SplitHistory, notes: list[str]) -> InheritedSplits:
    """Return the splits from the history, or else those that `mtl augment` recorded with seed 0."""
    if pool.seed != history.split_seed:
        history = EMPTY_SPLIT_HISTORY
    inherited = get_inherited_splits(pool.inventory, pool.labeled_rows, history, notes)
    splits = inherited.splits
    if (
        pool.seed == 0
        and not splits.any()
        and (recorded_cells := pool.inventory.columns.get(AUGMENT_SPLIT_COLUMN))
    ):
        split_by_cell = {str(index): split for index, split in enumerate(SPLITS)}
        splits = np.array(
            [split_by_cell.get(recorded_cells[row], "") for row in pool.labeled_rows], SPLIT_DTYPE
        )
        splits[inherited.is_trained & (splits == "test")] = "train"
    return replace(inherited, splits=np.where(np.isin(splits, ["train", *pool.holdout_splits]), splits, ""))


def _should_separate_near_duplicates(
    pool: _Pool,
    groups: GroupIds,
    fine_groups: GroupIds,
    inherited: InheritedSplits,
    *,
    has_group_setting: bool,
) -> bool:
    """Return whether to split by `fine_groups`, which treat near-identical frames as independent.

    Only the user can allow that, with `--group`. Raise an error if it is necessary and not allowed.
    """
    if has_group_setting and _is_majority_of_training(_mask_conflicts(groups, inherited), inherited):
        return True
    splits = pool.draw_splits(groups)
    if pool.is_usable(splits):
        return False
    fine_splits = pool.draw_splits(fine_groups)
    if not (pool.is_usable(fine_splits) or ("val" in fine_splits and "val" not in splits)):
        return False
    if not has_group_setting:
        raise MtlError(
            f"The {format_count(pool.labeled_count, 'image')} in {pool.inventory.rows[0].source} are "
            f"near-identical frames of only {format_count(pool.count_groups(groups), 'scene')}, and too few "
            "can be held out without dividing a scene. Add other scenes, or run the command again with one "
            "of these:\n"
            "  --val DATA      images from another scene or day\n"
            "  --group COLUMN  keeps each of its values in one split, and lets frames cross splits\n"
            "  --group none    if each image is an independent sample, as under a fixed camera"
        )
    return True


def _get_latest_group_splits(groups: GroupIds, splits: SplitNames) -> SplitNames:
    """Return, for each row, the latest split in its group. `splits` may cover only the leading rows."""
    max_ranks = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(max_ranks, groups[: len(splits)], (splits[:, None] == _SPLITS_BY_RANK).argmax(axis=1))
    return np.asarray(_SPLITS_BY_RANK[max_ranks[groups]])


def _mask_conflicts(groups: GroupIds, inherited: InheritedSplits) -> Mask:
    """Mask the labeled rows whose group now has a later split than their history permits."""
    group_splits = _get_latest_group_splits(groups, inherited.splits)[: len(inherited.splits)]
    is_trained_in_test = inherited.is_trained & (group_splits == "test")
    return np.asarray(np.where(inherited.splits == "", is_trained_in_test, inherited.splits != group_splits))


def _is_majority_of_training(mask: Mask, inherited: InheritedSplits) -> bool:
    is_train = inherited.splits == "train"
    return bool((mask & is_train).sum() > is_train.sum() / 2)


def _ensure_strata_in_training(
    strata: Sequence[ColumnStrata], groups: GroupIds, splits: SplitNames, is_movable: Mask
) -> None:
    """Move groups to "train" in `splits`, until each stratum has a training row.

    A task that wasn't stratified may have lost all rows of a rare label to the held-out splits.
    """
    for column in strata:
        train_strata = {
            stratum for row in np.flatnonzero(splits == "train").tolist() for stratum in column[row]
        }
        for row in np.flatnonzero((splits != "train") & is_movable).tolist():
            if not train_strata.issuperset(column[row]):
                group_rows = np.flatnonzero(groups == groups[row])
                splits[group_rows] = "train"
                train_strata.update(stratum for member in group_rows.tolist() for stratum in column[member])


def _describe_splits(
    pool: _Pool, splits: SplitNames, inherited: InheritedSplits, history: SplitHistory
) -> list[str]:
    sizes = " and ".join(
        f"{(splits == split).sum():,} for {SPLIT_DISPLAY_NAMES[split]}" for split in pool.holdout_splits
    )
    notes = [f"Of {format_count(len(splits), 'image')}, held out {sizes}, with split seed {pool.seed}."]
    inherited_count = int(((splits == inherited.splits) & (splits != "")).sum())
    if pool.seed != history.split_seed and history.trained_keys:
        notes.append(
            f"Drew the splits anew, so earlier versions of {history.model_name} have trained on some of "
            "these test images. No comparison with them uses those."
        )
    elif history.split_by_key and inherited_count:
        notes.append(
            f"Kept {format_count(inherited_count, 'image')} in their splits from earlier runs of "
            f"{history.model_name}."
        )
    if excluded_paths := [pool.inventory.rows[row].raw_path for row in pool.labeled_rows[splits == ""]]:
        notes.append(
            f"Left out {format_count(len(excluded_paths), 'image')} newly related to images that were held "
            f"out from them: {format_list(excluded_paths, 3)}."
        )
    return notes
