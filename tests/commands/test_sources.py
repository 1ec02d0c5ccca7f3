"""Each command on sources that must be staged: an archive, Parquet, a bucket and a DataFrame."""

import io
import shutil
import uuid
from pathlib import Path

import fsspec
import mlflow
import pandas as pd
import pytest
import yaml
from PIL import Image

import mtl_core
from mtl_core.errors import MtlError
from mtl_core.storage import cache
from tests.storage_formats import (
    archive_directory,
    read_frame,
    read_frame_with_image_bytes,
    upload_directory,
    write_parquet,
)


@pytest.fixture(scope="module")
def workspace(use_store, tmp_path_factory):
    """A directory with the cache and the tracking store that this module's tests share."""
    directory = tmp_path_factory.mktemp("sources")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MTL_CACHE_DIR", str(directory / "cache"))
        use_store(directory / "store", patch)
        yield directory


@pytest.fixture(scope="module")
def sources(workspace, shapes):
    bucket = f"memory://{uuid.uuid4().hex}"
    upload_directory(fsspec.filesystem("memory"), shapes.parent, bucket)
    return {
        "zip": archive_directory(shapes.parent, workspace / "photos"),
        "parquet": write_parquet(read_frame_with_image_bytes(shapes), workspace / "photos.parquet"),
        "bucket": f"{bucket}/labels.csv",
        "frame": read_frame_with_image_bytes(shapes),
    }


@pytest.fixture(scope="module")
def results(sources, tiny):
    """The result of `train`, by source."""
    options = tiny | {"depth": "neck", "epochs": 2}
    return {name: mtl_core.train(sources[name], **options) for name in ("zip", "bucket", "frame")}


def test_train_gives_same_scores_from_every_source(results):
    assert results["zip"].test == results["bucket"].test == results["frame"].test


def test_run_artifacts_name_source_instead_of_cache(sources, results):
    for name, result in results.items():
        directory = Path(mlflow.MlflowClient().download_artifacts(result.run_id, ""))
        data = yaml.safe_load((directory / "settings.yaml").read_text())["data"]
        assert data.endswith("/DataFrame") if name == "frame" else data == str(sources[name])
        image_names = pd.read_csv(directory / "splits.csv").path
        assert image_names.str.startswith(data.removesuffix("labels.csv")).all()
        assert not [path for path in directory.rglob("*.*") if b"/staged/" in path.read_bytes()]


def test_register_and_resume_stage_source_again_after_cache_clear(results):
    cache.clear()
    assert cache.get_usage().size == 0
    assert mtl_core.register(results["zip"].run_id).test == results["zip"].test
    assert mtl_core.train(resume=results["bucket"].run_id, epochs=1).images == results["bucket"].images


def test_dataframe_run_is_registered_and_resumed_after_cache_is_deleted(workspace, results):
    result = results["frame"]
    shutil.rmtree(workspace / "cache/staged")
    assert mtl_core.register(result.run_id).test == result.test
    cache.clear()
    assert mtl_core.train(resume=result.run_id).images == result.images
    assert not list((workspace / "store/mlruns").rglob("*.zip"))


def test_register_requires_same_dataframe_without_its_snapshot(workspace, sources, results):
    result, frame = results["frame"], sources["frame"]
    cache.clear()
    shutil.rmtree(workspace / "store/mtl-studies/tables")
    with pytest.raises(MtlError, match=r"register\(RUN_ID, data=table\)"):
        mtl_core.register(result.run_id)
    with pytest.raises(MtlError, match=r"'bar'.*'rod'"):
        mtl_core.register(result.run_id, data=frame.replace({"shape": {"bar": "rod"}}))
    assert mtl_core.register(result.run_id, data=frame).test == result.test


@pytest.mark.parametrize("name", ["zip", "parquet", "bucket", "frame"])
def test_evaluate_accepts_source(sources, results, name):
    assert mtl_core.evaluate(results["zip"].model_uri, sources[name]).scores == results["zip"].test


def test_evaluate_detects_duplicates_of_archived_images_after_cache_clear(shapes, results):
    frame = read_frame_with_image_bytes(shapes).query("split == 'train'").drop(columns="split")
    frame["image"] = [Image.open(io.BytesIO(content)).resize((64, 64)) for content in frame.image]
    cache.clear()
    assert mtl_core.evaluate(results["zip"].model_uri, frame).trained_on == len(frame)


def test_predict_accepts_every_source(shapes, sources, results):
    bucket = sources["bucket"].removesuffix("/labels.csv")
    urls = [f"{bucket}/images/001.png", f"{bucket}/images/missing.png"]
    path_frame = read_frame(shapes).assign(path=lambda frame: f"{shapes.parent}/" + frame.path)
    inputs = [shapes.parent, sources["zip"], bucket, path_frame, sources["parquet"], sources["frame"], *urls]

    predictions = mtl_core.predict(results["zip"].model_uri, inputs)

    expected, *confidences = predictions.colour_confidence[:540].to_numpy().reshape(6, 90)
    row_orders = [range(90)] * 3 + [sources["frame"].index] * 2
    for actual, row_order in zip(confidences, row_orders, strict=True):
        assert actual == pytest.approx(expected[row_order], abs=1e-3)
    assert predictions.path[90] == f"{sources['zip']}/shapes/images/000.png"
    assert list(predictions.path[540:]) == urls
    assert list(predictions.error[540:]) == ["", "no such file"]


def test_check_names_rows_by_source(workspace, sources, tiny):
    path = write_parquet(pd.concat([sources["frame"], sources["frame"][:1]]), workspace / "duplicate.parquet")
    (duplicates,) = mtl_core.check(path, depth="neck", **tiny).copies
    assert [row.path for row in duplicates] == [f"{path}/row-1.png", f"{path}/row-91.png"]


def test_augmented_table_outlives_cache(workspace, sources):
    table = mtl_core.augment(sources["zip"], out=workspace / "augmented").table
    shutil.rmtree(workspace / "cache/staged")
    assert all((table.parent / path).is_file() for path in pd.read_csv(table).path)
