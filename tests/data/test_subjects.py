"""Subject detection and user-provided splits, from tables and directories of real images."""

import csv
import hashlib
import re
import shlex
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mtl_core.data.dataset import Dataset
from mtl_core.data.loading import load_dataset, load_evaluation_dataset, load_inventory
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings, SourceSettings
from mtl_core.settings.loading import load_settings

ROW_COUNT = 120
WORDS = [stem + suffix for stem in ("ash", "birch", "cedar", "elm", "hawthorn") for suffix in "aeiouyst"]


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """ROW_COUNT distinct images, each named after its row number."""
    directory = tmp_path_factory.mktemp("images")
    for row in range(ROW_COUNT):
        pixels = np.random.default_rng(row).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((32, 32), Image.Resampling.BICUBIC).save(directory / f"{row}.png")
    return directory


@pytest.fixture
def write_table(image_directory, tmp_path):
    """Write a table and its images. `directory` and each column are functions of the row number.

    Rows 3k to 3k + 2 belong to subject k, and have the same `dx`.
    """

    def write(name="t.csv", rows=range(ROW_COUNT), directory=lambda row: ".", **columns):
        columns = {"dx": lambda row: ("moss", "fern")[row // 3 % 2]} | columns
        lines = [["path", *columns]]
        for row in rows:
            (tmp_path / directory(row)).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(image_directory / f"{row}.png", tmp_path / directory(row) / f"{row}.png")
            lines.append([f"{directory(row)}/{row}.png", *(make_cell(row) for make_cell in columns.values())])
        with (tmp_path / name).open("w", newline="") as stream:
            csv.writer(stream).writerows(lines)
        return tmp_path / name

    return write


def load_training_data(data, **options) -> Dataset:
    return load_dataset(DataSettings(data=data, **options))


def get_split_by_row(dataset: Dataset):
    pairs = zip(dataset.images, dataset.splits, strict=True)
    return {int(Path(image.name).stem): split for image, split in pairs}


def count_cross_split_subjects(dataset: Dataset):
    splits_by_subject = defaultdict(set)
    for row, split in get_split_by_row(dataset).items():
        splits_by_subject[row // 3].add(split)
    return sum(len(splits) > 1 for splits in splits_by_subject.values())


def parse_group_suggestions(error):
    return [shlex.split(option)[1] for option in re.findall(r"^  (--group .*?)  ", str(error), re.MULTILINE)]


def get_user_split(row):
    """Return a split in which subjects 0 to 4 have one test row, and subjects from 30 on are held out."""
    if row >= 90:
        return "val" if row < 102 else "test"
    return "test" if row < 15 and row % 3 == 0 else "train"


@pytest.mark.parametrize("tasks", ["", "dx"])
@pytest.mark.parametrize(
    "make_cell",
    [
        lambda row: f"P{row // 3:03}",
        lambda row: f"пациент {row // 3}",
        lambda row: hashlib.sha256(str(row // 3).encode()).hexdigest(),
        lambda row: f"1.2.840.{row // 3}",
        lambda row: "QXZWK"[row // 3 % 5] + "BCDFGHJK"[row // 15] + "V",
    ],
)
def test_subject_column_is_detected_from_value_format(write_table, make_cell, tasks):
    dataset = load_training_data(write_table(fall=make_cell), tasks=tasks)
    assert ([task.name for task in dataset.tasks], dataset.grouped_by) == (["dx"], ("fall",))
    assert (count_cross_split_subjects(dataset), len(set(dataset.groups)), dataset.train_related_rows) == (
        0,
        40,
        (),
    )
    assert min(dataset.get_split_sizes().values()) >= 15


@pytest.mark.parametrize("make_cell", [lambda row: row // 3, lambda row: f"{row // 3 * 7919}.0"])
def test_integer_column_is_subject_once_excluded_from_tasks(write_table, make_cell):
    table = write_table(fall=make_cell)
    with pytest.raises(MtlError, match="--tasks dx  "):
        load_training_data(table)
    assert count_cross_split_subjects(load_training_data(table, tasks="dx")) == 0
    assert load_training_data(write_table(fall_id=make_cell)).grouped_by == ("fall_id",)


@pytest.mark.parametrize(
    ("name", "make_cell"),
    [
        ("variety", lambda row: WORDS[row // 3]),
        ("variety", lambda row: f"{row // 3:03}.{WORDS[row // 3]}"),
        ("price", lambda row: row // 3 + 0.99),
        ("width", lambda row: 200 + row // 3),
        ("age", lambda row: 20 + row % 12),
        ("camera", lambda row: f"cam{row % 4}"),
        ("ref", lambda row: f"R{row}"),
    ],
)
def test_non_subject_column_groups_no_rows(write_table, name, make_cell):
    dataset = load_training_data(write_table(**{name: make_cell}), tasks="dx")
    assert (dataset.grouped_by, len(set(dataset.groups))) == ((), len(dataset.images))
    assert min(dataset.get_split_sizes().values()) >= 15


def test_column_determined_by_label_is_not_subject(write_table):
    table = write_table(
        dx=lambda row: WORDS[row // 5], code=lambda row: row // 5, directory=lambda row: f"n{row // 5:04}"
    )
    assert load_training_data(table, tasks="dx").grouped_by == ()


def test_sparse_task_does_not_prevent_subject_detection(write_table):
    table = write_table(fall=lambda row: f"P{row // 3}", rare=lambda row: "xy"[row // 3] if row < 6 else "")
    assert load_training_data(table, tasks="dx,rare").grouped_by == ("fall",)


@pytest.mark.parametrize(
    ("directory", "group"),
    [
        (lambda row: f"train/p{row // 3}/study{row % 3}", ("level1",)),
        (lambda row: f"scans/{'ab'[row % 2]}/{row // 3}", ("level3",)),
        (lambda row: f"{WORDS[row // 12]}/clip{row // 3 % 4}", ("level1/level2",)),
    ],
)
def test_subject_is_detected_in_directory_level(write_table, directory, group):
    table = write_table(directory=directory)
    dataset = load_training_data(table)
    assert (dataset.grouped_by, count_cross_split_subjects(dataset)) == (group, 0)
    assert get_split_by_row(load_training_data(table, group=group)) == get_split_by_row(dataset)


@pytest.mark.parametrize("tasks", ["", "dx", "level1"])
def test_subject_directory_level_is_not_task(write_table, tmp_path, tasks):
    write_table(directory=lambda row: f"photos/{'ab'[row // 3 % 2]}/p{row // 3}")
    dataset = load_training_data(tmp_path / "photos", tasks=tasks)
    assert (len(dataset.tasks), dataset.grouped_by, count_cross_split_subjects(dataset)) == (
        1,
        ("level2",),
        0,
    )


@pytest.mark.parametrize("make_name", [lambda row: row // 3, lambda row: f"p{row // 12}"])
def test_ambiguous_directory_level_requires_tasks_setting(write_table, tmp_path, make_name):
    write_table(directory=lambda row: f"photos/{'ab'[row // 3 % 2]}/{make_name(row)}")
    with pytest.raises(MtlError, match="--tasks level1  "):
        load_training_data(tmp_path / "photos")


@pytest.mark.parametrize(
    ("columns", "pattern", "expected_groups"),
    [
        ({"Patient id": lambda row: f"P{row // 70}"}, r"\b70 of\D+120", ["Patient id", "none"]),
        ({"patient": lambda row: WORDS[row // 3]}, "labels", ["patient", "none"]),
        (
            {"fall": lambda row: f"P{row // 4}", "dx": lambda row: "rare" if row < 4 else "ab"[row % 2]},
            "'rare'",
            ["fall", "none"],
        ),
        (
            {"patient": lambda row: f"P{row // 3}", "video": lambda row: f"V{(row + 1) // 3}"},
            r"\b120 of\D+120",
            ["patient,video", "patient", "video", "none"],
        ),
    ],
)
def test_ambiguous_grouping_suggests_valid_options(write_table, columns, pattern, expected_groups):
    table = write_table(**columns)
    with pytest.raises(MtlError, match=pattern) as error:
        load_training_data(table, tasks="dx")
    assert parse_group_suggestions(error.value) == expected_groups
    for group in (group for group in expected_groups if "," not in group):  # Both columns form one group.
        assert ",".join(load_training_data(table, tasks="dx", group=group).grouped_by) == group


@pytest.mark.parametrize(("group", "group_count"), [("Owner, pen", 30), ("None", ROW_COUNT)])
def test_group_setting_merges_columns_transitively_or_disables_grouping(write_table, group, group_count):
    table = write_table(
        owner=lambda row: f"o{row // 2}", pen=lambda row: f"p{row // 4}" if row % 4 in (1, 2) else ""
    )
    assert len(set(load_training_data(table, tasks="dx", group=group).groups)) == group_count


@pytest.mark.parametrize(("yaml_value", "group_count"), [("Name, first", 40), ("null", ROW_COUNT)])
def test_released_settings_file_may_set_group_to_one_column_or_null(
    write_table, tmp_path, yaml_value, group_count
):
    table = write_table(**{"Name, first": lambda row: WORDS[row // 3]})
    (tmp_path / "settings.yaml").write_text(f"data: {table}\ntasks: [dx]\ngroup: {yaml_value}")
    dataset = load_dataset(load_settings(DataSettings, tmp_path / "settings.yaml", {}))
    assert len(set(dataset.groups)) == group_count
    reloaded = load_training_data(table, tasks="dx", group=dataset.grouped_by)
    assert get_split_by_row(reloaded) == get_split_by_row(dataset)


@pytest.mark.parametrize(
    ("group", "excluded_rows"),
    [("", [1, 2, 4, 5, 7, 8, 10, 11, 13, 14]), ("fall", [1, 2, 4, 5, 7, 8, 10, 11, 13, 14]), ("none", [])],
)
def test_subjects_that_cross_user_splits_lose_training_rows(write_table, group, excluded_rows):
    table = write_table(fall=lambda row: row // 3, age=lambda row: 20 + row % 17, split=get_user_split)
    dataset = load_training_data(table, tasks="dx", group=group)
    expected = {row: get_user_split(row) for row in range(ROW_COUNT) if row not in excluded_rows}
    assert (get_split_by_row(dataset), dataset.train_related_rows) == (expected, ())


def test_row_index_that_restarts_per_split_is_not_subject(write_table):
    table = write_table(rows=range(90), id=lambda row: row)
    val_table = write_table("val.csv", range(90, ROW_COUNT), id=lambda row: row - 90)
    dataset = load_training_data(table, val=val_table)
    assert (dataset.grouped_by, dataset.train_related_rows) == ((), ())


def test_scoring_groups_by_model_subject_column_if_present(write_table):
    training_data = load_training_data(write_table(owner=lambda row: WORDS[row // 3]), group="owner")

    def load_scoring_data(table, **options) -> Dataset:
        settings = SourceSettings(data=table, **options)
        return load_evaluation_dataset(settings, training_data.tasks, None, training_data.grouped_by)

    table = write_table("new.csv", range(6), Owner=lambda row: WORDS[row // 3].upper())
    dataset = load_scoring_data(table)
    groups = [
        group for _, group in sorted(zip(dataset.inventory_indices, dataset.groups.tolist(), strict=True))
    ]
    assert groups in ([0, 0, 0, 1, 1, 1], [1, 1, 1, 0, 0, 0])
    assert set(dataset.subject_hashes) < set(training_data.subject_hashes)
    for ungrouped in (
        load_scoring_data(table, group="none"),
        load_scoring_data(write_table("bare.csv", range(6))),
    ):
        assert (len(set(ungrouped.groups)), set(ungrouped.subject_hashes)) == (6, {()})


def test_scoring_recognizes_subject_directory_at_another_level(write_table):
    training_data = load_training_data(write_table(directory=lambda row: f"p{row // 3}"))
    table = write_table(
        "new.csv", range(6), lambda row: f"{('moss', 'fern')[row // 3]}/later/p{row // 3 * 77}"
    )
    dataset = load_evaluation_dataset(
        SourceSettings(data=table), training_data.tasks, None, training_data.grouped_by
    )
    training_keys = {key for keys in training_data.subject_hashes for key in keys}
    pairs = zip(dataset.cells[0], dataset.subject_hashes, strict=True)
    overlapping_labels = {label for label, keys in pairs if training_keys.intersection(keys)}
    assert (overlapping_labels, len(set(dataset.groups))) == ({"moss"}, 6)


@pytest.mark.parametrize(
    ("train_directory", "test_directory"),
    [("train", "test"), ("test/Training/a", "test/Testing/b"), ("seg_train", "seg_test")],
)
def test_image_paths_assign_splits(write_table, train_directory, test_directory):
    table = write_table(directory=lambda row: test_directory if row < 30 else train_directory)
    dataset = load_training_data(table)
    assert {row for row, split in get_split_by_row(dataset).items() if split == "test"} == set(range(30))
    assert dataset.get_split_sizes()["val"] > 10
    scoring_data = load_evaluation_dataset(SourceSettings(data=table), dataset.tasks)
    assert get_split_by_row(scoring_data).keys() == set(range(30))


@pytest.mark.parametrize(
    "options",
    [
        {"directory": lambda row: "train"},
        {"directory": lambda row: ("train", "test", "car", "bus", "van")[row % 5]},
        {"directory": lambda row: ("train", "test")[row % 2], "split": lambda row: "train"},
    ],
)
def test_inconclusive_image_paths_do_not_affect_splits(write_table, options):
    actual = get_split_by_row(load_training_data(write_table(**options)))
    assert actual == get_split_by_row(load_training_data(write_table()))


def test_separate_tables_override_splits_in_image_paths(write_table):
    def get_directory(row):
        return ("train", "test")[row % 2]

    test_table = write_table("test.csv", range(90, ROW_COUNT), get_directory)
    dataset = load_training_data(write_table("train.csv", range(90), get_directory), test=test_table)
    assert (len(dataset.images), dataset.get_split_sizes()["test"]) == (ROW_COUNT, 30)
    assert len(load_evaluation_dataset(SourceSettings(data=test_table), dataset.tasks).images) == 30


def test_validation_directory_without_labels_suggests_its_table(write_table, tmp_path):
    write_table(rows=range(30), directory=lambda row: f"set/train/{('moss', 'fern')[row % 2]}/images")
    write_table(rows=range(30, 36), directory=lambda row: "set/val/images")
    (tmp_path / "set/val/about.txt").write_text("Validation images.")
    lines = [f"{row}.png\t{('moss', 'fern')[row % 2]}\t0\t{row}" for row in range(30, 36)]
    (tmp_path / "set/val/val_annotations.txt").write_text("\n".join(lines))
    with pytest.raises(MtlError, match=r"--val .*val_annotations\.txt") as error:
        load_training_data(tmp_path / "set")
    arguments = shlex.split(str(error.value).splitlines()[-1])
    keywords = [option.removeprefix("--") for option in arguments[::2]]
    dataset = load_training_data(**dict(zip(keywords, arguments[1::2], strict=True)))
    assert dataset.get_split_sizes() == {"train": 30, "val": 6, "test": 0}


def test_scoring_groups_near_duplicate_frames(tmp_path):
    generator = np.random.default_rng(0)
    for scene in range(5):
        pixels = generator.integers(0, 256, (8, 8, 3), np.uint8)
        image = Image.fromarray(pixels).resize((256, 256), Image.Resampling.BICUBIC)
        directory = tmp_path / "ab"[scene % 2]
        directory.mkdir(exist_ok=True)
        for frame in range(6):
            noisy_pixels = np.clip(np.asarray(image) + generator.normal(2 * frame, 4, (256, 256, 3)), 0, 255)
            Image.fromarray(noisy_pixels.astype(np.uint8)).save(directory / f"{scene}{frame}.jpg")
    dataset = load_evaluation_dataset(SourceSettings(data=tmp_path), [Task("species", ("a", "b"))])
    assert np.bincount(dataset.groups).tolist() == [6] * 5
    assert load_inventory(SourceSettings(data=tmp_path)).find_duplicate_groups() == []
