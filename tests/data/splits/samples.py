"""Synthetic inventories for the tests of splitting. No file is read."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.loading import split_inventory
from mtl_core.data.records import NOT_AUGMENTED, ImageRecord, Inventory, SubjectColumn
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.settings.data import DataSettings


class Sample(NamedTuple):
    record: ImageRecord
    duplicate_id: int
    near_duplicate_id: int
    source_id: int


def make_sample(
    sample_id,
    *labels,
    duplicate_id=None,
    near_duplicate_id=None,
    source_id=NOT_AUGMENTED,
    subject="",
    split="",
) -> Sample:
    """Return the sample `{sample_id}.jpg`. By default it is unrelated to all others."""
    name = f"{sample_id}.jpg"
    record = ImageRecord(
        source=Path("t.csv"),
        line=sample_id + 2,
        raw_path=name,
        path=Path(name),
        labels=labels,
        subjects=(subject,),
        split=split,
    )
    duplicate_id = sample_id if duplicate_id is None else duplicate_id
    return Sample(
        record, duplicate_id, duplicate_id if near_duplicate_id is None else near_duplicate_id, source_id
    )


def make_balanced_samples(sample_count, **options) -> list[Sample]:
    """Return samples with one task, whose labels alternate between a and b."""
    return [make_sample(index, "ab"[index % 2], **options) for index in range(sample_count)]


def make_long_tailed_samples(sample_count) -> list[Sample]:
    """Return samples with two tasks, whose labels are geometrically distributed."""
    labels = np.random.default_rng(0).geometric([0.15, 0.4], (sample_count, 2))
    return [make_sample(index, *map(str, row_labels)) for index, row_labels in enumerate(labels)]


def mark_selected(sample: Sample, method="margin") -> Sample:
    """Return `sample` as a row of a batch."""
    return sample._replace(
        record=replace(sample.record, selected_by=method, is_training_only=method != "random")
    )


def split_samples(
    samples: Sequence[Sample], history: SplitHistory = EMPTY_SPLIT_HISTORY, **options
) -> Dataset:
    return split_inventory(build_inventory(samples), DataSettings(**options), history)


def build_inventory(samples: Sequence[Sample]) -> Inventory:
    """Return an inventory with the tasks species and color, and the subject column owner."""
    records, duplicate_ids, near_duplicate_ids, source_ids = zip(*samples, strict=True)
    task_count = len(records[0].labels)
    return Inventory(
        name="pets",
        task_names=("species", "color")[:task_count],
        task_types=("label",) * task_count,
        rows=records,
        errors={},
        digests=tuple(hashlib.sha256(sample.record.raw_path.encode()).hexdigest() for sample in samples),
        duplicate_ids=np.array(duplicate_ids),
        near_duplicate_ids=np.array(near_duplicate_ids),
        source_ids=np.array(source_ids),
        subject_columns=(SubjectColumn("owner", "named"),),
    )


def get_split_by_stem(dataset: Dataset) -> dict[str, str]:
    stems = (Path(image.name).stem for image in dataset.images)
    return dict(zip(stems, dataset.splits.tolist(), strict=True))


def get_split_by_id(dataset: Dataset) -> dict[int, str]:
    return {int(stem): split for stem, split in get_split_by_stem(dataset).items()}
