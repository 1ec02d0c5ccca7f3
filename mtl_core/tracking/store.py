"""The tracking store: its location, its validation, and requests to it with retries and error translation."""

import os
import sqlite3
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import mlflow
import platformdirs
import requests
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from sqlalchemy.exc import SQLAlchemyError
from urllib3.exceptions import MaxRetryError

from mtl_core.errors import MtlError, StoreError, redact_credentials
from mtl_core.runtime import timeouts
from mtl_core.runtime.retries import call_with_retries
from mtl_core.tracking import relocation
from mtl_core.tracking.sqlite import (
    ARTIFACTS_DIRECTORY,
    SQLITE_PREFIX,
    STUDIES_DIRECTORY,
    SqliteDatabase,
    validate_sqlite_uri,
)

# MLflow reports a malformed ID or an unknown alias as an invalid parameter.
NOT_FOUND_ERROR_CODES = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")

_UNSUPPORTED_ERROR_CODES = ("ENDPOINT_NOT_FOUND", "NOT_FOUND", "NOT_IMPLEMENTED")
_FIX_BY_AUTH_ERROR_CODE = {
    "UNAUTHENTICATED": "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
    "PERMISSION_DENIED": "Ask for EDIT on the experiment and on the registered model, "
    "or choose your own with --experiment and --name.",
}
_RETRY_DELAYS = (0.05, 0.2, 0.5, 1.0)  # seconds
_HEALTH_CHECK_TIMEOUT = 20  # seconds
_MAX_CAUSE_LENGTH = 400


def get_sqlite_database() -> SqliteDatabase | None:
    return SqliteDatabase.from_uri(mlflow.get_tracking_uri())


def get_tracking_uri() -> str:
    """Return MLflow's tracking URI, with a SQLite path made absolute."""
    database = get_sqlite_database()
    return database.uri if database else mlflow.get_tracking_uri()


def is_server() -> bool:
    return mlflow.get_tracking_uri().startswith(("http://", "https://"))


def is_local() -> bool:
    """Return whether artifacts stay on this machine. A server never counts: localhost may be a tunnel."""
    if is_server() or mlflow.get_tracking_uri().startswith("databricks"):
        return False
    with translate_store_errors():
        locations = [experiment.artifact_location for experiment in mlflow.search_experiments()]
    # Experiments created in a server's UI have mlflow-artifacts: locations, which only it can write to.
    return all(
        relocation.parse_local_path(location) or location.startswith("mlflow-artifacts:")
        for location in locations
    )


def is_registry_in_same_file() -> bool:
    """Return whether the runs and the registry share one SQLite file."""
    database = get_sqlite_database()
    return database is not None and database == SqliteDatabase.from_uri(mlflow.get_registry_uri())


def get_studies_directory() -> Path:
    """Return the directory for study journals: in a SQLite store's root, or in the user's data directory."""
    if database := get_sqlite_database():
        return database.root / STUDIES_DIRECTORY
    return platformdirs.user_data_path("mtl-core") / "studies"


def prepare_store(must_exist: bool = False, read_only: bool = False) -> None:
    """Validate the store, and create or relocate a SQLite one. Call this before any other use of it."""
    reject_unity_catalog()
    validate_sqlite_uri(mlflow.get_tracking_uri(), read_only)
    database = get_sqlite_database()
    if is_server():
        _check_server_health()
    elif must_exist and database and not database.path.is_file():
        raise MtlError(
            f"There is no MLflow store at {database.path}. Change to the directory where the run started, "
            "or set MLFLOW_TRACKING_URI."
        )
    with translate_store_errors():
        if database:
            database.ensure_initialized()
        mlflow.MlflowClient()
        if database:
            try:
                relocation.update_artifact_paths(database)
            except sqlite3.OperationalError, OSError:
                if not read_only:  # A reader falls back on `relocate_paths`.
                    raise


def reject_unity_catalog() -> None:
    """Raise for Unity Catalog: it needs three-level names, and an output schema that params don't change."""
    uri = mlflow.get_registry_uri()
    if uri.partition(":")[0] in ("databricks-uc", "uc"):
        raise MtlError(
            f"The registry at {uri} is Unity Catalog, which mtl-core doesn't support. "
            "Set MLFLOW_REGISTRY_URI to another registry, such as an `mlflow server`."
        )


def require_logged_model_support() -> None:
    """Raise if the store lacks the logged-model API, which a study would otherwise discover at its end."""
    if get_sqlite_database():
        return
    with translate_store_errors():
        client = mlflow.MlflowClient()
        try:
            client.search_logged_models(["0"], max_results=1)
        except (MlflowException, NotImplementedError) as error:
            if isinstance(error, MlflowException) and error.error_code not in _UNSUPPORTED_ERROR_CODES:
                if _is_outage(error):
                    raise
                return  # The endpoint exists; experiment 0 is missing or not readable.
            client.search_experiments(max_results=1)  # A server that isn't MLflow gets the generic error.
            raise MtlError(
                f"The tracking store at {get_tracking_uri()} doesn't support logged models, so it can't "
                "store the model. MLflow 2 and Azure ML lack them.\nSet MLFLOW_TRACKING_URI to an MLflow 3 "
                "server, or unset it to store the runs in this directory."
            ) from None


