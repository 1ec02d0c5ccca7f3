"""A cancelled command doesn't wait for an unresponsive store."""

import signal
import sqlite3
import threading
from contextlib import closing
from functools import partial

import optuna
import pytest

from mtl_core.errors import StoreError
from mtl_core.executors.dispatch import dispatch_items
from mtl_core.executors.local import ThreadExecutor
from mtl_core.runtime import timeouts
from mtl_core.tracking.runs import Run
from mtl_core.tuning.storage import open_storage
from tests.fake_servers import use_s3

pytest_plugins = ["tests.fake_servers"]

SHORT_TIMEOUT = 0.1  # seconds


@pytest.fixture(autouse=True)
def _short_shutdown_timeout(stand_in, monkeypatch):
    """It depends on the fake servers, so that abandoned requests are joined before their server stops."""
    monkeypatch.setattr(timeouts, "SHUTDOWN_TIMEOUT", SHORT_TIMEOUT)
    monkeypatch.setattr(timeouts, "_POLL_INTERVAL", SHORT_TIMEOUT / 10)
    yield
    for thread in threading.enumerate():
        if thread.name == timeouts.REQUEST_THREAD_NAME:
            thread.join()


@pytest.fixture
def completed_requests(client, stand_in, monkeypatch):
    """The requests completed by a tracking server that blocks each one until the test ends."""
    released = threading.Event()
    requests = []

    def handle_request(*request):
        released.wait(20)
        requests.append(request)
        return 403, ""

    monkeypatch.setenv("MLFLOW_TRACKING_URI", stand_in(handle_request))
    yield requests
    released.set()


def raise_interrupt_during(function):
    """Raise KeyboardInterrupt in the main thread while a worker thread runs `function`."""
    started = threading.Event()

    def generate_items():
        yield 0
        started.wait()
        raise KeyboardInterrupt

    def run_in_worker():
        started.set()
        function()

    with pytest.raises(KeyboardInterrupt), closing(ThreadExecutor(2)) as executor:
        list(dispatch_items(executor, generate_items(), lambda _: run_in_worker))


def test_interrupt_abandons_worker_request_to_tracking_server(completed_requests):
    raise_interrupt_during(lambda: Run.open("0" * 32))
    assert completed_requests == []
    assert timeouts.has_pending_requests()


def test_request_during_interrupt_cleanup_times_out(completed_requests):
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(StoreError, match="timed out"):
            Run.open("0" * 32)
    assert completed_requests == []


def test_interrupt_abandons_worker_request_to_locked_optuna_database(tmp_path):
    database = tmp_path / "study.db"
    storage = open_storage(f"sqlite:///{database.as_posix()}?timeout=20")
    trial_id = storage.create_new_trial(storage.create_new_study([optuna.study.StudyDirection.MAXIMIZE]))
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        raise_interrupt_during(partial(storage.set_trial_intermediate_value, trial_id, 1, 0.5))
        assert timeouts.has_pending_requests()


@pytest.mark.slow
def test_sigint_exits_command_with_blocked_download(stand_in, start_process, shapes, tmp_path, monkeypatch):
    requested, released = threading.Event(), threading.Event()

    def handle_request(_method, path):
        if "list-type" in path:
            files = "" if "graph" in path else "<Contents><Key>model/graph</Key><Size>1</Size></Contents>"
            return 200, f"<ListBucketResult>{files}</ListBucketResult>"
        requested.set()
        released.wait()
        return 403, ""

    use_s3(monkeypatch, stand_in(handle_request), tmp_path)
    monkeypatch.chdir(tmp_path)
    process = start_process("mtl", "predict", "s3://bucket/model", shapes.parent / "images/000.png")
    try:
        assert requested.wait(180), process.communicate(timeout=1)
        process.send_signal(signal.SIGINT)
        stderr = process.communicate(timeout=50)[1]  # boto3's own timeout is 60 s for each of five attempts.
    finally:
        released.set()
    assert process.returncode == 130, stderr
    assert "Traceback" not in stderr


def test_request_outlasts_shutdown_timeout_unless_cancelled():
    slow_request = partial(threading.Event().wait, 3 * SHORT_TIMEOUT)
    assert (
        timeouts.run_with_cancellation(threading.Event(), lambda: timeouts.call_interruptibly(slow_request))
        is False
    )
