import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtl_core.data.readers.sources import read_for_scoring
from mtl_core.data.readers.tag_parsing import format_tags
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings

MULTILABEL_CELLS = ['["a", "b"]', '["b"]', '["a", "c"]', "", '["b", "c"]']
TAG_SETS = st.sets(st.sampled_from(["a", "b c", "d|e", "f, g", '"h"', "it's", "[i]", "兔", "0", "1"]))


@pytest.mark.parametrize(
    "cells",
    [
        *(
            [cell.replace("|", separator) for cell in ("b|a", "b", "a|c|a", "", "B|c")]
            for separator in ("|", "; ", ",")
        ),
        ["b|a", "b", "a;c", "", "b|c|"],
        ["['b', 'a']", "['b']", "['a' 'c']", "", "[b, c]"],
        MULTILABEL_CELLS,
    ],
)
def test_multilabel_column_is_detected_with_any_separator(write_columns, read_task_cells, cells):
    assert read_task_cells(write_columns({"tags": cells})) == {"tags:set": MULTILABEL_CELLS}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["b a", "b", "a  c", "", "b c"], MULTILABEL_CELLS),
        (["hot dog|tea, iced", "hot dog"], ['["hot dog", "tea, iced"]', '["hot dog"]']),
    ],
)
def test_whitespace_separates_tags_only_without_other_separator(
    write_columns, read_task_cells, cells, expected
):
    assert read_task_cells(write_columns({"t": cells}), tasks="t:set") == {"t:set": expected}


@pytest.mark.parametrize("file_name", ["t.json", "t.parquet"])
def test_empty_list_is_distinct_from_missing_value(tmp_path, read_task_cells, file_name):
    records = [
        {"path": f"{index}.jpg", "tags": tags, "one": ["xy"[index % 2]]}
        for index, tags in enumerate([["b", "a"], ["hot dog"], [], None])
    ]
    (tmp_path / "t.json").write_text(json.dumps(records))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "t.parquet")
    assert read_task_cells(tmp_path / file_name) == {
        "tags:set": ['["a", "b"]', '["hot dog"]', "[]", ""],
        "one:label": list("xyxy"),
    }


@pytest.mark.parametrize("cells", [["0 2", "1"], ["[1, 0, 1]", "[0, 1, 0]"], ["[0 2]", "[1]"]])
def test_label_names_apply_to_numbered_tags(write_columns, read_task_cells, cells):
    actual = read_task_cells(write_columns({"t": cells}), tasks="t:set", label_names={"t": list("abc")})
    assert actual == {"t:set": ['["a", "c"]', '["b"]']}


def test_label_names_are_rejected_for_regression_task(write_columns, read_task_cells):
    with pytest.raises(MtlError, match=r"--label-names .*'age'"):
        read_task_cells(write_columns({"age": "01"}), tasks="age:number", label_names={"age": list("ab")})


def test_invalid_number_is_reported_with_its_line(write_columns, read_task_cells):
    with pytest.raises(MtlError, match=r"t\.csv line 3: n .*'>90'"):
        read_task_cells(write_columns({"n": ["4", ">90"]}), tasks="n:number")


@pytest.mark.parametrize(
    "tasks", ["defects=a+b+c+:set", "defects=a..c+", "{defects: [a, b, c+]}", "[defects: {set: [a..b, c+]}]"]
)
def test_indicator_columns_combine_into_multilabel_task(write_columns, read_task_cells, tasks):
    table = write_columns({"a": "1010", "b": "1100", "c+": "0010"})
    actual = read_task_cells(table, tasks=yaml.safe_load(tasks))
    assert actual == {"defects:set": ['["a", "b"]', '["b"]', '["a", "c+"]', "[]"]}


def test_empty_indicator_is_negative_only_in_all_positive_column(write_columns, read_task_cells):
    table = write_columns({"a": ["x", "", ""], "b": ["yes", "no", ""]})
    assert read_task_cells(table, tasks="t=a+b:set") == {"t:set": ['["a", "b"]', "[]", ""]}


def test_one_hot_columns_combine_into_multiclass_task(write_columns, read_task_cells):
    one_hot = {"moss": [1.0, 0.0, 0.0, 1.0], "fern": [0.0, 1.0, 0.0, 0.0], "reed": "0010", "none": "0000"}
    table = write_columns({"wet": "1100", **one_hot})
    labels = ["moss", "fern", "reed", "moss"]
    assert read_task_cells(table) == {"wet:label": list("1100"), "label:label": labels}
    assert read_task_cells(table, tasks="label:label") == {"label:label": labels}
    assert read_task_cells(table, tasks="plant=moss..reed") == {"plant:label": labels}
    val_table = write_columns({"reed": "1", "moss": "0"}, "v.csv")
    assert read_task_cells(table, val=val_table)["label:label"] == [*labels, "reed"]


def test_one_hot_task_is_named_after_common_prefix(write_columns, read_task_cells):
    table = write_columns({"colour_green": "1010", "colour_grey": "0101"})
    assert list(read_task_cells(table)) == ["colour:label"]


def test_multiclass_task_rejects_row_with_several_positives(write_columns, read_task_cells):
    with pytest.raises(MtlError, match=r"line 2 .*t=wet\+moss:set"):
        read_task_cells(write_columns({"wet": "1100", "moss": "1001"}), tasks="t=wet+moss:label")


@pytest.mark.parametrize(
    "tasks", ['"a:set,k=v:number"', "{'a:set': label, k=v: number}", "['a:set', k=v: number]"]
)
def test_column_name_may_contain_task_spec_syntax(write_columns, read_task_cells, tasks):
    actual = read_task_cells(write_columns({"a:set": "xy", "k=v": "12"}), tasks=yaml.safe_load(tasks))
    assert actual == {"a:set:label": ["x", "y"], "k=v:number": ["1.0", "2.0"]}


def test_scoring_parses_columns_by_model_tasks(write_columns):
    tasks = [
        Task("l", ("a|b",)),
        Task("s", ("hot dog", "tea"), "set"),
        Task("n", (), "number"),
        Task("f", ("a", "b"), "set"),
    ]
    table = write_columns({"l": ["a|b"] * 2, "s": ["Hot Dog", "ice cream"], "n": "01", "a": "10", "b": "10"})
    rows = read_for_scoring(DataSettings(data=table), tasks, None, ()).rows
    assert [row.labels for row in rows] == [
        ("a|b", '["hot dog"]', "0.0", '["a", "b"]'),
        ("a|b", '["ice cream"]', "1.0", "[]"),
    ]


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(TAG_SETS, st.floats(allow_nan=False, allow_infinity=False)), min_size=1, max_size=6)
)
def test_canonical_cells_round_trip(write_columns, read_task_cells, rows):
    columns = {"s": [format_tags(tags) for tags, _ in rows], "n": [repr(number + 0.0) for _, number in rows]}
    actual = read_task_cells(write_columns(columns), tasks="s:set,n:number")
    assert list(actual.values()) == list(columns.values())
