"""Safeguards against reporting or promoting a misleading result under the default settings."""

from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtl_core
from mtl_core.evaluation.label_mapping import translate_cells
from mtl_core.inference.task import Task
from tests.conftest import write_shapes


@pytest.fixture(scope="module")
def train_options(tiny):
    return tiny | {"depth": "neck", "epochs": 6, "lr": 5e-3}


@pytest.fixture(scope="module")
def champion_store(use_store, tmp_path_factory, shapes, train_options):
    """A store with one champion."""
    directory = tmp_path_factory.mktemp("champion")
    with pytest.MonkeyPatch.context() as patch:
        use_store(directory / "store", patch)
        result = mtl_core.train(shapes, tasks="colour", refit=False, **train_options)
        return SimpleNamespace(uri=mlflow.get_tracking_uri(), result=result)


@pytest.fixture
def champion(champion_store, tmp_path, monkeypatch):
    """The champion's training result, with its store selected."""
    mlflow.set_tracking_uri(None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", champion_store.uri)
    monkeypatch.chdir(tmp_path)
    return champion_store.result


def test_imbalanced_task_is_ranked_by_balanced_accuracy(client, tmp_path, train_options):
    table_path = write_shapes(tmp_path / "imbalanced", 300)
    table = pd.read_csv(table_path)
    table["fault"] = np.where(table.colour == "red", "cracked", "intact")
    table = table[(table.fault == "intact") | (table.index % 21 == 0)]
    table[["path", "fault", "split"]].to_csv(table_path, index=False)
    result = mtl_core.train(table_path, **train_options | {"epochs": 1, "lr": 1e-3})
    assert result.val["fault"].commonest > 0.9
    metrics = client.get_run(result.run_id).data.metrics
    assert metrics["best_val_score"] == result.val["fault"].balanced_accuracy
    assert result.test["fault"].balanced_accuracy > 0.75


def test_model_below_baseline_gets_no_alias(client, writable_shapes, train_options):
    table = pd.read_csv(writable_shapes)[["path", "warmth", "split"]]
    inverted = table.warmth.map({"warm": "cool", "cool": "warm"}).where(table.split == "train", table.warmth)
    table.assign(warmth=inverted).to_csv(writable_shapes, index=False)
    result = mtl_core.train(writable_shapes, promote=True, **train_options)
    assert (result.alias, result.promotion.promoted) == (None, False)
    assert "no better than guessing" in repr(result)
    table.to_csv(writable_shapes, index=False)
    assert mtl_core.train(writable_shapes, **train_options).alias == "champion"


def test_champion_score_survives_label_respelling(champion, writable_shapes, train_options):
    writable_shapes.write_text(writable_shapes.read_text().replace("red", "Red"))
    result = mtl_core.train(writable_shapes, tasks="colour", promote=True, **train_options)
    assert result.promotion.champion_score == champion.test["colour"].accuracy > 0.8
    assert not result.promotion.promoted


@pytest.mark.parametrize(
    ("challenger_labels", "expected_for_challenger", "expected_for_champion"),
    [
        (["Rat", "cat"], ["Rat", "cat"], ["rat", "cat"]),
        (["rat", "cat", "dog"], ["rat", "cat", "dog"], ["rat", "cat", "dog"]),
        (["rats", "cat"], ["", "cat"], ["", "cat"]),
        (["rat", "Rat", "cat"], ["rat", "Rat", "cat"], ["rat", "Rat", "cat"]),
    ],
)
def test_only_new_label_counts_against_champion(
    challenger_labels, expected_for_challenger, expected_for_champion
):
    cells = translate_cells(challenger_labels, Task("a", tuple(challenger_labels)), Task("a", ("rat", "cat")))
    assert cells == (expected_for_challenger, expected_for_champion)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_evaluation_metrics_are_prefixed_by_their_split(champion, shapes, split):
    run_id = mtl_core.evaluate(champion.model_uri, shapes, split=split).run_id
    assert {key.partition("_")[0] for key in mlflow.get_run(run_id).data.metrics} == {split}


def test_scores_are_also_reported_without_train_related_rows(client, writable_shapes, train_options):
    generator = np.random.default_rng(0)
    for row in range(4):  # Test row 24 + row has the same labels as training row `row`.
        paths = [writable_shapes.parent / f"images/{index:03}.png" for index in (row, 24 + row)]
        scene = np.asarray(Image.open(paths[0]).resize((256, 256)))
        for frame, path in enumerate(paths):
            pixels = np.clip(scene + generator.normal(6 * frame, 4, scene.shape), 0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    result = mtl_core.train(writable_shapes, tasks="colour", group="none", **train_options | {"epochs": 1})
    assert (result.test["colour"].images, result.without_relatives["colour"].images) == (18, 14)
    assert "no related image in training" in repr(result)
    assert "no related image in training" in mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")
