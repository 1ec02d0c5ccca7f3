"""`mtl clean` through a tracking server."""

import shlex
import subprocess
import sys

import mlflow
import pytest

import mtl_core
from mtl_core import MtlError
from mtl_core.inference.task import Task
from mtl_core.tracking import registry
from mtl_core.tracking.runs import Run

pytestmark = pytest.mark.slow


def test_clean_on_server_needs_name_and_prints_command_that_purges_files(server, tmp_path):
    client, trials = mlflow.MlflowClient(), []
    experiment_id = client.create_experiment("shop")
    for name, status in [("shop", "FINISHED")] * 2 + [("shop", "RUNNING")] * 2 + [("other", "FINISHED")]:
        study = Run.start(experiment_id, "study", {"mtl.kind": "tune"})
        trials.append(study.start_child("trial", {"mtl.kind": "trial", "state": "pruned"}))
        trials[-1].write_artifact("checkpoint.safetensors", "weights")
        model = client.create_logged_model(experiment_id, "model", study.id, {"mtl.family": study.id})
        (tmp_path / "model.onnx").write_text("graph")
        client.log_model_artifact(model.model_id, str(tmp_path / "model.onnx"))
        client.finalize_logged_model(model.model_id, "READY")
        tasks = [Task("colour", ("red", "blue"))]
        registry.register_model(
            model.model_uri, name=name, run_id=study.id, tasks=tasks, scores={}, description=""
        )
        client.create_logged_model(experiment_id, "uploading", study.id, {"mtl.family": study.id})
        study.set_status(status)
    with pytest.raises(MtlError, match="--name"):
        mtl_core.clean(yes=True)

    result = mtl_core.clean(name="shop", keep=1, yes=True)

    assert {item.id for item in result.items} == {"models:/shop/2", trials[0].id, trials[1].id}
    assert len(list((tmp_path / "served").rglob("checkpoint.safetensors"))) == len(trials)
    assert client.get_registered_model("shop").tags == {}

    command = result.purge_command.replace(
        "DATABASE_URI", shlex.quote(f"sqlite:///{tmp_path}/store/mlflow.db")
    )
    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)
    assert len(list((tmp_path / "served").rglob("checkpoint.safetensors"))) == len(trials) - 2
    assert len(list((tmp_path / "served").rglob("model.onnx"))) == len(trials) - 1
