import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image

import mtl_core
from mtl_core.data.loading import load_dataset, load_inventory
from mtl_core.features import extraction
from mtl_core.settings.data import DataSettings

TASKS = ["colour", "shape"]


@pytest.fixture
def truth(client, shapes):
    """The labels by file name. The working directory has labels.csv, of 30 images, and pool/, of 60."""
    shutil.copytree(shapes.parent / "images", "pool")
    table = pd.read_csv(shapes).assign(name=lambda table: table.path.str.removeprefix("images/"))
    Path("images").mkdir()
    for path in table.path[:30]:
        Path("pool", Path(path).name).rename(path)
    table[:30].rename(columns={"path": "Photo"})[["Photo", *TASKS]].to_csv("labels.csv", index=False)
    return table.set_index("name")[TASKS]


def read_batch(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def fill_batch(result, truth):
    batch = read_batch(result.batch)
    batch[TASKS] = truth.loc[[Path(image.path).name for image in result.images]].to_numpy()
    batch.to_csv(result.batch, index=False)
    return result.batch


def read_labels(data, **options):
    rows = load_inventory(DataSettings(data=data, **options)).rows
    return {row.path.name: row.labels for row in rows if any(row.labels)}


@pytest.mark.slow
def test_rounds_extend_data_and_learning_curve(truth, tiny, client, monkeypatch):
    shutil.copy("images/000.png", "pool/copy.png")
    Path("pool/broken.png").write_text("no image")
    first = mtl_core.select("labels.csv", pool="pool", count=10, out="rounds/1.csv", **tiny)
    batch = read_batch(first.batch)
    assert list(batch.columns[:3]) == ["Photo", *TASKS]
    assert (batch[TASKS] == "").all(axis=None)
    assert set(batch.mtl_suggested_shape) <= {"bar", "disc"}
    assert (first.pool, first.labelled, Image.open(first.contact_sheet).format) == (60, 30, "PNG")

    data = ["labels.csv", fill_batch(first, truth)]
    monkeypatch.delattr(extraction, "extract_with_onnx")
    second = mtl_core.select(data, pool="pool", count=10, **tiny)
    assert (second.pool, second.labelled, Path(second.batch).name) == (50, 40, "batch.csv")
    history = client.get_metric_history(second.run_id, "cv_accuracy/shape")
    assert sorted((point.step, point.value) for point in history) == [
        (30, first.scores["shape"].value),
        (40, second.scores["shape"].value),
    ]

    dataset = load_dataset(DataSettings(data=[*data, fill_batch(second, truth)]))
    split_by_path = dict(zip((image.path for image in dataset.images), dataset.splits, strict=True))
    selected = [image.path for image in (*first.images, *second.images) if image.selected_by == "margin"]
    assert ([task.name for task in dataset.tasks], len(split_by_path)) == (TASKS, 50)
    assert [split_by_path[path] for path in selected] == ["train"] * 10
    with pytest.raises(mtl_core.MtlError, match=r"1\.csv already exists"):
        mtl_core.select(data, pool="pool", out=first.batch, **tiny)


@pytest.mark.slow
def test_label_studio_export_yields_only_annotations(truth, tiny):
    result = mtl_core.select("labels.csv", pool="pool", count=4, label_studio=True, **tiny)
    tasks = json.loads(Path(result.label_studio.tasks).read_text())
    config = ElementTree.parse(result.label_studio.config)
    assert [choice.get("value") for choice in config.findall("Choices[@name='shape']/Choice")] == [
        "bar",
        "disc",
    ]
    for number, (task, image) in enumerate(zip(tasks, result.images, strict=True)):
        assert Path(result.label_studio.document_root, task["data"]["mtl_image"].partition("?d=")[2]) == Path(
            image.path
        )
        task |= {"id": number, "annotations": task["predictions"] if number < 2 else []}
    Path("export.json").write_text(json.dumps(tasks))

    annotated = {Path(image.path).name: tuple(image.suggestions.values()) for image in result.images[:2]}
    assert read_labels(["labels.csv", "export.json"]) == read_labels("labels.csv") | annotated
    rows = load_inventory(DataSettings(data=["labels.csv", "export.json"])).rows
    assert [row.is_training_only for row in rows[30:]] == [True, True, False, False]


@pytest.mark.slow
def test_table_without_labels_gets_diverse_start_with_its_subjects(truth, tiny):
    table = pd.DataFrame({"file": sorted(Path().glob("*/*.png"))}).assign(colour="", shape="")
    table.assign(site=[f"s{row % 30}" for row in table.index]).to_csv("all.csv", index=False)
    result = mtl_core.select("all.csv", group="site", **tiny)
    assert list(read_batch(result.batch).columns[:4]) == ["file", *TASKS, "site"]
    assert ({image.selected_by for image in result.images}, result.run_id) == ({"diversity", "random"}, None)
    assert len(read_labels(["all.csv", fill_batch(result, truth)], group="site")) == 20


@pytest.mark.slow
def test_batch_from_archive_outlives_it(truth, tiny):
    result = mtl_core.select(pool=shutil.make_archive("pool", "zip", "pool"), tasks=TASKS, count=8, **tiny)
    Path("pool.zip").unlink()
    inventory = load_inventory(DataSettings(data=fill_batch(result, truth), tasks=TASKS))
    assert (len(inventory.rows), inventory.errors) == (8, {})


@pytest.mark.slow
def test_batch_extends_image_directory_with_renamed_tasks(truth, tiny):
    for path in Path("images").iterdir():
        Path("sorted", *truth.loc[path.name]).mkdir(parents=True, exist_ok=True)
        path.rename(Path("sorted", *truth.loc[path.name], path.name))
    result = mtl_core.select("sorted", pool="pool", tasks=TASKS, count=3, **tiny)
    labels = read_labels(["sorted", fill_batch(result, truth)], tasks=TASKS)
    assert len(labels) == 33
    assert labels == {name: tuple(truth.loc[name]) for name in labels}


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({}, "--pool"),
        ({"data": "labels.csv"}, "30 images"),
        ({"pool": "missing"}, "--pool .*missing"),
        ({"pool": "pool", "out": "batch.xlsx"}, "batch.xlsx"),
        ({"pool": "pool", "label_studio": True}, "--label-names"),
        ({"data": "labels.csv", "pool": "pool", "importance": "color=2"}, "'colour'"),
    ],
)
def test_invalid_input_is_rejected_before_extraction(truth, options, match):
    with pytest.raises(mtl_core.MtlError, match=match):
        mtl_core.select(backbone="no_such_backbone", **options)
