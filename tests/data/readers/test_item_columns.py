import pytest

from mtl_core.data.readers.sources import read_for_scoring, read_for_training
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings

COLUMNS = {
    "house": ["h1", "h1", "h2", "h2", "h3", ""],
    "style": ["old", "", "new", "new", "old", "new"],
    "room": ["hall", "bath", "hall", "bath", "hall", "hall"],
    "area": ["1,200", "1,200", "NA", "", "80.5", "90"],
    "zip": ["02134", "2134.0", "9", "9", "", "9"],
}


@pytest.fixture
def read(write_columns):
    return lambda **options: read_for_training(DataSettings(data=write_columns(COLUMNS), **options))


def test_only_constant_tasks_are_item_tasks_and_fill_their_labels(read):
    data = read(item="House", inputs="area,zip:category")
    assert (data.task_names, data.item_schema.item_tasks) == (("style", "room"), ("style",))
    assert [row.labels[0] for row in data.rows] == ["old", "old", "new", "new", "old", "new"]
    assert [(column.name, column.certainty) for column in data.subject_columns] == [("house", "named")]


def test_inputs_are_parsed_by_type_and_are_no_subject_candidates(read):
    data = read(tasks="style", inputs="area,zip:category,room")
    assert data.item_schema.input_types == {"area": "number", "zip": "category", "room": "category"}
    assert [row.inputs[:2] for row in data.rows[:3]] == [("1200.0", "2134"), ("1200.0", "2134"), ("", "9")]
    assert {candidate.name for candidate in data.subject_candidates}.isdisjoint(["area", "zip", "room"])


def test_item_stays_a_subject_with_group_none(read):
    assert [column.name for column in read(tasks="style", item="house", group="none").subject_columns] == [
        "house"
    ]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"item": "home"}, r"--item.*'home'.*house, style"),
        ({"inputs": "areas"}, r"--inputs.*'areas'.*area"),
        ({"inputs": "area:float"}, r"area:float.*number or category"),
        ({"inputs": "style"}, r"--inputs.*'style'.*task"),
        ({"item": "style"}, r"--item.*'style'.*task"),
        ({"item": "house", "inputs": "house"}, r"--inputs.*'house'"),
        ({"inputs": "room:number"}, r"line 2.*'hall'.*room:category"),
    ],
)
def test_invalid_column_is_named_in_the_error(read, options, pattern):
    with pytest.raises(MtlError, match=pattern):
        read(tasks="style", **options)


@pytest.mark.parametrize("missing", ["house", "zip"])
def test_scoring_data_needs_the_columns_of_the_model_but_no_values(read, write_columns, missing):
    schema, tasks = read(item="house", inputs="area,zip").item_schema, [Task("style", ("new", "old"))]
    empty = write_columns(COLUMNS | {missing: [""] * 6}, "empty.csv")
    assert len(read_for_scoring(DataSettings(data=empty), tasks, None, ["house"], schema).rows) == 6
    table = write_columns({name: cells for name, cells in COLUMNS.items() if name != missing}, "new.csv")
    with pytest.raises(MtlError, match=f"no column '{missing}'"):
        read_for_scoring(DataSettings(data=table), tasks, None, ["house"], schema)
