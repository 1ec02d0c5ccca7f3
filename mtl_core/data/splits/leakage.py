"""Leakage across the user's own splits: related rows are removed from the earlier split."""

from collections.abc import Iterable

import numpy as np

from mtl_core.data.dataset import SPLIT_DISPLAY_NAMES, SPLITS, SplitNames
from mtl_core.data.records import NOT_AUGMENTED, Inventory
from mtl_core.data.splits.groups import GroupIds, compute_groups, mask_earlier_split_rows
from mtl_core.data.splits.subject_validation import format_group_option
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.settings.data import NO_GROUP


def mask_leak_free_rows(
    inventory: Inventory, rows: Indices, splits: SplitNames, group_setting: tuple[str, ...], notes: list[str]
) -> Mask:
    """Mask the `rows` to keep, and append to `notes`.

    A group that spans several splits keeps only its rows in the latest: test, else validation. Augmented
    images are kept only in training. Raise an error if that leaves a split empty.
    """
    ranks = np.array([SPLITS.index(split) for split in splits])
    is_augmented_holdout = (inventory.source_ids[rows] != NOT_AUGMENTED) & (ranks > 0)
    if is_augmented_holdout.any():
        excluded_count = int(is_augmented_holdout.sum())
        notes.append(
            f"Left out {format_count(excluded_count, 'augmented image')}: only originals are scored."
        )
    groups, causes = _compute_leak_groups(
        inventory, rows, np.where(is_augmented_holdout, -1, ranks), group_setting
    )
    max_ranks = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(max_ranks, groups[~is_augmented_holdout], ranks[~is_augmented_holdout])
    is_kept = (ranks == max_ranks[groups]) & ~is_augmented_holdout

    for split in SPLITS:
        is_in_split = splits == split
        is_leaking = is_in_split & ~is_kept & ~is_augmented_holdout
        if not is_leaking.any():
            continue
        split_name, leaking_records = (
            SPLIT_DISPLAY_NAMES[split],
            [inventory.rows[row] for row in rows[is_leaking]],
        )
        later_splits = " or ".join(
            SPLIT_DISPLAY_NAMES[SPLITS[rank]] for rank in np.unique(max_ranks[groups[is_leaking]])
        )
        if not (is_in_split & is_kept).any():
            raise MtlError(
                f"The {split_name} split is empty after removing leaks: each of its rows shares "
                f"{' or a '.join(['an image', *causes])} with the {later_splits} split, as "
                f"{leaking_records[0].location} ({leaking_records[0].raw_path}) does. "
                "Provide disjoint splits, or pass --split-column none to draw new ones."
            )
        notes.append(
            f"Left out {format_count(len(leaking_records), f'{split_name} image')} sharing "
            f"{' or a '.join(['a picture', *causes])} with the {later_splits} data: "
            f"{format_list((record.raw_path for record in leaking_records), 3)}."
        )
    return np.asarray(is_kept)


def _compute_leak_groups(
    inventory: Inventory, rows: Indices, ranks: Indices, group_setting: tuple[str, ...]
) -> tuple[GroupIds, list[str]]:
    """Return the groups that must not cross splits, and what their rows share besides duplicates.

    `ranks` are indices into `SPLITS`, or -1 for an excluded row. Raise an error if detected relations would
    remove most of a split: only the user can choose between the splits and the relations.
    """
    named_groups = compute_groups(inventory, rows)
    column_names = [column.name for column in inventory.subject_columns]
    if group_setting == NO_GROUP or len(np.unique(ranks)) == 1:
        return named_groups, column_names

    def find_leaks(column_indices: Iterable[int], *, include_near_duplicates: bool) -> tuple[GroupIds, Mask]:
        groups = compute_groups(
            inventory,
            rows,
            include_near_duplicates=include_near_duplicates,
            subject_column_indices=column_indices,
        )
        return groups, mask_earlier_split_rows(groups, ranks) & ~mask_earlier_split_rows(named_groups, ranks)

    column_indices = range(len(column_names))
    groups, is_leaking = find_leaks(column_indices, include_near_duplicates=True)
    is_subject_leak = find_leaks(column_indices, include_near_duplicates=False)[1]
    causes = column_names + (["near-identical frame"] if (is_leaking & ~is_subject_leak).any() else [])
    is_costly = any(
        2 * is_leaking[ranks == rank].sum() > (ranks == rank).sum() for rank in range(len(SPLITS))
    )
    ambiguous_indices = inventory.get_subject_column_indices("ambiguous")
    if is_costly or find_leaks(ambiguous_indices, include_near_duplicates=False)[1].any():
        raise _build_crossing_error(inventory, rows, is_leaking, causes, is_costly=is_costly)
    return groups, causes


def _build_crossing_error(
    inventory: Inventory, rows: Indices, is_leaking: Mask, causes: list[str], *, is_costly: bool
) -> MtlError:
    column_names = [column.name for column in inventory.subject_columns]
    group_option = format_group_option(column_names) if column_names else ""
    options = {
        f"{group_option} --split-column none".strip(): "draws new splits; omit --val and --test",
        **({} if is_costly else {group_option: "leaves those images out"}),
        "--group none": "keeps your splits as they are, as for a published protocol",
    }
    width = max(map(len, options))
    examples = format_list((inventory.rows[row].raw_path for row in rows[is_leaking]), 3)
    return MtlError(
        f"{is_leaking.sum():,} of {format_count(len(rows), 'image')} in {inventory.rows[0].source} share a "
        f"{' or a '.join(causes)} with a later split, which would inflate its scores: {examples}. "
        "Run the command again with one of these:\n"
        + "\n".join(f"  {option:{width}}  {effect}" for option, effect in options.items())
    )


def find_train_related_rows(
    inventory: Inventory, rows: Indices, splits: SplitNames, notes: list[str]
) -> tuple[int, ...]:
    """Find the held-out rows that share a subject or a near-duplicate with training, and append to `notes`.

    The result indexes `rows`. For a test row, validation counts as training: it selects the model, and the
    refit trains on it.
    """
    groups_by_cause = {
        "near-identical frames": compute_groups(
            inventory, rows, include_near_duplicates=True, subject_column_indices=()
        )
    }
    for index in inventory.get_subject_column_indices("named", "likely"):
        groups_by_cause[inventory.subject_columns[index].name] = compute_groups(
            inventory, rows, subject_column_indices=[index]
        )
    is_train, is_test = splits == "train", splits == "test"
    mask_by_cause = {
        cause: np.where(
            is_test, np.isin(groups, groups[~is_test]), np.isin(groups, groups[is_train]) & ~is_train
        )
        for cause, groups in groups_by_cause.items()
    }
    is_related = np.any(list(mask_by_cause.values()), axis=0)
    for split in ("val", "test"):
        is_in_split = splits == split
        if paths := [inventory.rows[row].raw_path for row in rows[is_related & is_in_split]]:
            causes = ", ".join(
                f"{mask[is_in_split].sum():,} by {cause}"
                for cause, mask in mask_by_cause.items()
                if mask[is_in_split].any()
            )
            notes.append(
                f"Found a relative in training for {len(paths):,} of "
                f"{format_count(int(is_in_split.sum()), f'{SPLIT_DISPLAY_NAMES[split]} image')} ({causes}): "
                f"{format_list(paths, 3)}."
            )
    return tuple(np.flatnonzero(is_related).tolist())
