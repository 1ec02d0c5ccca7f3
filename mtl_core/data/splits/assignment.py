"""Assigning an inventory's rows to splits: the user's where there are any, and drawn ones otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import SPLIT_DTYPE, SplitNames
from mtl_core.data.records import NOT_AUGMENTED, Inventory
from mtl_core.data.splits.groups import GroupIds, compute_predefined_split_groups
from mtl_core.data.splits.history import SplitHistory
from mtl_core.data.splits.holdout import draw_holdout_splits
from mtl_core.data.splits.leakage import mask_leak_free_rows
from mtl_core.data.splits.subject_validation import validate_inferred_subjects
from mtl_core.errors import MtlError
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.formatting import format_count
from mtl_core.settings.data import DataSettings


@dataclass(frozen=True)
class SplitAssignment:
    """The inventory rows that are used, with the split and the group of each."""

    rows: Indices
    splits: SplitNames
    groups: GroupIds  # the resampling units of confidence intervals
    subject_column_indices: list[int]  # the subject columns that `groups` follow


def assign_splits(
    inventory: Inventory, rows: Indices, settings: DataSettings, history: SplitHistory, notes: list[str]
) -> SplitAssignment:
    """Assign `rows` to splits, exclude those that would leak, and append to `notes`."""
    splits = _read_predefined_splits(inventory, rows, notes)
    is_leak_free = mask_leak_free_rows(inventory, rows, splits, settings.group, notes)
    rows, splits = rows[is_leak_free], splits[is_leak_free]
    if trained_count := sum(inventory.digests[row] in history.trained_keys for row in rows[splits == "test"]):
        notes.append(
            f"Earlier versions of {history.model_name} trained on {trained_count:,} of your test images. "
            "Those count in this run's scores, and in no comparison with such a version."
        )
    if "val" not in splits:
        return _draw_missing_splits(inventory, rows, splits, settings, history, notes)
    column_indices = inventory.get_subject_column_indices("named", "likely")
    notes += _describe_inferred_subjects(inventory, column_indices)
    groups = compute_predefined_split_groups(inventory, rows, has_group_setting=bool(settings.group))
    return SplitAssignment(rows, splits, groups, column_indices)


def _read_predefined_splits(inventory: Inventory, rows: Indices, notes: list[str]) -> SplitNames:
    """Return the splits that the data specifies, with "train" as the default."""
    provided = [inventory.rows[row].split for row in rows]
    if "" in provided and "train" in provided:
        notes.append(f"Took {format_count(provided.count(''), 'row')} with no split for training.")
    splits = np.array([split or "train" for split in provided], SPLIT_DTYPE)
    if (is_moved := _mask_selected_rows(inventory, rows) & (splits != "train")).any():
        splits[is_moved] = "train"
        notes.append(
            f"Moved {format_count(int(is_moved.sum()), 'row')} that `mtl select` chose as hard cases to "
            "training: they would bias a held-out split."
        )
    if "train" not in splits:
        raise MtlError(
            f"{inventory.rows[0].source} has no labeled training rows. "
            "Set the split of some rows to train, or pass the training data as --data."
        )
    return splits


def _mask_selected_rows(inventory: Inventory, rows: Indices) -> Mask:
    return np.array([inventory.rows[row].is_training_only for row in rows], bool)


def _draw_missing_splits(
    inventory: Inventory,
    rows: Indices,
    splits: SplitNames,
    settings: DataSettings,
    history: SplitHistory,
    notes: list[str],
) -> SplitAssignment:
    """Hold out a validation split from the training rows, and a test split if there is none.

    Augmented and selected rows are not drawn. Nor do they keep their groups in training, which would remove
    the hard cases from the held-out splits.
    """
    is_augmented = inventory.source_ids[rows] != NOT_AUGMENTED
    is_selected = _mask_selected_rows(inventory, rows) & ~is_augmented
    is_in_pool = (splits == "train") & ~is_augmented & ~is_selected
    if is_selected.any():
        selected_count = format_count(int(is_selected.sum()), "row")
        if not is_in_pool.any():
            raise MtlError(
                f"{inventory.rows[0].source} has only {selected_count} that `mtl select` chose, and they "
                "would bias a held-out split. Pass --val, or label random images too: "
                "mtl select --random-fraction 1."
            )
        notes.append(f"Kept {selected_count} that `mtl select` chose out of the held-out splits.")
    if not is_in_pool.any():
        raise MtlError(
            f"{inventory.rows[0].source} has only augmented training images, and a validation split needs "
            "originals. Add the originals, or pass --val."
        )
    validate_inferred_subjects(inventory, rows[is_in_pool])
    column_indices = list(range(len(inventory.subject_columns)))
    notes += _describe_inferred_subjects(inventory, column_indices)
    holdout_splits = ["val"] if "test" in splits else ["val", "test"]
    splits[is_in_pool], groups = draw_holdout_splits(
        inventory, rows, is_in_pool, holdout_splits, settings, history, notes
    )
    is_leaking = (is_augmented | is_selected) & np.isin(groups, groups[is_in_pool & (splits != "train")])
    if augmented_count := int((is_leaking & is_augmented).sum()):
        notes.append(
            f"Left out {format_count(augmented_count, 'augmented image')} made from validation or "
            "test images."
        )
    if related_count := int((is_leaking & is_selected).sum()):
        notes.append(
            f"Left out {format_count(related_count, 'selected image')} related to validation or test images."
        )
    is_used = ~is_leaking & (splits != "")
    return SplitAssignment(rows[is_used], splits[is_used], groups[is_used], column_indices)


def _describe_inferred_subjects(inventory: Inventory, column_indices: Sequence[int]) -> list[str]:
    columns = [inventory.subject_columns[index] for index in column_indices]
    inferred_names = [column.name for column in columns if column.certainty != "named"]
    if not inferred_names:
        return []
    return [
        f"Took the images that share a {' or a '.join(inferred_names)} for one subject. "
        "To change that, pass --group with other columns, or none."
    ]
