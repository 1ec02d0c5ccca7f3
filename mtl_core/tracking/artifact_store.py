"""Transfers to and from an artifact store: a directory, a server or a cloud bucket."""

import math
from collections.abc import Callable

from mtl_core.errors import StoreError
from mtl_core.runtime import timeouts
from mtl_core.tracking.relocation import parse_local_path
from mtl_core.tracking.store import format_error_cause, get_tracking_uri, is_server, is_store_failure


def transfer_artifacts[T](location: str, operation: Callable[[], T], timeout: float = math.inf) -> T:
    """Run `operation` on the artifact store at `location`, and raise its failures as `StoreError`.

    `timeout` is in seconds, and applies only to a remote store.
    """
    try:
        return operation() if parse_local_path(location) else timeouts.call_with_timeout(operation, timeout)
    except Exception as error:
        if not is_store_failure(error):
            raise
        raise StoreError(
            f"The artifact store at {location} can't be used: {format_error_cause(error)}.\n"
            f"{_suggest_fix(location, error)}"
        ) from error


def _suggest_fix(location: str, error: Exception) -> str:
    if isinstance(error, ImportError):
        return "Install the library that MLflow needs for it: boto3 for S3, for example."
    if parse_local_path(location):
        server_hint = " If that directory is on the server, start the server with --artifacts-destination."
        return "Check that it exists, is writable and is not full." + (server_hint if is_server() else "")
    if location.startswith(("mlflow-artifacts:", "http:", "https:")):
        return f"Check that you may edit this experiment on {get_tracking_uri()}, and read that server's log."
    return "Check that it is reachable, and that this machine's credentials may list, read and write there."