def relocate_paths(paths: Iterable[Path], since: float = 0) -> list[Path]:
    """Map paths recorded at the Unix time `since` to their locations after later moves of the store."""
    if (database := get_sqlite_database()) is None:
        return list(paths)
    with translate_store_errors():
        previous_roots = relocation.find_previous_roots(database, since)
        return [relocation.relocate_path(path, previous_roots, database.root) for path in paths]


def get_or_create_experiment(name: str | None, default_name: str) -> str:
    """Return the ID of the experiment `name`, else of the environment's, else of `default_name`."""
    if not name and (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
        colocate_artifacts(experiment_id)
        return experiment_id
    name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or default_name

    def get_or_create() -> mlflow.entities.Experiment | None:
        client, database = mlflow.MlflowClient(), get_sqlite_database()
        if client.get_experiment_by_name(name) is None:
            location = (database.root / ARTIFACTS_DIRECTORY).as_uri() if database else None
            client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
        return client.get_experiment_by_name(name)

    experiment = send_with_retries(get_or_create)
    if experiment is None or experiment.lifecycle_stage != "active":
        raise MtlError(
            f"The experiment {name!r} was deleted. Restore it, or choose another with --experiment."
        )
    colocate_artifacts(experiment.experiment_id)
    return str(experiment.experiment_id)


def colocate_artifacts(experiment_id: str, new_run_id: str | None = None) -> None:
    """Move an experiment's default artifact location next to the SQLite database, if there is one."""
    if database := get_sqlite_database():
        with translate_store_errors():
            relocation.relocate_default_artifacts(database, experiment_id, new_run_id)


@contextmanager
def translate_store_errors() -> Iterator[None]:
    """Raise the block's store failures as `StoreError`, and let other exceptions propagate."""
    try:
        yield
    except Exception as error:
        if not is_store_failure(error):
            raise
        fix = _FIX_BY_AUTH_ERROR_CODE.get(
            getattr(error, "error_code", ""),
            "Check that it is reachable, writable and not full, or set MLFLOW_TRACKING_URI to another.",
        )
        raise StoreError(
            f"The tracking store at {get_tracking_uri()} can't be used: {format_error_cause(error)}.\n{fix}"
        ) from error


def is_store_failure(error: Exception) -> bool:
    """Return whether `error` is an I/O or database error, or was raised inside a call to MLflow.

    MLflow's drivers and plugins raise arbitrary types, so only the traceback separates those from our bugs.
    """
    if isinstance(error, MtlError | MemoryError):
        return False
    if isinstance(error, MlflowException | SQLAlchemyError | sqlite3.Error | OSError):
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("mlflow.") for module in modules)


def format_error_cause(error: Exception) -> str:
    """Return the most informative line of the error's message, with credentials redacted."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # A failed download has a heading, and then each file's name above its cause.
    file_causes = [line for previous_line, line in pairwise(lines) if previous_line.startswith("##### File")]
    # Redact first: a truncated password no longer matches the pattern.
    return redact_credentials((file_causes or lines)[0].rstrip("."))[:_MAX_CAUSE_LENGTH]


@translate_store_errors()
def send_request[T](call: Callable[[], T]) -> T:
    """Run `call` so that Ctrl-C doesn't wait for an unresponsive server, even in a trial or a cleanup."""
    return (
        call() if mlflow.get_tracking_uri().startswith(SQLITE_PREFIX) else timeouts.call_interruptibly(call)
    )


def send_with_retries[T](call: Callable[[], T]) -> T:
    """Run a request that creates rows, and retry it on errors other than an outage or denied access.

    One of two concurrent writers of a row fails, and MLflow doesn't resend such a request if the response is
    lost. `call` must be idempotent: it has to look for what an earlier attempt created.
    """
    return send_request(lambda: call_with_retries(call, _RETRY_DELAYS, _is_retryable))


def fetch_all_pages[T](search: Callable[[str | None], PagedList[T]]) -> list[T]:
    """Concatenate the pages of an MLflow search. `search` takes a page token, or None for the first page."""
    page = search(None)
    results = list(page)
    while page.token:
        page = search(page.token)
        results += page
    return results


def try_delete(delete: Callable[[], object]) -> bool:
    """Return whether `delete` succeeded. A server may require MANAGE for it, so nothing may depend on it."""
    try:
        delete()
    except MlflowException as error:
        if _is_outage(error):
            raise
        return False
    return True


def _check_server_health() -> None:
    """Fail fast on a mistyped URI: MLflow would retry for minutes, as it should in an outage."""
    try:
        requests.get(f"{get_tracking_uri().rstrip('/')}/health", timeout=_HEALTH_CHECK_TIMEOUT)
    except requests.exceptions.SSLError:
        pass  # The server responded, and MLflow has separate certificate settings.
    except requests.RequestException:
        raise StoreError(
            f"No MLflow server responds at {get_tracking_uri()}. Start it, or correct MLFLOW_TRACKING_URI."
        ) from None


def _is_retryable(error: Exception) -> bool:
    return (
        isinstance(error, MlflowException)
        and not _is_outage(error)
        and error.error_code not in _FIX_BY_AUTH_ERROR_CODE
    )


def _is_outage(error: MlflowException) -> bool:
    """Return whether MLflow exhausted its retries without a response, which takes minutes by default."""
    cause: BaseException | None = error
    # An `MtlError` in the chain is an earlier failure, which the caller is cleaning up after.
    while cause is not None and not isinstance(cause, MtlError | MaxRetryError):
        cause = cause.__cause__ or cause.__context__
    return isinstance(cause, MaxRetryError)
