import json

import click
import pandas as pd
import pytest
from click.testing import CliRunner

from mtl_core.cli.options import SettingsCommand, add_settings_options
from mtl_core.data.readers.sources import read_for_training
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import dump_settings_yaml, load_settings


@pytest.fixture
def tables(tmp_path, create_files):
    create_files(*(f"{directory}/{index}.jpg" for directory in "pq" for index in range(4)))
    (tmp_path / "p/t.csv").write_text("path,y\n0.jpg,a\n1.jpg,a\n2.jpg,b\n3.jpg,b\n")
    (tmp_path / "q/t.csv").write_text("Y,file\nb,0.jpg\nb,1.jpg\nc,2.jpg\nc,3.jpg\n")
    return tmp_path / "p/t.csv", tmp_path / "q/t.csv"


def test_tables_are_concatenated(tables, read_task_cells):
    assert read_task_cells(list(tables)) == {"y:label": list("aabbbbcc")}


def test_directory_is_aligned_by_its_labels(tmp_path, tables, create_files, read_task_cells):
    create_files("more/a/1.jpg", "more/d/1.jpg")
    assert read_task_cells([tmp_path / "more", tables[0]]) == {"y:label": list("adaabb")}


def test_rows_for_one_image_are_joined(tmp_path, tables, read_task_cells):
    (tmp_path / "p/z.csv").write_text("path,z\n3.jpg,u\n2.jpg,v\n1.jpg,u\n0.jpg,v\n")
    actual = read_task_cells([tables[0], tmp_path / "p/z.csv"])
    assert actual == {"y:label": list("aabb"), "z:label": list("vuvu")}


def test_repeated_option_keeps_every_value(tables):
    @click.command(cls=SettingsCommand)
    @add_settings_options(DataSettings)
    def command(**options):
        return load_settings(DataSettings, None, options).data

    arguments = ["--data", str(tables[0]), f"--data={tables[1]}"]
    assert CliRunner().invoke(command, arguments, standalone_mode=False).return_value == tables


def test_locations_round_trip_as_text_and_yaml(tmp_path, tables):
    settings = DataSettings(data=list(tables))
    assert DataSettings(data=str(settings.data)).data == tables
    assert DataSettings(data=json.dumps(list(map(str, tables)))).data == tables
    for text in (dump_settings_yaml(settings), "data: [p/t.csv, q/t.csv]", "data: p/t.csv,q/t.csv"):
        (tmp_path / "c.yaml").write_text(text)
        assert load_settings(DataSettings, tmp_path / "c.yaml", {}).data == tables


def test_comma_in_existing_path_is_literal(tmp_path, create_files):
    create_files("a", "a,b.csv")
    assert DataSettings(data=str(tmp_path / "a,b.csv")).data == tmp_path / "a,b.csv"


@pytest.mark.parametrize("value", [[], ["a.csv", ""], [1]])
def test_invalid_location_list_is_rejected(value):
    with pytest.raises(MtlError):
        load_settings(DataSettings, None, {"data": value})


def test_later_label_replaces_earlier_one_with_count(tmp_path, tables):
    (tmp_path / "p/z.csv").write_text("path,y\n0.jpg,b\n1.jpg,A\n2.jpg,\n3.jpg,a\n")
    data = read_for_training(DataSettings(data=[tables[0], tmp_path / "p/z.csv"]))
    assert [row.labels for row in data.rows] == [("b",), ("a",), ("b",), ("a",)]
    assert "z.csv replaced 2 earlier values of y." in data.notes


def test_later_tags_replace_all_rows_of_long_table(tmp_path, tables, read_task_cells):
    (tmp_path / "p/t.csv").write_text("path,y\n0.jpg,a\n0.jpg,b\n1.jpg,a\n1.jpg,c\n")
    (tmp_path / "p/z.csv").write_text("path,y\n0.jpg,c\n2.jpg,b\n")
    actual = read_task_cells([tables[0], tmp_path / "p/z.csv"], tasks="y:set")
    assert actual == {"y:set": ['["c"]', '["a", "c"]', '["b"]']}


@pytest.mark.parametrize(
    ("task", "first", "second", "expected"),
    [
        ("y:label", ["hot dog", "b"], ['["hot dog"]', '["b"]'], ["hot dog", "b"] * 2),
        ("y:label", ["a", "b"], ['["a"]', "[]"], ["a", "b", "a", ""]),
        ("y:set", ["a b", "a"], ['["a"]', "[]"], ['["a", "b"]', '["a"]', '["a"]', "[]"]),
        ("y:set", ["a b", "a"], ['["a", "b"]', '["a"]'], ['["a", "b"]', '["a"]'] * 2),
        ("y:set", ["a b", "a"], ["a|b", "a"], ['["a", "b"]', '["a"]'] * 2),
        ("y:set", ["a|b c", "a"], ["b c", "a"], ['["a", "b c"]', '["a"]', '["b c"]', '["a"]']),
    ],
)
def test_each_table_keeps_its_tag_syntax(tmp_path, tables, read_task_cells, task, first, second, expected):
    for table, cells in zip(tables, (first, second), strict=True):
        pd.DataFrame({"path": ["0.jpg", "1.jpg"], "y": cells}).to_csv(table, index=False)
    assert read_task_cells(list(tables), tasks=task) == {task: expected}
