from pathlib import PurePosixPath

import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings


def create_images(root, directories):
    for directory in directories:
        (root / directory).mkdir(parents=True, exist_ok=True)
        for name in ("1.jpg", "2.jpg"):
            (root / directory / name).touch()
    return root


def read_directory(root, **options):
    return read_for_training(DataSettings(data=root, **options))


@pytest.mark.parametrize(
    "expected",  # directory -> (split, *labels), or None if it is excluded
    [
        {"Mammals/rats": ("", "Mammals", "rats"), "Birds/hens": ("", "Birds", "hens")},
        {"Training/a": ("train", "a"), "Training/b": ("train", "b"), "valid/A": ("val", "a")},
        {"images/seg_train/a": ("train", "a"), "images/seg_test/b": ("test", "b")},
        {"a/train": ("train", "a"), "b/test": ("test", "b")},
        {"train": ("", "train"), "car": ("", "car")},
        {"train/a": ("train", "a"), "train/b": ("train", "b"), "unsorted": None},
        {"train/train/a": ("train", "a"), "train/train/b": ("train", "b"), "test/test": ("test", "")},
        {"train/train": ("train", "train"), "train/car": ("train", "car"), "val/car": ("val", "car")},
        {"Fruit/Apple": ("", "Fruit", "Apple"), "Milk": ("", "Milk", "Milk")},
        {"a": ("", "a", ""), "a/x": ("", "a", "x"), "b/y": ("", "b", "y")},
        {"cat": ("", "cat"), "cat/New folder": ("", "cat"), "dog": ("", "dog")},
        {"a": ("", "a"), "a/old/older": ("", "a"), "a/old": ("", "a"), "b": ("", "b"), "b/old": ("", "b")},
        {"a": ("", "a", ""), "a/x": ("", "a", "x"), "a/y": ("", "a", "y"), "b": ("", "b", "b")},
    ],
)
def test_directory_levels_become_splits_and_tasks(tmp_path, expected):
    rows = read_directory(create_images(tmp_path, expected)).rows
    actual = {
        str(PurePosixPath(row.raw_path).parent): (row.split, *map(str.lower, row.labels)) for row in rows
    }
    assert actual == {
        directory: tuple(map(str.lower, cells)) for directory, cells in expected.items() if cells
    }


def test_tasks_setting_renames_or_selects_levels(tmp_path):
    create_images(tmp_path, ["all/a/x", "all/b/y"])
    assert read_directory(tmp_path, tasks="genus,species").task_names == ("genus", "species")
    assert read_directory(tmp_path, tasks="level3").rows[0].labels == ("x",)
    with pytest.raises(MtlError, match=r"--tasks .* 1 .* level2, level3"):
        read_directory(tmp_path, tasks="genus")


def test_train_directory_is_named_after_its_parent(tmp_path):
    assert read_directory(create_images(tmp_path / "pets/train", ["a", "b"])).name == "pets"


def test_directory_without_images_is_rejected(create_files, tmp_path):
    create_files("labels.csv")
    with pytest.raises(MtlError, match="no images"):
        read_directory(tmp_path)


def test_flat_directory_suggests_its_table(create_files, tmp_path):
    create_files("labels.csv", "1.jpg")
    with pytest.raises(MtlError, match=r"--data \S+labels\.csv"):
        read_directory(tmp_path)


def test_unread_table_is_reported(create_files, tmp_path):
    create_files("labels.csv")
    with pytest.raises(MtlError, match=r"--data \S+labels\.csv"):
        read_directory(create_images(tmp_path, ["part1"]))
    assert "labels.csv" in read_directory(create_images(tmp_path, ["part2"])).notes[0]


def test_files_without_image_suffix_are_reported(create_files, tmp_path):
    create_files("a/3", "b/4.jpg_large", "b/Thumbs.db", "README.md")
    notes = read_directory(create_images(tmp_path, ["a", "b"])).notes
    assert notes[0].endswith(": a/3, b/4.jpg_large.")


def test_validation_directory_inside_training_directory_is_rejected(tmp_path):
    create_images(tmp_path, ["cat", "dog", "held/cat", "held/dog"])
    with pytest.raises(MtlError, match=r"--val \S+held .*train and val"):
        read_directory(tmp_path, val=tmp_path / "held")


@pytest.mark.parametrize(
    ("directories", "labels"),
    [(["x/A", "y/a"], {"A", "a"}), (["train/x/A", "train/y/B", "val/x/a", "val/y/b"], {"A", "B"})],
)
def test_letter_case_is_significant_only_if_training_split_has_both(tmp_path, directories, labels):
    assert {row.labels[1] for row in read_directory(create_images(tmp_path, directories)).rows} == labels


def test_format_1_reads_unlabelled_directory_as_label(tmp_path):
    settings = DataSettings(data=create_images(tmp_path, ["a", "unlabeled"]))
    assert {row.labels for row in read_for_training(settings, run_format=1).rows} == {
        ("a",),
        ("unlabeled",),
    }
