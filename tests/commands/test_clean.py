"""`mtl clean` on real stores: what it deletes, and what it must leave."""

import json
import shutil
from pathlib import Path

import mlflow
import pytest
from click.testing import CliRunner
from filelock import FileLock

import mtl_core
from mtl_core import MtlError
from mtl_core.cli import prompts
from mtl_core.cli.main import cli
from mtl_core.commands import register
from mtl_core.commands.clean import run_clean
from mtl_core.inference.task import Task
from mtl_core.settings.commands import CleanSettings
from mtl_core.tracking import registry, store
from mtl_core.tracking.cleanup import apply_deletions, find_deletions
from mtl_core.tracking.locks import get_run_lock_path, mark_run_in_use
from mtl_core.tracking.relocation import parse_local_path
from mtl_core.tracking.runs import Run

FILE_SIZE = 1000


def start_study(status="FINISHED"):
    store.prepare_store()
    study = Run.start(store.get_or_create_experiment("shop", "shop"), "tune shop", {"mtl.kind": "tune"})
    study.write_artifact("splits.csv", "x" * FILE_SIZE)
    study.set_status(status)
    return study


def add_trial(study, state="pruned"):
    trial = study.start_child("trial", {"mtl.kind": "trial", "state": state})
    trial.write_artifact("checkpoint.safetensors", "x" * FILE_SIZE)
    return trial


def add_model(run, status="READY", tags=None):
    client = mlflow.MlflowClient()
    tags = {"mtl.family": run.get_study_run().id} if tags is None else tags
    model = client.create_logged_model(run.experiment_id, "model", run.id, tags)
    directory = parse_local_path(model.artifact_location)
    directory.mkdir(parents=True)
    (directory / "model.onnx").write_text("x" * FILE_SIZE)
    return model if status == "PENDING" else client.finalize_logged_model(model.model_id, status)


def add_version(run, name="shop", model=None):
    model_uri, tasks = (model or add_model(run)).model_uri, [Task("colour", ("red", "blue"))]
    return registry.register_model(
        model_uri, name=name, run_id=run.id, tasks=tasks, scores={}, description=""
    )


def add_versions(count):
    study = start_study()
    return [add_version(add_trial(study, "complete")) for _ in range(count)]


def list_artifacts(directory="."):
    return {path.relative_to(directory) for path in Path(directory, "mlruns").rglob("*") if path.is_file()}


def list_ids(result):
    return {item.id for item in result.items}


def test_clean_deletes_listed_files_only_with_yes(client):
    versions, study = add_versions(4), start_study()
    trial, model = add_trial(study), add_model(study, "PENDING")
    files = list_artifacts()

    listing = mtl_core.clean(keep=2)
    assert (listing.deleted, listing.byte_count, list_artifacts()) == (False, 3 * FILE_SIZE, files)
    assert list_ids(listing) == {versions[1].uri, trial.id, model.model_id}

    assert mtl_core.clean(keep=2, yes=True).items == listing.items
    assert len(files - list_artifacts()) == 3
    assert [int(version.version) for version in client.search_model_versions()] == [4, 3, 1]
    assert client.get_run(trial.id).info.lifecycle_stage == "deleted"
    assert mtl_core.clean(keep=2).items == []


@pytest.mark.slow
def test_clean_keeps_aliases_previous_champion_and_newest_versions(client):
    versions = add_versions(9)
    registry.promote_version(versions[3])
    client.set_registered_model_alias("shop", "staging", "2")
    client.copy_model_version(versions[4].uri, "copy")
    assert list_ids(mtl_core.clean()) == {versions[2].uri, versions[5].uri}


@pytest.mark.slow
def test_clean_keeps_model_of_kept_version_with_other_name(client):
    study = start_study()
    add_version(add_trial(study, "complete"))
    model = add_model(trial := add_trial(study))
    old_version = add_version(trial, model=model)
    add_version(trial, "other", model)
    add_version(add_trial(study, "complete"))
    files = list_artifacts()
    assert list_ids(mtl_core.clean(keep=1, yes=True)) == {old_version.uri}
    assert list_artifacts() == files


def test_clean_keeps_trials_that_resume_or_a_model_needs(client):
    study = start_study()
    add_trial(start_study("KILLED"))
    add_model(add_trial(study))
    start_study().log(params={"start_from": add_trial(study).id})
    unused = add_trial(study)
    assert list_ids(mtl_core.clean()) == {unused.id}


def test_clean_skips_runs_in_use(client):
    training, registered = start_study(), add_trial(start_study())
    expected = {
        add_trial(training).id,
        add_model(training, "PENDING").model_id,
        registered.id,
        add_model(registered, "PENDING").model_id,
    }
    with FileLock(get_run_lock_path(training.id)), mark_run_in_use(registered.get_study_run().id):
        assert mtl_core.clean().items == []
    assert list_ids(mtl_core.clean()) == expected


