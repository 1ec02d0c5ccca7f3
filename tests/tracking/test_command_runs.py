from pathlib import Path

import pytest

from mtl_core.tracking import store
from mtl_core.tracking.command_runs import start_command_run


@pytest.fixture
def create_project_run(client, monkeypatch):
    """Create a run and export its ID, as `mlflow run` does before it starts a command."""

    def create(experiment_id="0", **tags):
        run = client.create_run(experiment_id, tags={"mlflow.project.entryPoint": "tune", **tags})
        monkeypatch.setenv("MLFLOW_RUN_ID", run.info.run_id)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
        return run.info.run_id

    return create


@pytest.mark.parametrize("experiment_name", [None, "custom", "Default"])
def test_project_run_moves_to_experiment_of_direct_run(client, create_project_run, experiment_name):
    direct_run = start_command_run("tune", experiment_name, "shapes")
    project_run_id = create_project_run()
    project_run = start_command_run("tune", experiment_name, "shapes")
    assert client.get_experiment(project_run.experiment_id).name == (experiment_name or "shapes")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    experiment_ids = {run.info.run_id: run.info.experiment_id for run in runs}
    assert experiment_ids == dict.fromkeys([direct_run.id, project_run_id], direct_run.experiment_id)
    direct_run.write_artifact("note.txt", "")
    project_run.write_artifact("note.txt", "")
    assert len({path.parents[2] for path in Path().rglob("note.txt")}) == 1


def test_project_run_keeps_explicit_experiment(client, create_project_run, monkeypatch):
    experiment_id = client.create_experiment("custom")
    create_project_run(experiment_id)
    assert start_command_run("tune", None, "shapes").experiment_id == experiment_id
    create_project_run(**{"mlflow.parentRunId": client.create_run("0").info.run_id})
    assert start_command_run("tune", None, "shapes").experiment_id == "0"
    create_project_run()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "Default")
    assert start_command_run("tune", None, "shapes").experiment_id == "0"
    assert client.get_experiment_by_name("shapes") is None


def test_project_run_becomes_link_when_experiments_conflict(client, create_project_run):
    project_run_id = create_project_run(client.create_experiment("custom"))
    run = start_command_run("tune", "other", "shapes")
    link_run = client.get_run(project_run_id)
    assert (link_run.info.run_name, link_run.info.status) == ("link to tune shapes", "FINISHED")
    assert f"(#/experiments/{run.experiment_id}/runs/{run.id}?" in link_run.data.tags["mlflow.note.content"]


def test_project_run_keeps_existing_artifacts(client, create_project_run):
    store.colocate_artifacts("0")  # The empty database was created in another directory.
    client.log_text(create_project_run(), "text", "earlier.txt")
    assert start_command_run("train", None, "shapes").read_artifact("earlier.txt") == "text"


def test_project_run_keeps_existing_children(client, create_project_run):
    project_run_id = create_project_run()
    child_id = client.create_run("0", tags={"mlflow.parentRunId": project_run_id}).info.run_id
    run = start_command_run("train", None, "shapes")
    assert (run.id, [child.id for child in run.list_children()]) == (project_run_id, [child_id])
