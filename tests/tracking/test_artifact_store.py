"""Any failure of an artifact store is reported with the store's location and the cause."""

import socketserver
import threading

import pytest

import mtl_core
from mtl_core.errors import StoreError
from mtl_core.runtime import timeouts
from mtl_core.tracking.artifact_store import transfer_artifacts
from mtl_core.tracking.models import Provenance, load_model, log_model
from mtl_core.tracking.runs import Run
from tests.fake_servers import use_s3

pytest_plugins = ["tests.colour_model", "tests.fake_servers"]

ACCESS_DENIED = 403, "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@pytest.fixture
def start_s3_server(stand_in, monkeypatch, tmp_path):
    def start_server(handle_request):
        use_s3(monkeypatch, stand_in(handle_request), tmp_path)
        return "s3://bucket/runs"

    return start_server


@pytest.fixture
def denied_s3_uri(start_s3_server):
    return start_s3_server(lambda *_: ACCESS_DENIED)


@pytest.fixture
def denied_ftp_uri():
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(b"530 AccessDenied\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"ftp://127.0.0.1:{server.server_address[1]}/runs"
        server.shutdown()


@pytest.mark.parametrize("scheme", ["s3", "ftp"])
def test_denied_transfer_reports_location_and_cause(scheme, request, client, make_bundle):
    location = request.getfixturevalue(f"denied_{scheme}_uri")
    run = Run.start(client.create_experiment("denied", location), "run", {})
    for operation in (
        lambda: run.write_artifact("note.txt", "text"),
        lambda: run.read_artifact("note.txt"),
        lambda: log_model(run.id, make_bundle(), Provenance()),
    ):
        with pytest.raises(StoreError, match=f"artifact store at {location}.*Access ?Denied"):
            operation()
    (model,) = client.search_logged_models([run.experiment_id])
    assert model.status == "FAILED"
    with pytest.raises(StoreError, match=f"{model.model_id}.*Access ?Denied"):
        load_model(f"models:/{model.model_id}")
    run.delete_artifact("resume")


def test_transfer_propagates_error_raised_outside_mlflow(tmp_path):
    with pytest.raises(KeyError, match="missing"):
        transfer_artifacts(tmp_path.as_uri(), lambda: {}["missing"])


def test_unreadable_bucket_fails_before_training(client, start_s3_server, shapes, tiny):
    location = start_s3_server(lambda method, _: (200, "") if method == "PUT" else ACCESS_DENIED)
    experiment_id = client.create_experiment("shapes", location)
    with pytest.raises(StoreError, match=f"(?s){location}.*credentials"):
        mtl_core.train(shapes, depth="neck", epochs=1, **tiny)
    (run,) = client.search_runs([experiment_id])
    assert (run.info.status, run.data.metrics) == ("FAILED", {})


def test_artifact_deletion_returns_before_slow_server_responds(client, start_s3_server, monkeypatch):
    may_respond, has_responded = threading.Event(), threading.Event()

    def handle_request(*_):
        may_respond.wait(20)
        has_responded.set()
        return ACCESS_DENIED

    monkeypatch.setattr(timeouts, "SHUTDOWN_TIMEOUT", 0.1)
    run = Run.start(client.create_experiment("slow", start_s3_server(handle_request)), "run", {})
    run.delete_artifact("resume")
    assert not has_responded.is_set()
    may_respond.set()
    for thread in threading.enumerate():
        if thread.name == "mtl-request":
            thread.join()


def test_store_error_redacts_signed_url():
    error = StoreError("403 for https://b.example/f?X-Amz-Signature=abc&sig=abc&X-Amz-Security-Token=abc")
    assert "abc" not in str(error)
    assert "b.example/f" in str(error)
