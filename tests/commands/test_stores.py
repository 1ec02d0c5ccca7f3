"""The commands' effects on a store, and on the calling process."""

import logging
import os
import shutil

import mlflow
import pytest

import mtl_core
from mtl_core import MtlError
from mtl_core.data.demo import write_demo


def get_mlflow_state():
    variables = {name: value for name, value in os.environ.items() if "MLFLOW" in name}
    return variables, logging.getLogger("mlflow").level


@pytest.mark.slow
def test_study_resumes_in_renamed_store_with_uri_options(
    client, list_children, shapes, tiny, tmp_path, monkeypatch
):
    previous_root = tmp_path / "store"
    table_path = shutil.copytree(shapes.parent, previous_root / "shapes") / shapes.name
    options = tiny | {"backbone_file": shutil.copy(tiny["backbone_file"], previous_root)}
    study = mtl_core.tune(table_path, trials=2, epochs=1, prune=False, **options)
    (other_run_id,) = {run.info.run_id for run in list_children(client, study.run_id)} - {study.best.run_id}
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(previous_root.rename(tmp_path / "renamed"))
    # MLflow caches one engine per URI, so no other test may use this relative one.
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db?timeout=29")
    assert mtl_core.register(other_run_id).version == 2
    assert sum(mtl_core.tune(resume=study.run_id, trials=3).trials.values()) == 3
    assert mlflow.pyfunc.load_model("models:/shapes@champion").metadata.run_id == study.blend.run_id
    assert len(mtl_core.predict("models:/shapes@champion", shapes.parent / "images/000.png")) == 1
    assert not previous_root.exists()
    tags = mlflow.MlflowClient().get_model_version("shapes", "1").tags
    assert tags["test/colour"] == f"{study.test['colour'].accuracy:.1%} accuracy"


def test_demo_is_rejected_for_real_model_without_side_effects(client, tiny, tmp_path, monkeypatch):
    project_run_id = client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", project_run_id)
    expected_state = get_mlflow_state()
    result = mtl_core.train(write_demo(tmp_path / "animals", count=60), depth="neck", epochs=1, **tiny)
    with pytest.raises(MtlError, match=f"{result.name}.*--data"):
        mtl_core.train(name=result.name, promote=True, epochs=1, **tiny)
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert [run.info.run_id for run in runs] == [project_run_id]
    assert get_mlflow_state() == expected_state
