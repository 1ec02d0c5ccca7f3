import shutil

import mlflow
import pandas as pd
import pytest
from PIL import Image, ImageOps

import mtl_core


@pytest.fixture(scope="module")
def training_table(shapes, tmp_path_factory):
    """A copy of the shapes dataset, whose files a test may remove and restore."""
    return shutil.copytree(shapes.parent, tmp_path_factory.mktemp("study") / "shapes") / shapes.name


@pytest.fixture(scope="module")
def tune_result(use_store, training_table, tiny):
    with pytest.MonkeyPatch.context() as patch:
        use_store(training_table.parent.parent, patch)
        return mtl_core.tune(training_table, trials=1, epochs=1, depth="neck", blend=False, **tiny)


@pytest.fixture
def model(tune_result, monkeypatch):
    """The result of the study, with its store as the current one."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tune_result.links.tracking_uri)
    return tune_result


@pytest.fixture(scope="module")
def resized_rows(shapes, tmp_path_factory):
    """The rows of the shapes dataset, each with an enlarged JPEG instead of its PNG."""
    rows, directory = pd.read_csv(shapes), tmp_path_factory.mktemp("resized")
    jpeg_paths = [directory / f"{row}.jpg" for row in rows.index]
    for png_path, jpeg_path in zip(rows.path, jpeg_paths, strict=True):
        Image.open(shapes.parent / png_path).resize((96, 96)).save(jpeg_path, quality=95, subsampling=0)
    return rows.assign(path=jpeg_paths)


@pytest.fixture(scope="module")
def resized_table(resized_rows, tmp_path_factory):
    table = tmp_path_factory.mktemp("tables") / "resized.csv"
    resized_rows.drop(columns="split").to_csv(table, index=False)
    return table


def test_evaluate_excludes_resized_duplicates_of_seen_images(model, resized_table):
    result = mtl_core.evaluate(model.model_uri, resized_table)

    assert (result.images, result.trained_on) == (18, 54)
    assert not any("can't be found" in note for note in result.notes)
    html = mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")
    assert "18 test" in html
    assert result.run_id in html
    assert mlflow.get_run(result.run_id).info.experiment_id == mlflow.get_run(model.run_id).info.experiment_id


def test_evaluate_excludes_same_label_mirror_image_and_roboflow_variant(
    writable_shapes, client, tiny, tmp_path
):
    rows, directory = pd.read_csv(writable_shapes)[["path", "shape", "split"]], writable_shapes.parent
    (directory / rows.path[2]).rename(directory / "x_png.rf.a1.png")
    rows.loc[2, "path"] = "x_png.rf.a1.png"
    rows.to_csv(writable_shapes, index=False)
    model_uri = mtl_core.train(writable_shapes, epochs=1, depth="neck", **tiny).model_uri
    for row in (0, 1):  # Both are discs.
        ImageOps.mirror(Image.open(directory / rows.path[row])).save(tmp_path / f"{row}.png")
    Image.open(directory / rows.path[2]).rotate(20).save(tmp_path / "x_png.rf.b2.png")
    (tmp_path / "new.csv").write_text("path,shape\n0.png,disc\n1.png,bar\nx_png.rf.b2.png,disc")

    result = mtl_core.evaluate(model_uri, tmp_path / "new.csv")

    assert (result.images, result.trained_on) == (1, 2)


def test_promotion_excludes_duplicates_of_champion_training_images(model, resized_rows, tiny, tmp_path):
    rows = resized_rows.copy()
    rows.loc[:5, "split"] = "test"
    rows.to_csv(tmp_path / "new.csv", index=False)
    result = mtl_core.train(tmp_path / "new.csv", name="shapes", promote=True, epochs=1, depth="neck", **tiny)
    assert (result.images["test"], result.promotion.images, result.promotion.new_rows) == (24, 18, 0)


def test_evaluate_rejects_subset_of_model_tasks(model, shapes):
    with pytest.raises(mtl_core.MtlError, match=r"--tasks.*warmth, colour, shape"):
        mtl_core.evaluate(model.model_uri, shapes, tasks="shape")


def test_evaluate_accepts_model_tasks_in_any_order_and_case(model, shapes):
    assert mtl_core.evaluate(model.model_uri, shapes, tasks="Shape,colour,warmth").images == 18


def test_evaluate_matches_deleted_original_from_cache_or_run(
    training_table, model, resized_table, tmp_path, monkeypatch
):
    image_directory = training_table.parent / "images"
    backup_directory = shutil.copytree(image_directory, tmp_path / "backup")
    (image_directory / "000.png").unlink()
    (image_directory / "024.png").replace(image_directory / "001.png")  # a test image over a training image
    try:
        with_cache = mtl_core.evaluate(model.model_uri, resized_table)
        monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
        without_cache = mtl_core.evaluate(model.model_uri, resized_table)
    finally:
        shutil.copytree(backup_directory, image_directory, dirs_exist_ok=True)

    assert (with_cache.images, with_cache.trained_on) == (18, 54)
    assert (without_cache.images, without_cache.trained_on) == (18, 54)
    assert not any("can't be found" in note for note in without_cache.notes)


def test_model_without_fingerprints_requires_group_and_matches_by_digest(
    model, writable_shapes, use_store, tmp_path, monkeypatch
):
    model_directory = mlflow.artifacts.download_artifacts(model.model_uri, dst_path=str(tmp_path / "model"))
    use_store(tmp_path / "other", monkeypatch)
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    pd.read_csv(writable_shapes).drop(columns="split")[1:].to_csv(writable_shapes, index=False)

    with pytest.raises(mtl_core.MtlError, match=r"(?s)1 image .*MLFLOW_TRACKING_URI.*--group none$"):
        mtl_core.evaluate(model_directory, writable_shapes)
    with pytest.raises(mtl_core.MtlError, match=r"(?s)1 image .*MLFLOW_TRACKING_URI.*--group none$"):
        mtl_core.compare(model_directory, model_directory, writable_shapes)
    result = mtl_core.evaluate(model_directory, writable_shapes, group="none")

    assert (result.images, result.trained_on) == (18, 53)
    assert any("1 image that the model" in note for note in result.notes)
