import json
import random

import pytest

from mtl_core.data.readers.image_references import ImageIndex
from mtl_core.data.readers.sources import read_for_scoring, read_for_training
from mtl_core.errors import AmbiguousDataError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings

NAMES = [f"{label}/{label}_{index}" for label in ("cat", "dog") for index in range(10)]
TEST_NAMES = NAMES[::4]
TRAIN_NAMES = [name for name in NAMES if name not in TEST_NAMES]


@pytest.fixture
def root(tmp_path, create_files):
    create_files(*(f"set/images/{name}.jpg" for name in NAMES))
    return tmp_path / "set"


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def read_split(data, split="test", **options):
    rows = read_for_training(DataSettings(data=data, **options)).rows
    return [f"{row.path.parent.name}/{row.path.stem}" for row in rows if row.split == split]


def get_error(data, **options):
    with pytest.raises(AmbiguousDataError) as raised:
        read_for_training(DataSettings(data=data, **options))
    return raised.value


@pytest.mark.parametrize("source", [".", "images", "labels.csv"])
@pytest.mark.parametrize(
    ("file_pattern", "line_pattern"),
    [
        ("meta/{}.txt", "{name}"),
        ("{}Images.txt", "{name}.jpg 3"),
        ("ImageSets/Main/{}.txt", "{stem}"),
        ("{}list01.lst", "/mnt/old/{name}.JPG"),
    ],
)
def test_split_lists_assign_splits(root, source, file_pattern, line_pattern):
    write_lines(root / "labels.csv", ["path,y", *(f"images/{name}.jpg,{name[:3]}" for name in NAMES)])
    for split, names in (("train", TRAIN_NAMES), ("test", TEST_NAMES)):
        lines = (line_pattern.format(name=name, stem=name[4:]) for name in names)
        write_lines(root / file_pattern.format(split), lines)
    assert read_split(root / source) == TEST_NAMES
    assert read_split(root / source, split_column="none") == []


def test_json_lists_assign_splits(root):
    for split, names in (("train", TRAIN_NAMES), ("test", TEST_NAMES)):
        (root / f"{split}.json").write_text(json.dumps({"all": names}))
    assert read_split(root) == TEST_NAMES


def test_scoring_uses_listed_test_split(root):
    write_lines(root / "test.txt", TEST_NAMES)
    data = read_for_scoring(
        DataSettings(data=root / "images"), [Task("y", ("cat", "dog"), "label")], None, ()
    )
    assert [row.raw_path for row in data.rows] == [f"{name}.jpg" for name in TEST_NAMES]


def test_split_codes_joined_by_id_offer_both_readings(root):
    write_lines(root / "images.txt", (f"{index} {name}.jpg" for index, name in enumerate(NAMES)))
    write_lines(root / "classes.txt", ["1 cat", "2 dog"])
    write_lines(
        root / "split.txt", (f"{index} {int(name in TRAIN_NAMES)}" for index, name in enumerate(NAMES))
    )
    readings = [read_split(root, split_column=choice) for choice in get_error(root).choices]
    assert readings == [TEST_NAMES, TRAIN_NAMES, []]


def test_contradicting_lists_offer_each_partition(root):
    for number, names in enumerate([NAMES[::4], NAMES[1::4]], 1):
        write_lines(root / f"test{number}.txt", names)
        write_lines(root / f"train{number}.txt", set(NAMES) - set(names))
    readings = [read_split(root, split_column=choice) for choice in get_error(root).choices]
    assert readings == [NAMES[::4], NAMES[1::4], []]


@pytest.mark.parametrize("line_pattern", ["test/{name}.jpg", "{name}.jpg"])
def test_names_that_restart_in_test_directory_are_not_matched(tmp_path, create_files, line_pattern):
    create_files(*(f"train/{name}.jpg" for name in NAMES), *(f"test/{name}.jpg" for name in TEST_NAMES))
    write_lines(tmp_path / "test.csv", (line_pattern.format(name=name) for name in TEST_NAMES))
    assert read_split(tmp_path / "train") == []


def test_counter_column_is_not_an_image_id(tmp_path, create_files):
    create_files(*(f"{'ab'[index % 2]}/{index}.jpg" for index in range(20)))
    write_lines(tmp_path / "history.csv", ["epoch,loss", *(f"{index},0.{index}1" for index in range(20))])
    assert read_for_training(DataSettings(data=tmp_path)).task_names == ("level1",)


def test_side_labels_are_offered_and_joined(root, read_task_cells):
    colours = ["red", "blue"] * 10
    rows = (f"{name}.jpg,{colour},{name[:3]}" for name, colour in zip(NAMES, colours, strict=True))
    write_lines(root / "info.csv", ["file,colour,animal", *rows])
    assert list(get_error(root).choices) == ["level2", "colour:label", "level2,colour:label"]
    assert read_task_cells(root, tasks="colour") == {"colour:label": colours}
    assert list(read_task_cells(root, exclude="info.csv")) == ["level2:label"]


def test_unparsed_document_is_named(root):
    write_lines(root / "boxes.xml", (f'<image name="{name}.jpg"/>' for name in NAMES))
    assert "boxes.xml" in str(get_error(root))


def test_predictions_are_not_side_labels(root, read_task_cells):
    rows = (f"images/{name}.jpg,{'ab'[index % 2]},False," for index, name in enumerate(NAMES))
    write_lines(root / "answers.csv", ["path,y,unfamiliar,error", *rows])
    assert list(read_task_cells(root)) == ["level2:label"]


@pytest.mark.parametrize("seed", range(5))
def test_image_index_finds_each_relative_path(tmp_path, seed):
    rng = random.Random(seed)
    names = sorted({"/".join(rng.choices("abc", k=3)) for _ in range(20)})
    index = ImageIndex([tmp_path / f"{name}.jpg" for name in names])
    assert [index.find_image(name) for name in names] == list(range(len(names)))


def test_split_table_is_joined_by_id_column_of_source(root):
    rows = (f"k{index},images/{name}.jpg,{name[:3]}" for index, name in enumerate(NAMES))
    write_lines(root / "labels.csv", ["key,file,y", *rows])
    rows = (f"k{index},{'test' if name in TEST_NAMES else 'train'}" for index, name in enumerate(NAMES))
    write_lines(root / "extra.csv", ["key,split", *rows])
    assert read_split(root / "labels.csv") == TEST_NAMES


def test_document_with_split_names_stops_a_table(root):
    write_lines(root / "labels.csv", ["path,y", *(f"images/{name}.jpg,{name[:3]}" for name in NAMES)])
    (root / "meta.json").write_text(json.dumps({"train": TRAIN_NAMES, "test": TEST_NAMES}))
    error = get_error(root / "labels.csv")
    assert (error.setting, "meta.json" in str(error)) == ("split_column", True)


def test_ids_that_restart_in_test_table_are_not_joined(root):
    rows = (f"{index},images/{name}.jpg,{name[:3]}" for index, name in enumerate(NAMES))
    write_lines(root / "labels.csv", ["id,file,y", *rows])
    write_lines(root / "test.csv", ["id,file", *(f"{index},images/new{index}.jpg" for index in range(15))])
    assert read_split(root / "labels.csv") == []