def test_clean_skips_model_that_register_uploads_to_refit_run(client, monkeypatch):
    study = start_study()
    model = add_model(study.start_child("every row", {"mtl.kind": "train"}), "PENDING")
    monkeypatch.setattr(register, "_publish_run", lambda *_: mtl_core.clean())
    assert mtl_core.register(add_trial(study, "complete").id).items == []
    assert list_ids(mtl_core.clean()) == {model.model_id}


def test_apply_deletions_skips_study_that_came_into_use(client):
    study = start_study()
    for _ in range(3):
        add_version(add_trial(study, "complete"))
    add_model(add_trial(study), "FAILED")
    deletions, files = find_deletions(1, None), list_artifacts()
    assert len({deletion.category for deletion in deletions}) == 3
    with mark_run_in_use(study.id):
        assert (apply_deletions(deletions), list_artifacts()) == ([], files)


def test_clean_ignores_records_of_other_tools(client):
    study = start_study()
    study.start_child("trial", {"state": "pruned"})
    add_model(study, "FAILED", tags={})
    client.create_registered_model("foreign")
    for _ in range(3):
        client.create_model_version("foreign", add_model(study, tags={}).model_uri)
    assert mtl_core.clean(keep=1).items == []


@pytest.mark.slow
def test_clean_skips_version_promoted_during_prompt(client):
    old_version = add_versions(3)[1]
    result = run_clean(CleanSettings(keep=1), lambda _: bool(registry.promote_version(old_version)))
    assert (result.items, [item.id for item in result.skipped]) == ([], [old_version.uri])


@pytest.mark.parametrize(
    ("copy_type", "freed_count"),
    [
        ("directory", 2),
        pytest.param("database", 2, marks=pytest.mark.slow),
        pytest.param("symlink", 0, marks=pytest.mark.slow),
        pytest.param("sibling", 0, marks=pytest.mark.slow),
    ],
)
def test_clean_in_copy_leaves_original_intact(client, tmp_path, monkeypatch, copy_type, freed_count):
    add_versions(3)
    add_trial(start_study())
    original, copy = Path.cwd(), tmp_path / "copy"
    database = original / "backup.db" if copy_type == "sibling" else copy / "mlflow.db"
    copy.mkdir()
    shutil.copy(original / "mlflow.db", database)
    if copy_type == "directory":
        shutil.copytree(original, copy, dirs_exist_ok=True)
    elif copy_type == "symlink":
        (copy / "mlruns").symlink_to(original / "mlruns")
    files, database_bytes = list_artifacts(original), (original / "mlflow.db").read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{database.as_posix()}")

    result = mtl_core.clean(keep=1, yes=True)

    assert (len(result.items), result.byte_count) == (2, freed_count * FILE_SIZE)
    assert len(files - list_artifacts(database.parent)) == freed_count
    assert (list_artifacts(original), (original / "mlflow.db").read_bytes()) == (files, database_bytes)


@pytest.mark.slow
def test_clean_leaves_versions_of_separate_registry(client, empty_database, tmp_path, monkeypatch):
    add_versions(3)
    registry_path = shutil.copy("mlflow.db", tmp_path / "registry.db")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{registry_path.as_posix()}")
    assert mtl_core.clean(keep=1).items == []


def test_clean_command_needs_terminal_or_yes(client, monkeypatch):
    trial, runner = add_trial(start_study()), CliRunner()
    files = list_artifacts()
    refused = runner.invoke(cli, ["clean", "--keep", "2"], input="y\n")
    assert (refused.exit_code, refused.stderr.split()[-5:]) == (1, ["mtl", "clean", "--yes", "--keep", "2"])
    monkeypatch.setattr(prompts, "_has_terminal", lambda: True)
    assert runner.invoke(cli, ["clean", "--yes", "false"], input="\n").exit_code == 1
    assert list_artifacts() == files
    confirmed = runner.invoke(cli, ["clean", "--json"], input="y\n")
    assert [item["id"] for item in json.loads(confirmed.stdout)["items"]] == [trial.id]
    assert len(files - list_artifacts()) == 1


@pytest.mark.parametrize(
    ("options", "pattern"), [({"keep": 0}, "keep"), ({"yes": "no"}, "'no'"), ({"name": "shpo"}, "'shpo'")]
)
def test_clean_rejects_invalid_options(client, options, pattern):
    with pytest.raises(MtlError, match=pattern):
        mtl_core.clean(**options)


@pytest.mark.slow
def test_cleaned_study_can_be_extended_and_its_model_loads(client, shapes, tiny):
    study = mtl_core.tune(shapes, trials=10, epochs=6, depth="neck", **tiny)
    assert len(mtl_core.clean(yes=True).items) == study.trials["pruned"] > 0
    extended = mtl_core.tune(resume=study.run_id, trials=11)
    assert sum(extended.trials.values()) == 11
    assert mtl_core.evaluate(study.model_uri, shapes).images == study.images["test"]
