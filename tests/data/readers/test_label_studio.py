import csv
import json

import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.settings.data import DataSettings

LOCAL_URL = "/data/local-files/?d=photos/{}.jpg"


@pytest.fixture(params=["e.json", "e.csv"])
def write_export(request, tmp_path, create_files):
    """Write one task per annotation, given as {control: choices}, or None for an unannotated task."""

    def format_flat_cell(choices):
        cell = choices[0] if len(choices) == 1 else {"choices": choices}
        return cell if isinstance(cell, str) else json.dumps(cell)

    def write(annotations, **data):
        create_files(*(f"photos/{index}.jpg" for index in range(len(annotations))))
        tasks, rows = [], []
        for index, annotation in enumerate(annotations):
            image, choices_by_control = {"image": LOCAL_URL.format(index)}, (annotation or {}).items()
            results = [{"from_name": name, "value": {"choices": value}} for name, value in choices_by_control]
            submitted = [] if annotation is None else [{"result": results}]
            tasks.append({"id": index, "data": image | data, "annotations": submitted})
            rows.append(
                {"id": index, **dict.fromkeys(["annotation_id", "annotator"], index if submitted else "")}
                | image
                | {f"_data_{name}": value for name, value in data.items()}
                | {name: format_flat_cell(value) for name, value in choices_by_control}
            )
        (tmp_path / "e.json").write_text(json.dumps(tasks))
        with (tmp_path / "e.csv").open("w", newline="") as stream:
            writer = csv.DictWriter(stream, list({name: None for row in rows for name in row}))
            writer.writeheader()
            writer.writerows(rows)
        return tmp_path / request.param

    return write


def test_annotation_overrides_data_key(write_export, read_task_cells):
    export = write_export([{"plant": ["fern"]}, {"plant": ["reed"]}, {"plant": ["moss"]}, None], plant="moss")
    assert read_task_cells(export) == {"plant:label": ["fern", "reed", "moss", "moss"]}


def test_submitted_annotation_without_tags_is_empty_set(write_export, read_task_cells):
    export = write_export([{"marks": ["spot", "hole"]}, {"marks": ["spot"]}, {}, None])
    assert read_task_cells(export) == {"marks:set": ['["hole", "spot"]', '["spot"]', "[]", ""]}


def test_unanswered_single_choice_is_empty_only_as_set(write_export, read_task_cells):
    export = write_export([{"mark": ["spot"]}, {"mark": ["hole"]}, {"mark": ["hole"]}, {}])
    assert read_task_cells(export) == {"mark:label": ["spot", "hole", "hole", ""]}
    assert read_task_cells(export, tasks="mark:set")["mark:set"][-1] == "[]"


def test_hidden_conditional_control_is_missing(write_export, read_task_cells):
    leaves = [{"part": ["leaf"], "marks": ["spot", "hole"][:count]} for count in (1, 2) * 3]
    export = write_export([*leaves, {"part": ["leaf"]}, *[{"part": ["root"]}] * 6])
    assert read_task_cells(export)["marks:set"][6:] == ["[]", *[""] * 6]


def test_nested_choices_are_joined_paths(write_export, read_task_cells):
    paths = [["tree", "oak"], ["tree", "elm"], ["moss"], ["tree", "oak"]]
    export = write_export([{"plant": [path]} for path in paths])
    assert read_task_cells(export) == {"plant:label": ["tree/oak", "tree/elm", "moss", "tree/oak"]}


def test_local_storage_urls_resolve_without_annotation_fields(tmp_path, create_files):
    create_files("docroot/photos/0.jpg", "docroot/photos/1.jpg")
    (tmp_path / "t.csv").write_text(f"image,plant\n{LOCAL_URL.format(0)},moss\n{LOCAL_URL.format(1)},fern")
    data = read_for_training(DataSettings(data=tmp_path / "t.csv", root=tmp_path / "docroot"))
    assert not data.errors
    assert [(row.path.name, *row.labels) for row in data.rows] == [("0.jpg", "moss"), ("1.jpg", "fern")]
