import re
import shutil
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from unittest.mock import Mock

import mlflow
import pytest
from sqlalchemy import Engine, event

from mtl_core.errors import MtlError, StoreError
from mtl_core.tracking import sqlite, store
from mtl_core.tracking.runs import Run

START_RUN_SCRIPT = """
import sys
from mtl_core.tracking import store
from mtl_core.tracking.runs import Run
print(flush=True)
sys.stdin.readline()
store.prepare_store()
Run.start(store.get_or_create_experiment(None, "shared"), "run", {})
"""


@pytest.fixture
def database_path(tmp_path, monkeypatch):
    """The path of the current store, which doesn't exist yet."""
    mlflow.set_tracking_uri(None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path.as_posix()}/new/mlflow.db")
    return tmp_path / "new/mlflow.db"


@pytest.fixture
def mock_migrations(empty_database, monkeypatch):
    """Replace MLflow's migrations, which take seconds, with a copy of their result."""
    mock = Mock(side_effect=lambda database, _: shutil.copy(empty_database, database.path))
    monkeypatch.setattr(sqlite, "_run_migrations", mock)
    return mock


def interrupt_at_statement(function, statement_index):
    indices = count()

    def raise_interrupt(*_):
        if next(indices) == statement_index:
            raise KeyboardInterrupt

    event.listen(Engine, "before_cursor_execute", raise_interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            function()
    finally:
        event.remove(Engine, "before_cursor_execute", raise_interrupt)


def start_run() -> Run:
    return Run.start(store.get_or_create_experiment(None, "first"), "run", {})


def test_interrupted_creation_leaves_no_database(database_path):
    interrupt_at_statement(store.prepare_store, 200)
    assert not database_path.exists()


def test_new_database_stores_artifacts_under_its_root(database_path):
    store.prepare_store()
    client = mlflow.MlflowClient()
    client.log_text(client.create_run("0").info.run_id, "text", "note.txt")
    assert list(database_path.parent.rglob("note.txt"))


@pytest.mark.usefixtures("mock_migrations")
@pytest.mark.parametrize("statement_index", [40, 400])
def test_partially_migrated_database_is_recreated(database_path, statement_index):
    interrupt_at_statement(mlflow.MlflowClient, statement_index)
    assert database_path.stat().st_size
    store.prepare_store()
    assert start_run().status == "RUNNING"


def test_tables_of_another_application_are_preserved(database_path):
    database_path.parent.mkdir()
    with closing(sqlite3.connect(database_path)) as connection:
        connection.execute("CREATE TABLE recipes (name TEXT)")
        store.prepare_store()
        assert connection.execute("SELECT * FROM recipes").fetchall() == []


def test_creation_succeeds_after_failing_on_full_disk(database_path, request):
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, hard_limit))
    try:
        with pytest.raises(StoreError, match=re.escape(database_path.as_posix())):
            store.prepare_store()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    request.getfixturevalue("mock_migrations")
    store.prepare_store()
    assert store.get_or_create_experiment(None, "first") == "1"


def test_concurrent_threads_create_database_once(database_path, mock_migrations):
    barrier = threading.Barrier(2, timeout=60)

    def run_command(_):
        barrier.wait()
        store.prepare_store()
        return start_run().experiment_id

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_command, range(2))) == ["1", "1"]
    mock_migrations.assert_called_once()


@pytest.mark.slow
def test_concurrent_processes_share_new_database(database_path, start_process):
    processes = [start_process("python", "-c", START_RUN_SCRIPT, stdin=subprocess.PIPE) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        assert process.wait() == 0, process.stderr.read()
    assert len(mlflow.search_runs(experiment_names=["shared"])) == 2


def test_uncreatable_root_raises_store_error(database_path):
    database_path.parent.write_text("a file instead of a directory")
    with pytest.raises(StoreError, match=re.escape(database_path.as_posix())):
        store.prepare_store()


@pytest.mark.parametrize(
    "template",
    [
        "{}?timeout=30",
        "{}?uri=true&timeout=1.5&check_same_thread=false",
        "file:{}?uri=true&mode=rwc&timeout=30",
    ],
)
def test_uri_with_options_resolves_from_any_directory(template, client, tmp_path, monkeypatch):
    root = (tmp_path / "store").rename(tmp_path / "a 100% störe")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///" + template.format("mlflow.db"))
    store.prepare_store(must_exist=True)
    run = start_run()
    run.write_artifact("note.txt", "text")
    assert store.get_tracking_uri().endswith(template.partition("{}")[2])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.get_tracking_uri())
    monkeypatch.chdir(tmp_path)
    store.prepare_store(must_exist=True)
    assert Run.open(run.id).read_artifact("note.txt") == "text"
    assert store.get_studies_directory().parent == root
    assert list(root.glob("mlruns/**/note.txt"))


def test_read_only_database_is_not_modified(client, tmp_path, monkeypatch):
    path = tmp_path / "store/mlflow.db"
    original_content = path.read_bytes()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///file:{path.as_posix()}?mode=ro&uri=true")
    store.prepare_store(must_exist=True, read_only=True)
    with pytest.raises(MtlError, match="readonly"):
        store.prepare_store()
    assert path.read_bytes() == original_content


@pytest.mark.parametrize(
    ("uri_suffix", "pattern"),
    [
        ("a.db?timeout=soon", "option.*'soon'"),
        ("a.db?timeout=1&timeout=2", "option.*tuple"),
        ("a.db?uri=true&mode=rwc", "sqlite:///file:a.db"),
        ("a.db?check_same_thread=true", "^check_same_thread=true"),
        ("file:a.db?uri=true&nolock=1", "^nolock=1"),
        ("file:a.db?uri=true&cache=shared", "^cache=shared"),
        ("file:a.db?uri=true&mode=memory", "sqlite:///mlflow.db"),
        (":memory:", "sqlite:///mlflow.db"),
    ],
)
def test_unsafe_uri_is_rejected_before_any_write(uri_suffix, pattern, database_path, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{uri_suffix}")
    with pytest.raises(MtlError, match=pattern):
        store.prepare_store()
    assert not list(tmp_path.iterdir())
