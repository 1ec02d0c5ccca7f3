"""The `Dataset`: the validated, labeled and split images that the data layer passes to higher layers."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.image_ref import ImageRef
from mtl_core.data.items import EMPTY_ITEM_TABLE, ItemTable
from mtl_core.inference.intensity import EIGHT_BIT, IntensityMapping
from mtl_core.inference.task import Indices, Mask, Task
from mtl_core.tasks import Targets, get_task_type

SPLITS = ("train", "val", "test")  # "Earlier" and "later" splits refer to this order.
SPLIT_DISPLAY_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLIT_DTYPE = np.dtype("U5")  # Holds any of SPLITS, so that assigning to an array never truncates.

type SplitNames = NDArray[np.str_]  # one of SPLITS for each row


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A table with one row for each image. Each task's labels are those of the training split."""

    name: str
    tasks: tuple[Task, ...]
    images: tuple[ImageRef, ...]
    cells: tuple[tuple[str, ...], ...]  # for each task, each row's label as text; "" where it is missing
    splits: SplitNames
    groups: NDArray[np.int64]  # rows that aren't statistically independent share an ID
    train_related_rows: tuple[int, ...] = ()  # held-out rows with a subject or a near-duplicate in training
    augmented_rows: tuple[int, ...] = ()  # training rows from `mtl augment` or `mtl select`; never scored
    grouped_by: tuple[str, ...] = ()  # the `group` setting that reproduces these groups, on other data too
    subject_hashes: tuple[
        tuple[str, ...], ...
    ] = ()  # each row's subject hashes, which are equal in any dataset
    split_seed: int = 0
    inventory_indices: tuple[int, ...] = ()  # each row's index in the inventory
    intensity: IntensityMapping = EIGHT_BIT  # fitted on the training rows
    items: ItemTable = EMPTY_ITEM_TABLE
    notes: tuple[str, ...] = ()  # sentences that report what was decided on the user's behalf

    @cached_property
    def targets(self) -> list[Targets]:
        """The encoded targets of each task."""
        return [
            get_task_type(task).build_targets(task, cells)
            for task, cells in zip(self.tasks, self.cells, strict=True)
        ]

    @cached_property
    def digest(self) -> str:
        """A hash of the task names and of each row's image bytes, split and cells, but not of its path."""
        columns = [*self.cells, *([self.items.item_ids, *self.items.inputs.values()] if self.items else [])]
        rows = sorted(
            zip((image.digest for image in self.images), self.splits.tolist(), *columns, strict=True)
        )
        content = json.dumps([[task.name for task in self.tasks], rows])
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def get_split_rows(self, split: str) -> Indices:
        """Return the indices of the rows in `split`."""
        return np.flatnonzero(self.splits == split)

    def get_split_targets(self, split: str) -> list[Targets]:
        """Return each task's targets for the rows in `split`."""
        rows = self.get_split_rows(split)
        return [task_targets[rows] for task_targets in self.targets]

    def get_scored_cells(self, rows: Indices) -> list[list[str]]:
        """Return each task's cells for `rows`, with an item task labeled in only one row of each item."""
        items = self.items[rows]
        return [
            items.clear_repeated_cells(task.name, [cells[row] for row in rows])
            for task, cells in zip(self.tasks, self.cells, strict=True)
        ]

    def get_scored_targets(self, rows: Indices) -> list[Targets]:
        """Return the targets that correspond to `get_scored_cells`."""
        if not self.items:
            return [targets[rows] for targets in self.targets]
        return [
            replace(targets[rows], is_labeled=np.array(cells, object) != "")
            for targets, cells in zip(self.targets, self.get_scored_cells(rows), strict=True)
        ]

    def get_split_sizes(self) -> dict[str, int]:
        """Return the number of rows in each split."""
        return {split: len(self.get_split_rows(split)) for split in SPLITS}

    def mask_related_rows(self, digests: Iterable[str]) -> Mask:
        """Mask the rows whose group contains an image with one of `digests`."""
        digest_set = set(digests)
        return np.isin(self.groups, self.groups[[image.digest in digest_set for image in self.images]])

    def mask_subject_rows(self, subject_hashes: Iterable[str]) -> Mask:
        """Mask the rows that have one of `subject_hashes`."""
        hash_set, mask = set(subject_hashes), np.zeros(len(self.images), bool)
        mask[
            [row for row, row_hashes in enumerate(self.subject_hashes) if hash_set.intersection(row_hashes)]
        ] = True
        return mask

    def get_subject_hashes(self, rows: Indices) -> list[str]:
        """Return the distinct subject hashes of `rows`, sorted."""
        if not self.subject_hashes:
            return []
        return sorted({subject_hash for row in rows for subject_hash in self.subject_hashes[row]})
