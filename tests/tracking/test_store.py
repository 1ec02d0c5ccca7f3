from importlib.metadata import PackageNotFoundError, version
from unittest.mock import Mock

import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

import mtl_core
from mtl_core.errors import MtlError, StoreError
from mtl_core.inference.task import Task
from mtl_core.tracking import registry, store

pytest_plugins = ["tests.fake_servers"]

FLASK_404_BODY = "<!doctype html>\n<html lang=en>\n<title>404 Not Found</title>\n<h1>Not Found</h1>\n"
TASKS = [Task("colour", ("red", "blue"))]


@pytest.mark.parametrize(
    ("body", "should_register"),
    [
        (FLASK_404_BODY, True),
        ("", False),
        ('{"error_code": "ENDPOINT_NOT_FOUND", "message": "No API"}', True),
    ],
    ids=["MLflow 2", "Azure ML", "JSON"],
)
def test_server_without_logged_models_is_rejected_before_any_write(
    body, should_register, client, stand_in, shapes, tiny, monkeypatch
):
    endpoints = set()

    def handle_request(method, path):
        endpoints.add(path.partition("?")[0].rpartition("/")[2])
        return (404, body) if "logged-models" in path else (200, "{}")

    monkeypatch.setenv("MLFLOW_TRACKING_URI", stand_in(handle_request))
    with pytest.raises(MtlError, match=r"(?s)logged models.*MLflow 3"):
        mtl_core.train(shapes, register=should_register, **tiny)
    assert endpoints <= {"health", "search", "get-by-name", "server-info"}


def test_non_mlflow_server_raises_generic_store_error(client, stand_in, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", stand_in(lambda *_: (404, FLASK_404_BODY)))
    with pytest.raises(StoreError, match="experiments/search"):
        registry.validate_model_name("colours", TASKS)


@pytest.mark.parametrize(
    ("variable", "uri_template"),
    [
        ("MLFLOW_TRACKING_URI", "databricks"),
        ("MLFLOW_REGISTRY_URI", "databricks-uc"),
        ("MLFLOW_REGISTRY_URI", "uc:{}"),
    ],
)
def test_unity_catalog_is_rejected_before_any_request(
    variable, uri_template, client, stand_in, shapes, tiny, monkeypatch
):
    handle_request = Mock(return_value=(403, ""))
    url = stand_in(handle_request)
    mlflow.set_registry_uri(None)
    monkeypatch.setenv("DATABRICKS_HOST", url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "dummy")
    monkeypatch.setenv(variable, uri_template.format(url))
    for command in (
        lambda: mtl_core.tune(shapes, **tiny),
        lambda: mtl_core.train(shapes, **tiny),
        lambda: mtl_core.register("0" * 32),
        lambda: mtl_core.predict("models:/a.b.c@champion", shapes.parent / "images/000.png"),
        lambda: registry.get_champion("a.b.c"),
    ):
        with pytest.raises(MtlError, match=r"Unity Catalog.*MLFLOW_REGISTRY_URI"):
            command()
    handle_request.assert_not_called()


def test_store_is_local_unless_artifacts_are_remote(client, stand_in, monkeypatch):
    client.create_experiment("created in the UI", "mlflow-artifacts:/1")
    assert store.is_local()
    client.create_experiment("in a bucket", "s3://bucket/runs")
    assert not store.is_local()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", stand_in(lambda *_: (200, "{}")))
    assert not store.is_local()


def test_truncated_error_contains_no_password_prefix(client):
    for length in range(360, 400):
        with pytest.raises(StoreError) as error_info, store.translate_store_errors():
            raise OSError(f"{'.' * length} postgresql://ana:secret@db/runs")
        assert ":sec" not in str(error_info.value)


def test_error_raised_outside_mlflow_is_not_translated(client):
    with pytest.raises(PackageNotFoundError), store.translate_store_errors():
        version("not-installed")


def test_driver_error_of_any_type_is_translated(client, monkeypatch):
    monkeypatch.setattr(SqlAlchemyStore, "get_run", Mock(side_effect=LookupError("driver failure")))
    with pytest.raises(StoreError, match="driver failure"), store.translate_store_errors():
        client.get_run("0" * 32)


def test_outage_is_not_retried(client, stand_in, monkeypatch):
    url = stand_in(Mock(side_effect=ConnectionAbortedError))  # The server disconnects without a response.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
    call = Mock(side_effect=lambda: mlflow.MlflowClient().get_experiment("0"))
    with pytest.raises(StoreError, match="experiments/get"):
        store.send_with_retries(call)
    call.assert_called_once()


def test_retry_decision_ignores_message_text(client):
    assert (
        store.send_with_retries(Mock(side_effect=[MlflowException("Max retries exceeded"), "result"]))
        == "result"
    )


def test_fetch_all_pages_follows_page_tokens():
    pages = {
        None: PagedList([1, 2], "second"),
        "second": PagedList([], "third"),
        "third": PagedList([3], None),
    }
    assert store.fetch_all_pages(pages.get) == [1, 2, 3]
