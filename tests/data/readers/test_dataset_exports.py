import csv
import json

import pytest

from mtl_core.data.readers.sources import read_for_scoring, read_for_training
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings

PATH_BY_LABEL_STUDIO_URL = {
    "/data/upload/3/0a1b2c3d-a.jpg": "pics/a.jpg",
    "/data/upload/3/4e5f6a7b-b.jpg": "upload/3/4e5f6a7b-b.jpg",
    "http://localhost:8080/data/local-files/?d=me/pics/c%20d.jpg": "pics/c d.jpg",
    "/data/local-files/?d=me/pics/e.jpg": "pics/e.jpg",
}
# For each URL, its annotations as (plant, marks, was_cancelled).
ANNOTATIONS = [
    [("moss", ["spot", "hole"], False)],
    [("moss", ["spot"], True), ("fern", ["hole"], False)],
    [("moss", ["spot"], False), ("fern", ["spot"], False), ("fern", ["spot"], False)],
    [("moss", ["hole"], False), ("fern", ["hole"], False)],
]


@pytest.fixture
def read_rows(tmp_path):
    """Read training data under `tmp_path`, and return {relative path: (split, *labels)}."""

    def read(data, **options):
        labelled = read_for_training(DataSettings(data=tmp_path / data, **options))
        assert not labelled.errors
        return {row.path.relative_to(tmp_path).as_posix(): (row.split, *row.labels) for row in labelled.rows}

    return read


def write_label_studio_json(file):
    def make_annotation(plant, marks, was_cancelled):
        results = [
            {"from_name": name, "type": "choices", "value": {"choices": choices}}
            for name, choices in (("plant", [plant]), ("marks", marks))
        ]
        return {"result": results, "was_cancelled": was_cancelled}

    tasks = [
        {
            "id": task_id,
            "data": {"image": url, "batch": "xy"[task_id % 2]},
            "updated_by": task_id % 2,
            "annotations": [make_annotation(*annotation) for annotation in ANNOTATIONS[task_id]],
        }
        for task_id, url in enumerate(PATH_BY_LABEL_STUDIO_URL)
    ]
    file.write_text(json.dumps(tasks))


def write_label_studio_csv(file):
    with file.open("w", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["annotation_id", "annotator", "id", "image", "plant", "marks", "was_cancelled"])
        for task_id, url in enumerate(PATH_BY_LABEL_STUDIO_URL):
            for annotator, (plant, marks, was_cancelled) in enumerate(ANNOTATIONS[task_id]):
                cell = json.dumps({"choices": marks}) if len(marks) > 1 else marks[0]
                writer.writerow(
                    [10 * task_id + annotator, annotator, task_id, url, plant, cell, was_cancelled]
                )


@pytest.mark.parametrize(
    ("table_name", "train_content", "test_content"),
    [
        ("_classes.csv", "filename, fern, moss\n1.jpg, 0, 1\n2.jpg, 1, 0", "filename, moss\n1.jpg, 1"),
        ("metadata.csv", "file_name,label\n1.jpg,moss\n2.jpg,fern", "label,file_name\nmoss,1.jpg"),
        (
            "metadata.jsonl",
            '{"file_name": "1.jpg", "label": "moss"}\n{"file_name": "2.jpg", "label": "fern"}',
            '{"file_name": "1.jpg", "label": "moss"}',
        ),
    ],
)
def test_export_directory_is_read_from_one_table_per_split(
    create_files, read_rows, tmp_path, table_name, train_content, test_content
):
    create_files("train/1.jpg", "train/2.jpg", "test/1.jpg")
    (tmp_path / "train" / table_name).write_text(train_content)
    (tmp_path / "test" / table_name).write_text(test_content)
    assert read_rows(".") == {
        "train/1.jpg": ("train", "moss"),
        "train/2.jpg": ("train", "fern"),
        "test/1.jpg": ("test", "moss"),
    }
    [row] = read_for_scoring(DataSettings(data=tmp_path), [Task("label", ("fern", "moss"))], None, ()).rows
    assert (row.source, row.labels) == (tmp_path / "test" / table_name, ("moss",))


def test_roboflow_classes_are_multilabel_if_image_has_several(create_files, read_rows, tmp_path):
    create_files("1.jpg", "2.jpg", "3.jpg")
    (tmp_path / "_classes.csv").write_text("filename,a,b,Unlabeled\n1.jpg,1,1,0\n2.jpg,0,0,0\n3.jpg,0,0,1")
    assert [cell for _, cell in read_rows(".").values()] == ['["a", "b"]', "[]", ""]
    assert read_rows(".", tasks="a,b")["1.jpg"] == ("", "1", "1")
    labelled = read_for_scoring(DataSettings(data=tmp_path), [Task("defects", ("a", "b"), "set")], None, ())
    assert labelled.rows[0].labels == ('["a", "b"]',)


