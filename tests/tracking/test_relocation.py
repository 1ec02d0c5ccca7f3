import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import mlflow
import pytest

from mtl_core.inference.task import Task
from mtl_core.tracking import registry, store
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.models import Provenance, load_model, log_model
from mtl_core.tracking.runs import Run

pytest_plugins = ["tests.colour_model"]

CHAMPION_URI = "models:/colours@champion"
TASKS = (Task("colour", ("red", "grün", "blue")), Task("shade", ("007", "NA")))
LOCATION_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("experiments", "artifact_location"),
    ("model_versions", "storage_location"),
    ("mtl_homes", "uri"),
)


@pytest.fixture
def change_directory(monkeypatch):
    """Change the working directory, and use MLflow's default store there."""

    def change(directory):
        monkeypatch.chdir(directory)
        monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
        return directory

    return change


def start_study() -> Run:
    store.prepare_store()
    run = start_command_run("tune", None, "colours")
    run.write_artifact("note.txt", "first")
    (store.get_studies_directory() / f"{run.id}.journal").write_text("trials")
    return run


def register_run(run_id, model_uri):
    registry.register_model(model_uri, name="colours", run_id=run_id, tasks=TASKS, scores={}, description="")


@pytest.fixture(scope="module")
def template_store(use_store, make_bundle, tmp_path_factory):
    root = tmp_path_factory.mktemp("template_store")
    with pytest.MonkeyPatch.context() as patch:
        use_store(root, patch)
        run_id = start_study().id
        register_run(run_id, log_model(run_id, make_bundle(), Provenance()))
    return SimpleNamespace(root=root, run_id=run_id)


@pytest.fixture(params=["current", "0.1.0"])
def original(request, template_store, tmp_path):
    """A store with one registered study, as if it had been created in `tmp_path`."""
    root = shutil.copytree(template_store.root, tmp_path / "store")
    with closing(sqlite3.connect(root / "mlflow.db")) as connection, connection:
        for table, column in LOCATION_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = replace({column}, ?, ?)",
                (template_store.root.as_uri(), root.as_uri()),
            )
        if request.param == "0.1.0":
            connection.execute("DROP TABLE mtl_homes")
    mlflow.set_tracking_uri(None)
    return SimpleNamespace(root=root, run_id=template_store.run_id)


def log_model_copy(run_id, model_directory):
    """Log and register an existing model's files, which is much faster than packaging them again."""
    client = mlflow.MlflowClient()
    model = client.create_logged_model(client.get_run(run_id).info.experiment_id, "model", run_id)
    client.log_model_artifacts(model.model_id, str(model_directory))
    client.log_outputs(run_id, [mlflow.entities.LoggedModelOutput(model.model_id, step=0)])
    register_run(run_id, model.model_uri)


@pytest.fixture(scope="module")
def model_directory(template_store):
    return next(template_store.root.rglob("MLmodel")).parent


def read_tree(directory: Path):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_store_is_usable_after_each_move(original, change_directory, model_directory, photos, tmp_path):
    root = original.root
    for name in "it's 100% #1 写真", "third":
        change_directory(tmp_path)
        previous_root, root = root, change_directory(root.rename(tmp_path / name))
        assert load_model(CHAMPION_URI).run_id == original.run_id
        assert mlflow.pyfunc.load_model(CHAMPION_URI).predict(photos).colour[0] == "red"
        assert Run.open(original.run_id).read_artifact("note.txt") == "first"
        run_id = start_study().id
        log_model_copy(run_id, model_directory)
        assert load_model(f"runs:/{run_id}/model").tasks == TASKS
        assert not previous_root.exists()


