import hashlib
import json
import logging
import os
import re
from importlib.metadata import Distribution, PackageNotFoundError
from pathlib import Path

import mlflow
import numpy as np
import onnxruntime
import pytest

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError, StoreError
from mtl_core.inference.decoder import Decoder
from mtl_core.tracking.models import Provenance, load_model, log_model
from tests.colour_model import PROVENANCE

pytest_plugins = ["tests.colour_model"]


def test_loaded_model_exposes_tasks_logits_and_provenance(shared_model_directory, photos):
    model = load_model(str(shared_model_directory))
    assert type(model.decoder) is Decoder
    assert [task.name for task in model.tasks] == ["colour", "shade"]
    assert model.provenance == PROVENANCE
    images = [ImageRef(str(photo), hashlib.sha256(photo.read_bytes()).hexdigest()) for photo in photos]
    np.testing.assert_allclose(model.compute_logits(iter(images))[0], [2, 0, 0, 3, 2], atol=1e-5)
    assert model.compute_logits([]).shape == (0, 5)
    photos[1].write_text("not an image")
    with pytest.raises(MtlError, match="写真"):
        model.compute_logits(images)


def test_log_model_is_silent_and_leaves_active_run_unchanged(
    client, create_run, make_bundle, capfd, recwarn, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in "uv.lock", "pyproject.toml":
        (tmp_path / name).write_text("")
    run_id, last_model, level = create_run(), mlflow.last_logged_model(), logging.getLogger("mlflow").level
    with mlflow.start_run(create_run()) as user_run:
        environment = dict(os.environ)
        uri = log_model(run_id, make_bundle(), Provenance())
        assert load_model(uri).run_id == run_id
        assert mlflow.active_run() is user_run
        assert dict(os.environ) == environment
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    assert logging.getLogger("mlflow").level == level
    assert str(mlflow.last_logged_model()) == str(last_model)
    assert not client.get_run(user_run.info.run_id).outputs.model_outputs
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert [f"models:/{output.model_id}" for output in run.outputs.model_outputs] == [uri]
    assert "uv.lock" not in [file.path for file in mlflow.artifacts.list_artifacts(uri)]
    assert load_model(f"runs:/{run_id}/model").run_id == run_id


def test_log_model_fails_pending_models_and_is_idempotent(client, create_run, make_bundle, monkeypatch):
    study, killed, winner, unrelated = (create_run() for _ in range(4))
    for trial in killed, winner:
        client.set_tag(trial, "mlflow.parentRunId", study)
    with monkeypatch.context() as patch:  # A process that is killed never finalizes its model.
        patch.setattr(mlflow.MlflowClient, "finalize_logged_model", lambda *args: None)
        for run_id in killed, unrelated:
            log_model(run_id, make_bundle(), Provenance())
    uri = log_model(winner, make_bundle(), Provenance())
    assert log_model(winner, make_bundle(), Provenance()) == uri
    assert log_model(killed, make_bundle(), Provenance()) != uri
    models = client.search_logged_models([client.get_run(study).info.experiment_id])
    assert sorted((model.source_run_id, model.status) for model in models) == sorted(
        [(killed, "FAILED"), (killed, "READY"), (winner, "READY"), (unrelated, "PENDING")]
    )


def test_unwritable_artifact_store_is_named(client, create_run, make_bundle, tmp_path):
    (tmp_path / "artifacts").write_text("a file instead of the directory")
    with pytest.raises(StoreError, match=re.escape((tmp_path / "artifacts").as_uri())):
        log_model(create_run(), make_bundle(), Provenance())


@pytest.mark.parametrize(
    "uri", ["models:/no@champion", "models:/no/1", "models:/no", "models:/", "runs:/0/model", "no", "x://y"]
)
def test_unknown_uri_error_names_the_store(uri, client):
    with pytest.raises(MtlError, match="MLFLOW_TRACKING_URI") as raised:
        load_model(uri)
    assert client.tracking_uri in str(raised.value)


def test_corrupt_store_error_gives_the_cause(client, tmp_path, monkeypatch):
    (tmp_path / "junk.db").write_text("junk" * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.as_posix()}/junk.db")
    with pytest.raises(MtlError, match=r"junk\.db.*not a database"):
        load_model("models:/animals@champion")


def test_load_model_creates_no_database(client, model_copy, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    for uri in "models:/animals@champion", "models:/m-1", "runs:/1/model":
        with pytest.raises(MtlError, match=r"elsewhere.mlflow\.db.*MLFLOW_TRACKING_URI"):
            load_model(uri)
    assert len(load_model(str(model_copy)).tasks) == 2
    assert not list((tmp_path / "elsewhere").iterdir())


@pytest.mark.parametrize(
    ("metadata", "pattern"), [("mtl_core_format: 99", "99.*Upgrade"), ("other: 1", "mtl_core_format")]
)
def test_newer_or_foreign_model_is_rejected_before_import(model_copy, metadata, pattern):
    mlmodel_file = model_copy / "MLmodel"
    mlmodel_file.write_text(re.sub(r"mtl_core_format: \d+", metadata, mlmodel_file.read_text()))
    for file_name in "pyfunc.py", "artifacts/inference/__init__.py":
        (model_copy / file_name).write_text("raise SystemExit('it ran')")
    with pytest.raises(MtlError, match=pattern):
        load_model(str(model_copy))


def test_corrupt_model_is_reported(model_copy):
    next(model_copy.rglob("model.onnx")).write_bytes(b"junk")
    with pytest.raises(MtlError, match="mtl register"):
        load_model(str(model_copy))
    (model_copy / "MLmodel").unlink()
    with pytest.raises(MtlError, match="MLmodel"):
        load_model(str(model_copy))


def test_log_model_pins_modules_installed_under_other_distribution_names(
    create_run, make_bundle, monkeypatch
):
    find_distribution = Distribution.from_name

    def find_other_distribution(name):
        if name in ("mlflow", "onnxruntime"):  # as with mlflow-skinny and onnxruntime-gpu
            raise PackageNotFoundError(name)
        return find_distribution(name)

    monkeypatch.setattr(Distribution, "from_name", find_other_distribution)
    monkeypatch.setattr(onnxruntime, "__version__", "1.99.0+cu130")
    uri = log_model(create_run(), make_bundle(), Provenance())
    requirements = Path(mlflow.artifacts.download_artifacts(uri), "requirements.txt").read_text().split()
    assert {f"mlflow-skinny=={mlflow.__version__}", "onnxruntime==1.99.0"} <= set(requirements)


def test_packaging_error_is_not_reported_as_store_error(create_run, make_bundle):
    bundle_directory = make_bundle()
    (bundle_directory / "model.json").write_text("{}")
    with pytest.raises(KeyError, match="image_size"):
        log_model(create_run(), bundle_directory, Provenance())


def test_logged_model_stores_its_id_and_format(model_uri):
    directory = Path(mlflow.artifacts.download_artifacts(model_uri))
    mlmodel = mlflow.models.Model.load(directory)
    assert mlmodel.model_id == mlmodel.model_uuid == model_uri.removeprefix("models:/")
    metadata = json.loads((directory / "artifacts/bundle/model.json").read_bytes())
    assert list(metadata) == ["format", "image_size", "decoder", "intensity"]
    assert metadata["format"] == mlmodel.metadata["mtl_core_format"] == 3


def test_provenance_round_trips_with_stored_keys():
    provenance = Provenance(["a"], ["b"], {"c": ["x"]}, ["d"], True, ["g"])
    stored = {
        "trained_on": ["a"],
        "chosen_on": ["b"],
        "label_names": {"c": ["x"]},
        "grouped_by": ["d"],
        "heic": True,
        "tested_on": ["g"],
    }
    assert provenance.to_dict() == stored
    assert Provenance.from_dict(stored) == provenance
