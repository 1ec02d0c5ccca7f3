"""Subjects in file names and metadata tables, and the candidates that are no subjects."""

import csv
import io
import re
import shlex
import shutil
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.loading import load_dataset, load_evaluation_dataset
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.settings.data import DataSettings, SourceSettings
from mtl_core.settings.loading import validate_settings

ROWS = range(72)
NAMES = [
    first + last for first in ("ann", "bo", "cyril", "di") for last in ("a", "er", "ine", "o", "us", "y")
]


@cache
def encode_image(row, tint_seed):
    """Encode a distinct image. Images with one `tint_seed` have a similar color."""
    pixels = np.random.default_rng(row).integers(0, 128, (8, 8, 3))
    if tint_seed is not None:
        pixels += np.random.default_rng(1000 + tint_seed).integers(0, 128, 3)
    stream = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).resize((32, 32), Image.Resampling.BICUBIC).save(stream, "PNG")
    return stream.getvalue()


def get_label(row):
    """Rows 3k to 3k + 2 belong to subject k, and have the same label."""
    return ("moss", "fern", "reed")[row // 3 % 3]


@pytest.fixture
def write_data(tmp_path):
    """Write images and their table. Each callable is a function of the row number."""

    def write(make_stem, rows=ROWS, table="t.csv", get_tint=lambda _: None, **columns):
        columns = {"dx": get_label} | columns
        lines = [["path", *columns]]
        for row in rows:
            path = tmp_path / "set" / f"{make_stem(row)}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_image(row, get_tint(row)))
            lines.append([f"{make_stem(row)}.png", *(make_cell(row) for make_cell in columns.values())])
        with (tmp_path / "set" / table).open("w", newline="") as stream:
            csv.writer(stream).writerows(lines)
        return tmp_path / "set" / table

    return write


def load_data(data, **options):
    return load_dataset(validate_settings(DataSettings, {"data": data, **options}))


def assert_grouped_by_subject(dataset, make_stem):
    row_by_name = {f"{make_stem(row)}.png": row for row in ROWS}
    placements = defaultdict(set)
    for image, group, split in zip(dataset.images, dataset.groups, dataset.splits, strict=True):
        [row] = [row for name, row in row_by_name.items() if Path(image.name).match(name)]
        placements[row // 3].add((group, split))
    assert [len(pairs) for pairs in placements.values()] == [1] * 24
    assert len(set(dataset.groups)) == 24


@pytest.mark.parametrize(
    "make_stem",
    [
        lambda row: f"video{row // 3}_frame{row % 3:03}",
        lambda row: f"frame{row % 3}-clip{row // 3}",
        lambda row: f"{row // 3 * 37}{'LRC'[row % 3]}",
        lambda row: f"LAB_{get_label(row)}-21-{4000 + row // 3}-400-{row % 3:03}",
        lambda row: f"{get_label(row)}_{row // 9}_{'abc'[row % 3]}",
        lambda row: f"{NAMES[row // 3]}{row % 3}",
    ],
)
def test_subject_in_file_name_is_detected_by_labels(write_data, make_stem):
    table = write_data(make_stem)
    dataset = load_data(table)
    assert_grouped_by_subject(dataset, make_stem)
    assert load_data(table, group=",".join(dataset.grouped_by)).digest == dataset.digest


@pytest.mark.parametrize(
    "make_stem",
    [lambda row: f"s{row // 3}_{row % 3}", lambda row: f"{NAMES[row // 9]}/clip{row // 3 % 3}_{row % 3}"],
)
def test_subject_in_file_name_is_detected_by_appearance(write_data, make_stem):
    table = write_data(make_stem, get_tint=lambda row: row // 3, dx=lambda row: "abc"[row % 3])
    assert_grouped_by_subject(load_data(table), make_stem)


@pytest.mark.parametrize(
    "make_stem",
    [
        lambda row: f"{get_label(row)}{row // 9 * 3 + row % 3:03}",
        lambda row: f"{('train', 'val')[row // 54]}/{get_label(row)}{row % 54 // 9 * 3 + row % 3:03}",
        lambda row: f"{('train', 'test')[row // 36]}/img_{row % 36}",
    ],
)
def test_label_or_running_index_in_file_name_is_not_subject(write_data, make_stem):
    dataset = load_data(write_data(make_stem))
    assert (dataset.grouped_by, len(dataset.images)) == ((), len(ROWS))


@pytest.mark.parametrize("tasks", ["dx", "dx,product"])
def test_category_of_several_words_in_file_name_is_not_subject(write_data, tasks):
    def get_product(row):
        return "-".join(NAMES[row // 3 :][: 1 + (row // 3 % 4 > 0)])

    table = write_data(lambda row: f"{get_product(row)}_{row % 3}", product=get_product)
    assert load_data(table, tasks=tasks).grouped_by == ()


@pytest.mark.parametrize("name", ["age_approx", "dose"])
def test_measurement_is_not_subject(write_data, name):
    columns = {"lesion": lambda row: f"L{row // 3}", name: lambda row: 20 + 5 * (row // 6)}
    table = write_data(str, dx=lambda row: "ab"[row // 36], **columns)
    assert load_data(table, tasks="dx").grouped_by == ("lesion",)


def test_identifier_with_many_rows_is_subject_and_no_default_task(write_data):
    table = write_data(
        str, range(660), dx=lambda row: "ab"[row // 110 % 2], deployment_id=lambda row: f"C{row // 110}"
    )
    with pytest.raises(AmbiguousDataError) as error:
        load_data(table)
    dataset = load_data(table, tasks=next(iter(error.value.choices)))
    assert ([task.name for task in dataset.tasks], len(set(dataset.groups))) == (["dx"], 6)


@pytest.mark.parametrize(
    ("stem", "column"), [("video{0}_frame{1:03}", None), ("{1}", "source"), ("{1}", "clip_id")]
)
def test_four_subject_codes_are_grouped(write_data, stem, column):
    prefix = "video" if column == "source" else ""
    table = write_data(
        lambda row: stem.format(row // 18, row),
        dx=lambda row: "ab"[row // 18 % 2 if row % 6 else 1 - row // 18 % 2],
        **({column: lambda row: f"{prefix}{row // 18}"} if column else {}),
    )
    dataset = load_data(table, tasks="dx")
    assert len(set(dataset.groups)) == len(set(zip(dataset.groups, dataset.splits, strict=True))) == 4


@pytest.mark.parametrize("first_video_size", [36, 48])
def test_two_subject_codes_suggest_group_options(write_data, first_video_size):
    table = write_data(
        lambda row: f"video{int(row < first_video_size)}_frame{row:03}",
        dx=lambda row: "ab"[(row < first_video_size) == (row % 12 > 0)],
    )
    with pytest.raises(MtlError, match="--group none"):
        load_data(table)
    assert len(load_data(table, group="none").images) == len(ROWS)


@pytest.mark.parametrize(
    "make_stem",
    [
        lambda row: f"video{row // 24 + 5}_frame{row:03}",
        lambda row: f"video1_frame{row:03}",
        lambda row: f"{'train/video1' if row % 4 else 'test/video2'}_frame{row:03}",
    ],
    ids=["one per label", "one in total", "one in training"],
)
def test_single_video_per_label_or_training_split_is_rejected(write_data, make_stem):
    table = write_data(make_stem, dx=lambda row: "abc"[row // 24])
    with pytest.raises(MtlError, match=r"(?s)--val DATA.*--group none"):
        load_data(table)
    assert len(load_data(table, group="none").images) == len(ROWS)


def test_subjects_with_one_row_each_are_hashed(write_data):
    dataset = load_data(write_data(str, patient_id=lambda row: f"P{row}"))
    assert len(dataset.get_subject_hashes(np.arange(72))) == len(set(dataset.groups)) == 72


def test_subject_that_is_the_label_is_not_grouped(write_data):
    table = write_data(lambda row: f"person{row // 12:02}_{row}", dx=lambda row: row // 12)
    assert load_data(table).grouped_by == ()


@pytest.mark.parametrize("video_count", [3, 4])
@pytest.mark.parametrize("separator", ["_", "/"])
def test_few_videos_across_label_directories_are_undivided(write_data, video_count, separator):
    def get_video(row):
        return row * video_count // 72

    table = write_data(
        lambda row: f"{'abc'[row % 3]}/video{get_video(row)}{separator}frame{row:03}",
        get_tint=get_video,
        dx=lambda row: "abc"[row % 3],
    )
    dataset = load_data(table)
    videos = [re.search(r"video(\d)", image.name)[1] for image in dataset.images]
    assert len(set(zip(videos, dataset.splits, strict=True))) == video_count


def test_few_codes_with_unknown_stem_suggest_valid_group_option(write_data):
    table = write_data(lambda row: f"cow{row // 18}_{row}", get_tint=lambda row: row // 18)
    with pytest.raises(MtlError, match="--group none") as error:
        load_data(table)
    dataset = load_data(table, group=shlex.split(str(error.value).splitlines()[1])[1])
    assert len(set(dataset.groups)) == len(set(zip(dataset.groups, dataset.splits, strict=True))) == 4


@pytest.mark.parametrize("stem", ["video", "take"])
def test_video_with_majority_of_rows_suggests_valid_group_option(write_data, stem):
    def get_video(row):
        return max(row - 36, 0) // 6

    table = write_data(lambda row: f"{stem}{get_video(row)}_{row}", get_tint=get_video)
    with pytest.raises(MtlError, match=r"\b42 of 72\b") as error:
        load_data(table)
    dataset = load_data(table, group=shlex.split(str(error.value).splitlines()[1])[1])
    assert len(set(dataset.groups)) == len(set(zip(dataset.groups, dataset.splits, strict=True))) == 6


@pytest.mark.parametrize(
    "make_code",
    [lambda row: f"grade{row // 18}", lambda row: f"split{row // 18}", lambda row: f"clip{row % 4}"],
)
def test_few_categories_or_running_indices_are_not_subjects(write_data, make_code):
    table = write_data(lambda row: f"{make_code(row)}_{row}", dx=lambda row: "ab"[row // 36], code=make_code)
    assert load_data(table, tasks="dx").grouped_by == ()


def test_few_codes_in_many_directories_are_grouped_per_directory(write_data):
    table = write_data(
        lambda row: f"{NAMES[row // 12]}/clip{row // 3 % 4}/{row}", dx=lambda row: "ab"[row // 3 % 2]
    )
    assert load_data(table).grouped_by == ("level1/level2",)


def test_candidate_with_majority_group_is_dropped(write_data):
    table = write_data(str, patient=lambda row: f"P{row // 3}", batch=lambda row: f"B{(row + 1) // 3}")
    assert load_data(table, tasks="dx").grouped_by == ("patient",)


@pytest.mark.parametrize("is_archive", [False, True])
def test_subject_is_detected_in_table_beside_directories(write_data, is_archive):
    def make_stem(row):
        return f"{get_label(row)}/{row}"

    table = write_data(make_stem, fall=lambda row: f"P{row // 3}")
    table.write_text(re.sub(r"\w+/|\.png", "", table.read_text()))
    data = shutil.make_archive(table.parent, "zip", table.parent) if is_archive else table.parent
    dataset = load_data(data)
    assert ([task.name for task in dataset.tasks], dataset.grouped_by) == (["level1"], ("fall",))
    assert_grouped_by_subject(dataset, make_stem)
    assert load_data(data, group="fall").digest == dataset.digest


def test_subjects_throughout_user_splits_suggest_valid_options(write_data):
    def make_stem(row):
        return f"{('train', 'train', 'test')[row % 3]}/{get_label(row)}/s{row // 3}-{row % 3}"

    directory = write_data(make_stem).parent
    with pytest.raises(MtlError, match=r"\b48 of 72\b") as error:
        load_data(directory)
    redraw, keep = (shlex.split(line.split("  ")[1]) for line in str(error.value).splitlines()[1:])
    assert_grouped_by_subject(load_data(directory, group=redraw[1], split_column=redraw[3]), make_stem)
    published = load_data(directory, group=keep[1])
    assert (len(published.images), published.get_split_sizes()["test"]) == (72, 24)


def test_augmented_table_keeps_splits_of_subjects_in_file_names(write_data, tmp_path):
    table = write_data(lambda row: f"{row // 3 * 37}_{row % 3}")
    mtl_core.augment(table, out=tmp_path / "out", times=1)
    expected, actual = (
        {dataset.images[row].digest for row in dataset.get_split_rows("test")}
        for dataset in map(load_data, [table, tmp_path / "out/augmented.csv"])
    )
    assert actual == expected


@pytest.mark.parametrize("new_rows", [range(66, 78), range(69, 72)])
def test_scoring_recognizes_subjects_in_file_names(write_data, new_rows):
    dataset = load_data(write_data(lambda row: f"v{row // 3}_{row % 3}"))
    table = write_data(lambda row: f"later/V{row // 3}_{row}", new_rows, "new.csv")
    new_data = load_evaluation_dataset(SourceSettings(data=table), dataset.tasks, None, dataset.grouped_by)
    is_known = new_data.mask_subject_rows(dataset.get_subject_hashes(np.arange(72)))
    known_rows = sorted(new_rows[index] for index in np.array(new_data.inventory_indices)[is_known])
    assert known_rows == [row for row in new_rows if row in ROWS]


@pytest.mark.parametrize(
    ("group", "stem"), [("level1/level2", "site{0}/clip{1}/{2}"), (r"level1/name:^c\d+", "site{0}/c{1}_{2}")]
)
def test_scoring_recognizes_single_composite_subject(write_data, group, stem):
    def make_stem(row):
        return stem.format(row // 12, row // 3 % 4, row)

    dataset = load_data(write_data(make_stem), group=group)
    table = write_data(make_stem, range(3), "new.csv")
    new_data = load_evaluation_dataset(SourceSettings(data=table), dataset.tasks, None, dataset.grouped_by)
    assert new_data.mask_subject_rows(dataset.get_subject_hashes(np.arange(72))).all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"name:^(\d{1,3}),x", (r"name:^(\d{1,3}),x",)),
        (r'"a, b",c,name:\d{1,3},level1/name:x', ("a, b", "c", r"name:\d{1,3}", "level1/name:x")),
        ("surname:x,b", ("surname:x", "b")),
    ],
)
def test_group_setting_keeps_commas_in_pattern(text, expected):
    assert SourceSettings(group=text).group == expected


@pytest.mark.parametrize("group", [r"name:^v(\d{1,2})x", r"name:v\d+", r"name:(\d+)x\d\.png"])
def test_group_setting_names_part_of_file_name(write_data, group):
    def make_stem(row):
        return f"v{row // 3}x{row % 3}"

    assert_grouped_by_subject(
        load_data(write_data(make_stem, dx=lambda row: row % 2), group=group), make_stem
    )


@pytest.mark.parametrize("regex", ["(video", "^clip"])
def test_invalid_or_unmatched_name_pattern_is_rejected(write_data, regex):
    with pytest.raises(MtlError, match=re.escape(regex)):
        load_data(write_data(str), group=f"name:{regex}")