@pytest.mark.parametrize(
    ("original", "copy_path", "is_database_only"),
    [
        ("current", "copy", False),
        ("current", "store/backup", True),
        ("0.1.0", "copy", True),
        ("0.1.0", "store/backup", False),
    ],
    indirect=["original"],
)
def test_copy_never_modifies_original(
    original, change_directory, model_directory, tmp_path, copy_path, is_database_only
):
    ignore = shutil.ignore_patterns("mlruns", "mtl-studies") if is_database_only else None
    copy_root = shutil.copytree(original.root, tmp_path / copy_path, ignore=ignore)

    def read_original():
        tree = read_tree(original.root)
        return {path: content for path, content in tree.items() if copy_root not in path.parents}

    expected_tree = read_original()
    change_directory(copy_root)
    log_model_copy(start_study().id, model_directory)
    run = Run.open(original.run_id)
    run.write_artifact("note.txt", "second")
    assert run.read_artifact("note.txt") == "second"
    run.delete_artifact("note.txt")
    assert mlflow.pyfunc.load_model(CHAMPION_URI).metadata.run_id == original.run_id
    assert (store.get_studies_directory() / f"{run.id}.journal").read_text() == "trials"
    assert read_original() == expected_tree


def test_database_moved_alone_gets_only_its_table_snapshots(client, change_directory, tmp_path_factory):
    first_key, second_key, unused_key = ("a" * 24, "b" * 24, "c" * 24)
    start_study().log(params={"data": [f"python://{key}/DataFrame" for key in (first_key, second_key)]})
    snapshot_directory = store.get_studies_directory() / "tables"
    snapshot_directory.mkdir()
    for key in first_key, second_key, unused_key:
        (snapshot_directory / f"{key}.zip").write_text(key)
    root = tmp_path_factory.mktemp("moved")
    shutil.copy("mlflow.db", root)
    mlflow.set_tracking_uri(None)
    change_directory(root)
    store.prepare_store()
    assert {path.read_text() for path in root.glob("mtl-studies/tables/*")} == {first_key, second_key}


def test_project_run_in_copy_writes_to_copy(original, change_directory, tmp_path, monkeypatch):
    copy_root = change_directory(shutil.copytree(original.root, tmp_path / "copy"))
    run_ids = [mlflow.MlflowClient().create_run(experiment_id).info.run_id for experiment_id in ("0", "1")]
    store.prepare_store()
    for run_id in run_ids:
        monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
        start_command_run("tune", None, "colours").write_artifact("marker.txt", "")
    assert len(list(copy_root.rglob("marker.txt"))) == 2


def test_custom_artifact_location_moves_only_if_inside_root(original, change_directory, tmp_path):
    change_directory(original.root)
    directories = {"outside": tmp_path / "disk/mlruns", "inside": original.root / "custom"}
    for name, directory in directories.items():
        Run.start(mlflow.create_experiment(name, directory.as_uri()), "run", {}).write_artifact(
            "note.txt", ""
        )
    change_directory(tmp_path)
    root = change_directory(original.root.rename(tmp_path / "moved"))
    store.prepare_store()
    locations = {name: mlflow.get_experiment_by_name(name).artifact_location for name in directories}
    assert locations == {"outside": directories["outside"].as_uri(), "inside": (root / "custom").as_uri()}


def test_model_loads_from_unwritable_moved_store(original, change_directory, tmp_path):
    root = change_directory(original.root.rename(tmp_path / "moved"))
    shutil.rmtree(root / "mtl-studies")
    (root / "mtl-studies").touch()  # Unlike permissions, this stops the superuser from taking the lock too.
    expected_tree = read_tree(root)
    assert load_model(CHAMPION_URI).run_id == original.run_id
    assert read_tree(root) == expected_tree


def test_data_path_is_relocated_only_if_file_moved_with_store(original, change_directory, tmp_path):
    inside, outside, missing = (
        original.root / "labels.csv",
        tmp_path / "labels.csv",
        original.root / "missing",
    )
    inside.touch()
    outside.touch()
    copy_root = change_directory(shutil.copytree(original.root, tmp_path / "nested/copy"))
    (copy_root.parent / "labels.csv").touch()
    store.prepare_store()
    run = Run.open(original.run_id)
    assert run.relocate_paths([inside, outside, missing]) == [copy_root / "labels.csv", outside, missing]
    assert start_command_run("tune", None, "started in the copy").relocate_paths([inside]) == [inside]
    outside.unlink()
    assert run.relocate_paths([outside]) == [copy_root.parent / "labels.csv"]
