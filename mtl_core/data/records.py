"""The records read from a user's data, before any row is excluded or assigned to a split."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mtl_core.inference.item_schema import NO_ITEMS, ItemSchema
from mtl_core.inference.levels import IntensityLevels
from mtl_core.settings.data import split_name_pattern

NOT_AUGMENTED = -1  # the source id of a row that is not an augmented copy

# How certain it is that a column identifies subjects, and how splitting treats its groups:
#   named      Set by --group. Its groups never cross splits.
#   likely     Detected. Likewise, but if that costs much of the data, the user is asked to set --group.
#   ambiguous  May also be labels. If it would affect the splits, the user is asked to set --group.
type SubjectCertainty = Literal["named", "likely", "ambiguous"]

# What the name and the format of a candidate imply, before it is tested:
#   certain    It is selected without a test, as `patient_id` is.
#   ambiguous  Likewise, with that certainty.
#   plausible  Repeated codes. They are selected without evidence too, if that is harmless.
#   fallback   Likewise, but only if no other candidate is selected.
#   none       It is selected only if its rows agree.
type SubjectPrior = Literal["certain", "ambiguous", "plausible", "fallback", "few_subjects", "none"]


@dataclass(frozen=True)
class SubjectColumn:
    """A column, directory level or file name part whose values, such as patient ids, group related images."""

    name: str  # in the syntax of `--group`
    certainty: SubjectCertainty
    has_few_subjects: bool = False  # detected with so few values that they may leave no usable split

    @property
    def is_directory_level(self) -> bool:
        return bool(re.fullmatch(r"level\d+(/level\d+)*", self.name))


@dataclass(frozen=True)
class SubjectCandidate:
    """A column, directory level or file name part that may identify subjects."""

    name: str  # in the syntax of `--group`
    cells: Sequence[str]  # one per row; "" is missing
    prior: SubjectPrior = "none"
    is_composite: bool = False  # of several path parts, of which one may be the label
    is_numeric: bool = False  # a column of integers, which may be a measurement

    @property
    def is_path_part(self) -> bool:
        return SubjectColumn(self.name, "likely").is_directory_level or bool(split_name_pattern(self.name))


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageRecord:
    """One image reference, with its normalized labels and subjects."""

    source: Path  # the table or directory that lists the image
    line: int | None  # as an editor or spreadsheet numbers it; None in an image directory
    raw_path: str  # the path as the user wrote it
    path: Path  # absolute
    # One cell per task, after merging spellings and applying --label-names: a label, a JSON list of
    # sorted tags, or `repr(float)`. "" is a missing value; "[]" is an empty set of tags.
    labels: tuple[str, ...]
    split: str = ""  # one of SPLITS, or "" if the user provided none
    subjects: tuple[str, ...] = ()  # one cell per subject column, after merging spellings; "" is missing
    augmented_from: Path | None = None
    selected_by: str = ""  # how `mtl select` or `mtl check` chose the row, if it is from a batch
    is_training_only: bool = False  # selected for its content, so it would bias a held-out split
    item: str = ""  # "" if the image is an item by itself
    inputs: tuple[str, ...] = ()  # one cell per input column: a category or `repr(float)`; "" is missing

    @property
    def location(self) -> str:
        """The source's name and the line number, for messages."""
        return self.source.name if self.line is None else f"{self.source.name} line {self.line}"


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """All rows in input order, with the results of inspecting their images.

    `digests` and every array have one element per row.
    """

    name: str
    task_names: tuple[str, ...]
    task_types: tuple[str, ...]  # per task: "label", "set" or "number"
    rows: tuple[ImageRecord, ...]
    errors: dict[int, str]  # row index -> why its image is unreadable
    digests: tuple[str, ...]  # "" if the file cannot be decoded
    intensity_levels: dict[int, IntensityLevels] = field(
        default_factory=dict
    )  # row index -> levels, for images over 8 bits
    duplicate_ids: NDArray[np.int64]  # equal for duplicate images, and for rows that reference one file
    near_duplicate_ids: NDArray[np.int64]  # coarser: also equal for near-identical frames
    source_ids: NDArray[np.int64]  # the duplicate id of the image that was augmented, or NOT_AUGMENTED
    subject_columns: tuple[SubjectColumn, ...] = ()
    # The raw cells of every column of the training data, task or not. Its rows come first in `rows`.
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    item_schema: ItemSchema = NO_ITEMS
    notes: tuple[str, ...] = ()

    def get_subject_column_indices(self, *certainties: SubjectCertainty) -> list[int]:
        """Return the indices of the subject columns that have one of `certainties`."""
        return [index for index, column in enumerate(self.subject_columns) if column.certainty in certainties]

    def get_readable_indices(self) -> list[int]:
        """Return the indices of the rows whose image is readable."""
        return [index for index in range(len(self.rows)) if index not in self.errors]

    def find_duplicate_groups(self) -> list[list[int]]:
        """Return the row indices of each group of two or more readable duplicates."""
        indices_by_id = defaultdict(list)
        for index in self.get_readable_indices():
            indices_by_id[self.duplicate_ids[index]].append(index)
        return [indices for indices in indices_by_id.values() if len(indices) > 1]

    def find_label_conflicts(self) -> list[list[int]]:
        """Return the duplicate groups whose rows have different labels for some task."""
        return [indices for indices in self.find_duplicate_groups() if self._has_label_conflict(indices)]

    def _has_label_conflict(self, indices: list[int]) -> bool:
        task_columns = zip(*(self.rows[index].labels for index in indices), strict=True)
        return any(len(set(cells) - {""}) > 1 for cells in task_columns)