def test_labels_in_both_table_and_directories_are_ambiguous(
    create_files, read_rows, parse_suggestions, tmp_path
):
    create_files("a/1.jpg", "b/2.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,plant\na/1.jpg,moss\nb/2.jpg,fern")
    with pytest.raises(AmbiguousDataError) as error:
        read_rows(".")
    actual = [read_rows(".", **options)["a/1.jpg"] for options in parse_suggestions(error.value)]
    assert actual == [("", "moss"), ("", "a")]


def test_table_is_preferred_if_directories_have_same_labels(create_files, read_task_cells, tmp_path):
    create_files("moss/1.jpg", "fern/2.jpg")
    (tmp_path / "metadata.csv").write_text("file_name,plant\nmoss/1.jpg,moss\nfern/2.jpg,fern")
    assert read_task_cells(tmp_path) == {"plant:label": ["moss", "fern"]}


@pytest.mark.parametrize("template", ["{}/labels.csv", "{}_labels.csv"])
def test_unrecognized_tables_are_suggested_per_split(
    create_files, read_rows, parse_suggestions, tmp_path, template
):
    for split in ("train", "test"):
        create_files(f"{split}/1.jpg", f"{split}/2.jpg")
        prefix = "" if "/" in template else f"{split}/"
        (tmp_path / template.format(split)).write_text(f"path,y\n{prefix}1.jpg,a\n{prefix}2.jpg,b")
    with pytest.raises(MtlError) as error:
        read_rows(".")
    rows = read_rows(**parse_suggestions(error.value)[0])
    assert (rows["train/1.jpg"], rows["test/2.jpg"]) == (("", "a"), ("test", "b"))


@pytest.mark.parametrize("directory", ["_unlabeled", "no_label"])
def test_unlabelled_directory_is_missing_label(create_files, read_rows, directory):
    create_files("a/1.jpg", "b/2.jpg", f"{directory}/3.jpg")
    assert read_rows(".")[f"{directory}/3.jpg"] == ("", "")


def test_celeba_splits_are_read_from_partition_file(create_files, read_rows, tmp_path):
    create_files("img/1.jpg", "img/2.jpg", "img/3.jpg")
    (tmp_path / "list_attr_celeba.txt").write_text("3\nBald Young \n1.jpg -1 -1\n2.jpg  1  1\n3.jpg -1 -1\n")
    (tmp_path / "list_eval_partition.txt").write_text("1.jpg 0\n2.jpg 1\n3.jpg 2\n")
    rows = read_rows("list_attr_celeba.txt", root=tmp_path / "img")
    assert list(rows.values()) == [("train", "-1", "-1"), ("val", "1", "1"), ("test", "-1", "-1")]


@pytest.mark.parametrize(
    ("file_name", "write_export"), [("e.json", write_label_studio_json), ("e.csv", write_label_studio_csv)]
)
def test_label_studio_annotations_are_majority_voted(
    create_files, read_rows, tmp_path, file_name, write_export
):
    create_files(*PATH_BY_LABEL_STUDIO_URL.values())
    write_export(tmp_path / file_name)
    assert read_rows(file_name) == {
        "pics/a.jpg": ("", "moss", '["hole", "spot"]'),
        "upload/3/4e5f6a7b-b.jpg": ("", "fern", '["hole"]'),
        "pics/c d.jpg": ("", "fern", '["spot"]'),
        "pics/e.jpg": ("", "", '["hole"]'),
    }


def test_malformed_label_studio_task_is_reported_with_its_line(read_rows, tmp_path):
    (tmp_path / "e.json").write_text('[\n{"id": 1, "data": {"image": "a.jpg"}, "annotations": [{}]}]')
    with pytest.raises(MtlError, match=r"e\.json line 2 .*Label Studio"):
        read_rows("e.json")


def test_ambiguous_image_id_suggests_each_root(create_files, read_rows, parse_suggestions, tmp_path):
    create_files("images/a.jpg", "images/b.jpg", "notes/masks/a.png", "notes/masks/b.png")
    (tmp_path / "notes/list.txt").write_text("a 1\nb 2\n")
    with pytest.raises(AmbiguousDataError, match=r"images.a\.jpg .*masks.a\.png") as error:
        read_rows("notes/list.txt", root=tmp_path)
    actual = [
        next(iter(read_rows("notes/list.txt", **options))) for options in parse_suggestions(error.value)
    ]
    assert actual == ["images/a.jpg", "notes/masks/a.png"]


def test_path_column_selects_among_image_columns(create_files, read_rows, parse_suggestions, tmp_path):
    create_files("a.jpg", "b.jpg", "c.jpg", "d.jpg")
    (tmp_path / "t.csv").write_text("left,mask,y\na.jpg,b.jpg,x\nc.jpg,d.jpg,z\n")
    with pytest.raises(AmbiguousDataError) as error:
        read_rows("t.csv")
    actual = [list(read_rows("t.csv", **options)) for options in parse_suggestions(error.value)]
    assert actual == [["a.jpg", "c.jpg"], ["b.jpg", "d.jpg"], ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]]
    with pytest.raises(MtlError, match=r"'middle'.*left, mask, y"):
        read_rows("t.csv", path_column="middle")
