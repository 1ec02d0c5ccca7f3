import json
import random

import pytest

from mtl_core.data.readers.sources import read_for_scoring, read_for_training
from mtl_core.errors import AmbiguousDataError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings

TAGS = ["No finding", "Leaf spot", "Rust", "Stem rot"]


def get_choices(table):
    with pytest.raises(AmbiguousDataError) as raised:
        read_for_training(DataSettings(data=table))
    return list(raised.value.choices)


def test_directory_row_labels_and_groups_its_images(tmp_path, create_files):
    create_files(*(f"s{study}/{index}.png" for study in range(12) for index in range(3)))
    rows = (f"s{study}/,{'ab'[study % 2]},note{study}" for study in range(12))
    (tmp_path / "t.csv").write_text("\n".join(["study,y,accession", *rows]))
    data = read_for_training(DataSettings(data=tmp_path / "t.csv"))
    assert [row.labels for row in data.rows] == [("ab"[study % 2],) for study in range(12) for _ in range(3)]
    candidate = data.subject_candidates[0]
    assert (candidate.prior, candidate.cells) == ("certain", [row.path.parent.name for row in data.rows])


def test_path_list_takes_labels_from_directories(tmp_path, create_files, read_task_cells):
    create_files("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg")
    (tmp_path / "list.txt").write_text("a/1\na/2\nb/1\nb/2\n")
    assert read_task_cells(tmp_path / "list.txt") == {"level1:label": ["a", "a", "b", "b"]}


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_one_image_merge_into_its_tags(tmp_path, create_files, seed):
    rng = random.Random(seed)
    expected = {f"{index}.jpg": sorted(rng.sample(TAGS, rng.randint(1, 3))) for index in range(20)}
    rows = [f"{name},{tag}" for name, tags in expected.items() for tag in tags]
    rng.shuffle(rows)
    create_files(*expected)
    table = tmp_path / "t.csv"
    table.write_text("\n".join(["path,y", *rows, rows[0]]))
    assert get_choices(table) == ["y:set", "y:label"]
    training = read_for_training(DataSettings(data=table, tasks="y:set"))
    scoring = read_for_scoring(DataSettings(data=table), [Task("y", tuple(sorted(TAGS)), "set")], None, ())
    for data in (training, scoring):
        assert sorted((row.raw_path, json.loads(row.labels[0])) for row in data.rows) == sorted(
            expected.items()
        )
    assert len(training.columns["y"]) == len(expected)


def test_subset_flag_is_not_a_default_task(write_columns):
    table = write_columns({"y": list("aabb") * 3, "service_test": ["True", "False"] * 6})
    assert get_choices(table) == ["y", "y,service_test:label"]


def test_offered_tasks_include_price_and_no_id(write_columns):
    columns = {
        "y": list("ab") * 15,
        "area": [f"{index * 7 % 30}.5" for index in range(30)],
        "price": [str(1000 + index * 7 % 30 * 137) for index in range(30)],
        "listing_id": [str(500 + index % 28 * 91) for index in range(30)],
    }
    assert get_choices(write_columns(columns)) == ["y", "y,area:number", "y,price:number"]
