"""Splits are stable under other tasks and seeds, and from one run to the next."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.dataset import Dataset
from mtl_core.data.duplicates.missing_files import index_files_by_digest
from mtl_core.data.loading import load_inventory, split_inventory
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings
from tests.data.splits.samples import (
    get_split_by_id,
    get_split_by_stem,
    make_balanced_samples,
    make_long_tailed_samples,
    make_sample,
    split_samples,
)


def record_version(
    dataset: Dataset, history: SplitHistory = EMPTY_SPLIT_HISTORY, trained_splits=("train",)
) -> SplitHistory:
    """Return `history` after a model version has been trained on `dataset`."""
    rows = zip(dataset.images, dataset.subject_hashes, dataset.splits.tolist(), strict=True)
    split_by_key = {
        key: split for image, subject_hashes, split in rows for key in (image.digest, *subject_hashes)
    }
    return SplitHistory(
        model_name="pets",
        split_seed=dataset.split_seed,
        split_by_key={**history.split_by_key, **split_by_key},
        trained_keys=history.trained_keys
        | {key for key, split in split_by_key.items() if split in trained_splits},
        files=index_files_by_digest(dataset),
    )


def select_ids(split_by_id, split):
    return {sample_id for sample_id, sample_split in split_by_id.items() if sample_split == split}


def load_table(table_path, history: SplitHistory = EMPTY_SPLIT_HISTORY, **options) -> Dataset:
    settings = DataSettings(data=table_path, **options)
    return split_inventory(load_inventory(settings), settings, history)


@pytest.fixture
def table_path(writable_shapes):
    """A table with no splits, and with a numeric, a multilabel, a sparse and a high-cardinality column."""
    table = pd.read_csv(writable_shapes).drop(columns="split")
    table["size"] = np.random.default_rng(0).permutation(len(table)) + 0.5
    table["tags"] = [("a|b", "b|c", "c", "a")[row % 4] for row in table.index]
    table["sparse"] = [("up", "down", "", "up", "")[row % 5] for row in table.index]
    table["town"] = [
        "".join(chr(ord("a") + int(digit)) for digit in str(row * 5 // 6)) + "ton" for row in table.index
    ]
    table.to_csv(writable_shapes, index=False)
    return writable_shapes


def test_splits_depend_on_split_seed_but_not_on_tasks_or_seed(table_path):
    expected = get_split_by_stem(load_table(table_path, tasks="colour,shape"))
    for options in (
        {"tasks": "shape,colour", "seed": 7},
        {"tasks": "warmth"},
        {"tasks": "size:number"},
        {"tasks": "tags:set,shape"},
        {"tasks": "sparse"},
    ):
        assert get_split_by_stem(load_table(table_path, **options)).items() <= expected.items(), options
    reseeded = get_split_by_stem(load_table(table_path, tasks="colour,shape", split_seed=1))
    assert select_ids(reseeded, "test") != select_ids(expected, "test")


def test_unstratified_task_keeps_every_repeated_label_in_training(table_path):
    table = pd.read_csv(table_path)
    table.assign(town=table.town.where(table.index < 60, "usual")).to_csv(table_path, index=False)
    dataset = load_table(table_path, tasks="town:label")
    repeated_labels = {label for label, count in Counter(dataset.cells[0]).items() if count > 1}
    assert repeated_labels <= set(dataset.tasks[0].labels)


def test_augmented_table_is_split_like_its_source(table_path, tmp_path):
    dataset = load_table(mtl_core.augment(table_path, tasks="sparse", out=tmp_path / "out").table)
    original_splits = {stem: split for stem, split in get_split_by_stem(dataset).items() if "-" not in stem}
    assert original_splits == get_split_by_stem(load_table(table_path, tasks="sparse"))
    assert [task.name for task in dataset.tasks] == ["sparse"]


@pytest.mark.parametrize("seed", range(6))
def test_splits_are_stable_and_leak_free_across_versions(seed):
    rng, history, first_splits, trained_ids = np.random.default_rng(seed), EMPTY_SPLIT_HISTORY, {}, set()
    owners = rng.integers(0, 900, 600)
    for version in range(6):
        # Rows are added and removed, some labels change, and subjects connect more and more rows.
        sample_ids = np.flatnonzero(rng.random(200 + 80 * version) < 0.85).tolist()
        labels = {index: str((index + (rng.random() < 0.1)) % (4 + version)) for index in sample_ids}
        subjects = {index: str(owners[index]) for index in sample_ids if index < 60 * version}
        samples = [make_sample(index, labels[index], subject=subjects.get(index, "")) for index in sample_ids]
        dataset = split_samples(samples, history)
        split_by_id = get_split_by_id(dataset)

        assert all(first_splits.setdefault(index, split) == split for index, split in split_by_id.items())
        assert select_ids(split_by_id, "test").isdisjoint(trained_ids)
        subject_splits = {
            (subjects[index], split) for index, split in split_by_id.items() if index in subjects
        }
        assert len(subject_splits) == len({subject for subject, _ in subject_splits})
        assert 0.1 < dataset.get_split_sizes()["test"] / len(split_by_id) < 0.22

        trained_ids |= select_ids(split_by_id, "train") | select_ids(split_by_id, "val")
        history = record_version(dataset, history, trained_splits=("train", "val"))
        assert get_split_by_id(split_samples(samples, history)) == split_by_id


@pytest.mark.parametrize("sizes", [range(40, 101), (40, 240)])
def test_holdout_fraction_is_kept_at_any_growth_rate(sizes):
    history = EMPTY_SPLIT_HISTORY
    for size in sizes:
        dataset = split_samples(make_balanced_samples(size), history)
        history = record_version(dataset, history)
    for split in ("val", "test"):
        assert dataset.get_split_sizes()[split] == pytest.approx(0.15 * sizes[-1], abs=2)


def test_new_label_is_stratified_and_trained():
    samples = make_balanced_samples(100)
    new_samples = [*(make_sample(index, "c") for index in range(100, 120)), make_sample(120, "d")]
    history = record_version(split_samples(samples))
    split_by_id = get_split_by_id(split_samples([*samples, *new_samples], history))
    assert (
        sorted(split_by_id[index] for index in range(100, 120)) == ["test"] * 3 + ["train"] * 14 + ["val"] * 3
    )
    assert split_by_id[120] == "train"


def test_new_group_across_splits_loses_training_rows():
    first_dataset = split_samples(make_balanced_samples(100))
    expected = get_split_by_id(first_dataset)
    train_id, test_id = min(select_ids(expected, "train")), min(select_ids(expected, "test"))
    samples = [
        make_sample(index, "ab"[index % 2], subject="p" if index in (train_id, test_id, 100) else "")
        for index in range(101)
    ]
    dataset = split_samples(samples, record_version(first_dataset))
    del expected[train_id]
    assert get_split_by_id(dataset) == expected | {100: "test"}
    assert any("1 image" in note and f" {train_id}.jpg" in note for note in dataset.notes)


def test_groups_that_exclude_majority_of_training_are_rejected():
    history = record_version(split_samples(make_balanced_samples(200)))
    samples = [make_sample(index, "ab"[index % 2], subject=str(index // 20)) for index in range(200)]
    with pytest.raises(MtlError, match=r"t\.csv.*pets.*--name"):
        split_samples(samples, history)


def test_subject_keeps_split_after_its_images_are_replaced():
    old_samples, new_samples = (
        [make_sample(offset + index, "ab"[index % 2], subject=str(index)) for index in range(60)]
        for offset in (0, 100)
    )
    old_dataset = split_samples(old_samples)
    expected = {100 + index: split for index, split in get_split_by_id(old_dataset).items()}
    assert get_split_by_id(split_samples(new_samples, record_version(old_dataset))) == expected


def test_trained_rows_may_become_validation_but_not_test():
    predefined = [*make_balanced_samples(100, split="train"), make_sample(100, "a", split="val")]
    samples = make_balanced_samples(140)
    del samples[100]
    split_by_id = get_split_by_id(split_samples(samples, record_version(split_samples(predefined))))
    assert len(select_ids(split_by_id, "val")) >= 10
    assert min(select_ids(split_by_id, "test")) > 100
    assert len(select_ids(split_by_id, "train") & set(range(101, 140))) >= 10


def test_new_split_seed_ignores_history():
    samples = make_long_tailed_samples(600)
    first_dataset = split_samples(samples)
    redrawn = split_samples(samples, record_version(first_dataset), split_seed=1)
    assert get_split_by_id(redrawn) == get_split_by_id(split_samples(samples, split_seed=1))
    assert get_split_by_id(redrawn) != get_split_by_id(first_dataset)
    assert any("pets" in note and "trained" in note for note in redrawn.notes)


@pytest.mark.parametrize("matched_by", ["cache", "original files", "name"])
def test_reencoded_image_inherits_split_of_original(table_path, matched_by, tmp_path, monkeypatch):
    original_dataset, table, root = (
        load_table(table_path, tasks="colour"),
        pd.read_csv(table_path),
        table_path.parent,
    )
    directory = "images" if matched_by == "name" else "reencoded"
    (root / directory).mkdir(exist_ok=True)
    new_paths = [f"{directory}/{Path(path).stem}.jpg" for path in table.path]
    for old_path, new_path in zip(table.path, new_paths, strict=True):
        Image.open(root / old_path).resize((96, 96)).save(root / new_path, quality=95, subsampling=0)
        if matched_by != "original files":
            (root / old_path).unlink()
    table.assign(path=new_paths).to_csv(table_path, index=False)
    if matched_by != "cache":
        monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "empty cache"))
    dataset = load_table(table_path, record_version(original_dataset), tasks="colour")
    assert get_split_by_stem(dataset) == get_split_by_stem(original_dataset)
