"""Frames of a model's images are recognized from its run alone, without the originals or the cache."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mtl_core
from tests.conftest import write_shapes


def write_frame(source, destination, rng):
    """Write the next frame of a fixed camera: the same scene, with flicker and sensor noise."""
    pixels = np.asarray(Image.open(source)) * rng.uniform(0.98, 1.02)
    Image.fromarray((pixels + rng.normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8)).save(destination)


def read_splits(run_id):
    return pd.read_csv(mlflow.artifacts.download_artifacts(f"runs:/{run_id}/splits.csv"))


@pytest.fixture(scope="module")
def trained_store(use_store, shapes, tiny, tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("overlap"), np.random.default_rng(0)
    originals, frames = shutil.copytree(shapes.parent, root / "originals"), root / "frames"
    table = pd.read_csv(shapes)[["path", "colour"]]
    table.to_csv(originals / shapes.name, index=False)
    with pytest.MonkeyPatch.context() as patch:
        use_store(root / "store", patch)
        result = mtl_core.train(originals / shapes.name, name="shapes", epochs=1, depth="neck", **tiny)
        splits = read_splits(result.run_id)
    frames.mkdir()
    splits["frame"] = [frames / f"{digest[:12]}.png" for digest in splits.sha256]
    for source, destination in zip(splits.path, splits.frame, strict=True):
        write_frame(source, destination, rng)
    splits[["frame", "colour"]].rename(columns={"frame": "path"}).to_csv(frames / "labels.csv", index=False)
    shutil.rmtree(originals)
    return SimpleNamespace(result=result, splits=splits, frame_table=frames / "labels.csv")


@pytest.fixture
def trained(trained_store, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", trained_store.result.links.tracking_uri)
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    return trained_store


def get_frames(trained, split):
    return set(map(str, trained.splits.frame[trained.splits.split == split]))


def test_evaluate_scores_only_frames_of_test_images(trained):
    result = mtl_core.evaluate(trained.result.model_uri, trained.frame_table)
    assert set(result.answers.path) == get_frames(trained, "test")
    assert result.trained_on == trained.result.images["train"] + trained.result.images["val"]


def test_evaluate_without_groups_scores_every_frame(trained):
    assert mtl_core.evaluate(trained.result.model_uri, trained.frame_table, group="none").images == 90


def test_compare_scores_only_frames_of_test_images(trained):
    model_uri = trained.result.model_uri
    assert mtl_core.compare(model_uri, model_uri, trained.frame_table).images == trained.result.images["test"]


@pytest.mark.slow
def test_frames_inherit_splits_of_run_before_last(trained, tiny, tmp_path, monkeypatch):
    other_table = write_shapes(tmp_path / "other", 60, seed=1)
    options = {"name": "shapes", "tasks": "colour", "epochs": 1, "depth": "neck"} | tiny
    mtl_core.train(other_table, **options)
    splits = read_splits(mtl_core.train(trained.frame_table, **options).run_id)
    for split in ("train", "val", "test"):
        assert set(splits.path[splits.split == split]) == get_frames(trained, split)


@pytest.mark.slow
def test_promotion_ignores_test_frames_of_champion_training_images(trained, tiny, tmp_path):
    table = trained.splits[["frame", "colour", "split"]].rename(columns={"frame": "path"})
    table.loc[table.index[table.split == "train"][:6], "split"] = "test"
    table.to_csv(tmp_path / "new.csv", index=False)
    result = mtl_core.train(tmp_path / "new.csv", name="shapes", promote=True, epochs=1, depth="neck", **tiny)
    assert result.promotion.images == result.images["test"] - 6 == trained.result.images["test"]


@pytest.mark.slow
def test_promotion_is_refused_without_champion_fingerprints(
    client, writable_shapes, tiny, tmp_path, monkeypatch
):
    options = {"name": "shapes", "tasks": "colour", "depth": "neck"} | tiny
    champion = mtl_core.train(writable_shapes, epochs=1, **options)
    mtl_core.promote(champion.model_uri)
    (Path.from_uri(client.get_run(champion.run_id).info.artifact_uri) / "fingerprints.npz").unlink()
    table = pd.read_csv(writable_shapes)
    removed_row = table.index[table.split == "train"][0]
    (writable_shapes.parent / table.path[removed_row]).unlink()
    table.drop(removed_row).to_csv(writable_shapes, index=False)
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "empty-cache"))

    promotion = mtl_core.train(writable_shapes, epochs=1, promote=True, **options).promotion

    assert (promotion.promoted, promotion.images) == (False, 0)
    assert "1 image " in promotion.reason
