import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mtl_core import augment
from mtl_core.data.dataset import Dataset
from mtl_core.data.loading import load_dataset, load_evaluation_dataset, load_inventory
from mtl_core.data.records import Inventory
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.settings.data import DataSettings, SourceSettings

MODEL_TASKS = [Task("kind", ("Mammals", "Birds")), Task("Pet species", ("rats", "hens"))]


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """The working directory, with the distinct images 0.png to 5.png, and copy.png, which equals 0.png."""
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "pets").mkdir()
    monkeypatch.chdir(tmp_path / "pets")
    for stem, seed in [*enumerate(range(6)), ("copy", 0)]:
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC).save(f"{stem}.png")
    return tmp_path / "pets"


def write_table(text, name="train.csv"):
    """Write a CSV file to the working directory. In `text`, " | " separates the lines."""
    path = Path(name).absolute()
    path.write_text(text.replace(" | ", "\n"), encoding="utf-8")
    return path


def list_stems(dataset: Dataset, split):
    return sorted(Path(dataset.images[row].name).stem for row in dataset.get_split_rows(split))


def list_labels(inventory: Inventory):
    return [record.labels for record in inventory.rows]


def sort_by_file_name(dataset: Dataset, values):
    """Reorder per-row `values` by file name, since a dataset's rows are sorted by digest."""
    names = (image.name for image in dataset.images)
    return tuple(value for _, value in sorted(zip(names, values, strict=True)))


def test_tables_are_joined_by_normalized_names_without_leaks():
    settings = DataSettings(
        data=write_table("path,Pet kind | 2.png,Rat | 1.png,hen | 0.png,Rat | 4.png,"),
        val=write_table("pet_kind,file | rat,copy.png", "val.csv"),
    )
    assert load_inventory(settings).find_duplicate_groups() == [[2, 4]]
    dataset = load_dataset(settings)
    assert (dataset.name, dataset.tasks) == ("pets", (Task("Pet kind", ("hen", "Rat")),))
    assert (list_stems(dataset, "train"), list_stems(dataset, "val")) == (["1", "2"], ["copy"])
    assert sort_by_file_name(dataset, dataset.cells[0]) == ("hen", "Rat", "Rat")
    assert any("1 image with no label" in note for note in dataset.notes)


def test_unreadable_images_are_all_listed_or_skipped():
    Path("3.png").write_text("<html>")
    table_path = write_table("path,kind | 0.png,a | missing.png,a | 1.png,b | 3.png,b | 2.png,a")
    with pytest.raises(MtlError) as error:
        load_dataset(DataSettings(data=table_path))
    heading, missing_line, corrupt_line, fix = str(error.value).splitlines()
    assert heading.startswith("2 of 5 images in train.csv")
    assert missing_line.startswith("  line 3: missing.png: no such file (")
    assert corrupt_line.startswith("  line 5: 3.png: ")
    assert "--skip-unreadable" in fix
    assert list(load_inventory(SourceSettings(data=table_path)).errors) == [1, 3]
    assert len(load_dataset(DataSettings(data=table_path, skip_unreadable=True)).images) == 3


def test_skipping_all_images_is_rejected():
    with pytest.raises(MtlError, match="--root"):
        load_dataset(DataSettings(data=write_table("path,kind | x.png,a | y.png,b"), skip_unreadable=True))


def test_augmentation_of_validation_duplicate_is_excluded():
    table_path = write_table("path,kind,augmented_from | 1.png,a, | 2.png,b, | 3.png,a,0.png | 4.png,b,2.png")
    dataset = load_dataset(
        DataSettings(data=table_path, val=write_table("path,kind | copy.png,a", "val.csv"))
    )
    assert list_stems(dataset, "train") == ["1", "2", "4"]
    assert [task.name for task in dataset.tasks] == ["kind"]


def test_group_column_removes_leaks_and_is_not_task():
    table_path = write_table(
        "path,kind,pen,split | 0.png,a,P,train | 1.png,a,q,train | 2.png,b,q,train | 3.png,b,p,val"
    )
    dataset = load_dataset(DataSettings(data=table_path, group="Pen"))
    assert (list_stems(dataset, "train"), len(dataset.tasks)) == (["1", "2"], 1)


@pytest.mark.parametrize("label_names", ["{Kind: [rats, hens]}", "{kind: {1: hens, 0: rats}}"])
def test_label_names_replace_numeric_labels(label_names):
    table_path = write_table("path,kind | 0.png,1.0 | 1.png,0 | 2.png,")
    inventory = load_inventory(SourceSettings(data=table_path, label_names=label_names))
    assert list_labels(inventory) == [("hens",), ("rats",), ("",)]


@pytest.mark.parametrize(
    ("cells", "label_names"), [("0 1 0", "[A, a]"), ("X x X", "{X: A, x: a}"), ("A a 0", "[A, a]")]
)
def test_single_letter_label_names_are_case_sensitive(cells, label_names):
    table_path = write_table("path,kind | 0.png,{} | 1.png,{} | 2.png,{}".format(*cells.split()))
    settings = SourceSettings(data=table_path, tasks="kind", label_names=f"{{kind: {label_names}}}")
    assert list_labels(load_inventory(settings)) == [("A",), ("a",), ("A",)]


def test_label_name_keys_are_case_sensitive():
    settings = SourceSettings(
        data=write_table("path,kind | 0.png,AA | 1.png,Aa | 2.png,aa"),
        tasks="kind",
        label_names="{kind: {AA: dark, Aa: roan, aa: pale}}",
    )
    assert list_labels(load_inventory(settings)) == [("dark",), ("roan",), ("pale",)]


