"""A file size limit simulates a full temporary directory, since the first large write goes there."""

import re
import tempfile
from contextlib import contextmanager

import pytest

from mtl_core.errors import StoreError
from mtl_core.runtime.temporary_directory import create_temporary_directory
from mtl_core.tracking.models import Provenance, load_model, log_model
from mtl_core.tracking.runs import Run

pytest_plugins = ["tests.colour_model", "tests.fake_servers"]

resource = pytest.importorskip("resource")

MAX_FILE_SIZE = 20_000_000  # bytes; more than the database and pytest's own files


@contextmanager
def assert_temporary_directory_error():
    """Limit the size of files, and expect the block to raise an error that names the temporary directory."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_SIZE, hard_limit))
    try:
        with pytest.raises(StoreError, match=rf"^[\w ]+ {re.escape(tempfile.gettempdir())} (?s:.*)TMPDIR"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def test_artifact_transfers_report_full_temporary_directory(create_run, make_bundle):
    run = Run.open(create_run())
    bundle = make_bundle()
    content = bytes(MAX_FILE_SIZE + 1)
    run.write_artifact("large", content)
    (bundle / "large").write_bytes(content)
    with assert_temporary_directory_error():
        run.write_artifact("another", content)
    with assert_temporary_directory_error():
        run.read_artifact("large")
    with assert_temporary_directory_error():
        log_model(run.id, bundle, Provenance())


def test_model_download_reports_full_temporary_directory(client, stand_in):
    def handle_request(_method, path):
        listing = "{}" if "graph" in path else '{"files": [{"path": "graph", "is_dir": false}]}'
        return 200, listing if "?" in path or "server-info" in path else "x" * (MAX_FILE_SIZE + 1)

    url = stand_in(handle_request)
    with assert_temporary_directory_error():
        load_model(f"{url}/api/2.0/mlflow-artifacts/artifacts/model")


def test_unrelated_error_propagates_and_directory_is_removed():
    with pytest.raises(FileNotFoundError), create_temporary_directory() as directory:
        (directory / "missing").read_bytes()
    assert not directory.exists()