@pytest.mark.parametrize(
    ("options", "expected_values"),
    [
        ({"label_names": "{kind: [rats]}"}, ["train.csv line 3", "--label-names", "'1'"]),
        ({"label_names": "{kind: [rats, Rats]}"}, ["--label-names", "repeated"]),
        ({"label_names": "{sort: [rats, hens]}"}, ["--label-names", "'sort'"]),
        ({"tasks": "sort"}, ["--tasks", "'sort'", "kind"]),
        ({"tasks": "kind,Kind"}, ["--tasks", "Kind", "twice"]),
        ({"group": "pen"}, ["--group", "'pen'"]),
        ({"root": "nowhere"}, ["--root", "nowhere"]),
        ({"val": "nowhere.csv"}, ["--val", "nowhere.csv"]),
        ({"val": "named.csv"}, ["named.csv line 2", "kind", "rats", "0, 1"]),
        ({"val": "unlabeled.csv"}, ["unlabeled.csv"]),
        ({"encoding": "klingon"}, ["encoding", "klingon"]),
    ],
)
def test_invalid_setting_error_names_its_value(options, expected_values):
    write_table("path,kind | 2.png,rats", "named.csv")
    write_table("path,kind | 2.png,", "unlabeled.csv")
    with pytest.raises(MtlError) as error:
        load_dataset(DataSettings(data=write_table("path,kind | 0.png,0 | 1.png,1"), **options))
    assert [value for value in expected_values if value not in str(error.value)] == []


def test_evaluation_data_uses_model_tasks_and_spellings():
    settings = SourceSettings(
        data=write_table("path,pet_species,color | 0.png,HENS,red | 1.png,emus,red | copy.png,rats,red")
    )
    dataset = load_evaluation_dataset(settings, MODEL_TASKS)
    assert dataset.tasks == tuple(MODEL_TASKS)
    assert [sort_by_file_name(dataset, cells) for cells in dataset.cells] == [
        ("", "", ""),
        ("hens", "emus", "rats"),
    ]
    assert dataset.splits.tolist() == ["test"] * 3
    original_group, other_group, duplicate_group = sort_by_file_name(dataset, dataset.groups)
    assert original_group == duplicate_group != other_group
    with pytest.raises(MtlError, match=r"(?s)(?=.*train\.csv)(?=.*\bkind\b)"):
        load_evaluation_dataset(settings, MODEL_TASKS[:1])


def test_evaluation_data_is_one_split():
    settings = SourceSettings(
        data=write_table("path,kind,split | missing.png,Birds,train | 1.png,Birds,val | 2.png,Birds,test")
    )
    assert list_stems(load_evaluation_dataset(settings, MODEL_TASKS), "test") == ["2"]
    assert list_stems(load_evaluation_dataset(settings, MODEL_TASKS, "validation"), "test") == ["1"]
    with pytest.raises(MtlError, match="test, train, val"):
        load_evaluation_dataset(settings, MODEL_TASKS, "other")


def test_evaluation_directory_levels_are_matched_by_labels(data_directory):
    Path("new/hens/birds").mkdir(parents=True)
    Path("0.png").rename("new/hens/birds/0.png")
    dataset = load_evaluation_dataset(SourceSettings(data=data_directory / "new"), MODEL_TASKS)
    assert dataset.cells == (("Birds",), ("hens",))


def test_numeric_evaluation_labels_need_label_names():
    table_path = write_table("path,kind | 0.png,0 | 1.png,1")
    with pytest.raises(MtlError, match="--label-names"):
        load_evaluation_dataset(SourceSettings(data=table_path), MODEL_TASKS)
    settings = SourceSettings(data=table_path, label_names="{kind: [Birds, Mammals]}")
    dataset = load_evaluation_dataset(settings, MODEL_TASKS)
    assert sort_by_file_name(dataset, dataset.cells[0]) == ("Birds", "Mammals")


def test_blank_images_are_reported():
    Image.fromarray(np.zeros((16, 16), np.uint16)).save("1.png")
    Image.new("RGBA", (16, 16), (255, 255, 255, 128)).save("3.png")
    table_path = write_table("path,kind | 0.png,a | 1.png,a | 2.png,b | 3.png,b")
    note = load_inventory(SourceSettings(data=table_path)).notes[-1]
    assert re.search(r"2 images.*black.*white.*1\.png, 3\.png", note)


def test_label_without_leading_zero_is_rejected():
    settings = DataSettings(
        data=write_table("path,kind | 0.png,07 | 1.png,12"),
        val=write_table("path,kind | 2.png,12 | 3.png,7", "val.csv"),
    )
    with pytest.raises(MtlError, match=r"val\.csv line 3.*kind.*\b7\b.*\b07\b"):
        load_dataset(settings)


def test_duplicates_with_conflicting_labels_are_reported():
    settings = DataSettings(
        data=write_table("path,kind | 0.png,a | 1.png,b | 1.png,b | copy.png,b"),
        val=write_table("path,kind | 2.png,a", "val.csv"),
    )
    assert any(re.search(r"\b1 .*label.*: 0\.png\.$", note) for note in load_dataset(settings).notes)


def test_augmented_table_round_trips_task_types_and_labels(tmp_path):
    table_path = write_table(
        "path,code,tags,age | 0.png,250,a b,060Y | 1.png,17,b,7 | 2.png,250,[], | 3.png,17,,7"
    )
    tasks = "code:label,tags:set,age:number"
    original = load_inventory(SourceSettings(data=table_path, tasks=tasks))
    output_path = augment(table_path, tasks=tasks, out=tmp_path / "out", times=1).table
    augmented = load_inventory(SourceSettings(data=output_path))
    assert (augmented.task_names, augmented.task_types) == (original.task_names, ("label", "set", "number"))
    assert list_labels(augmented)[::2] == list_labels(original)
    assert load_inventory(SourceSettings(data=output_path, tasks="age")).task_types == ("number",)
