"""Disabling MLflow's telemetry, hints, links and progress bars while mtl-core uses it.

Environment variables are MLflow's only switches for these. A variable that the user has set is respected.
"""

import importlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

_LOG_LEVEL_VARIABLE = "MLFLOW_LOGGING_LEVEL"
_LOG_LEVEL = "CRITICAL"  # MLflow logs a traceback for errors that it also raises.
_IMPORT_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_DISABLE_AGENT_HINT": "true"}
_SILENT_ENVIRONMENT = {
    **_IMPORT_ENVIRONMENT,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    _LOG_LEVEL_VARIABLE: _LOG_LEVEL,  # for worker processes, which read it on import
}

_lock = threading.Lock()
_restore_stack = ExitStack()
_active_block_count = 0


def import_mlflow() -> None:
    """Import MLflow with telemetry off. It only starts telemetry on its first import."""
    with _set_environment_defaults(_IMPORT_ENVIRONMENT):
        importlib.import_module("mlflow")


@contextmanager
def silence_mlflow() -> Iterator[None]:
    """Silence MLflow within the block.

    Blocks may overlap, in any thread. The last one to exit restores the environment and the log level.
    """
    global _active_block_count
    with _lock:
        if _active_block_count == 0:
            if _LOG_LEVEL_VARIABLE not in os.environ:
                logger = logging.getLogger("mlflow")
                _restore_stack.callback(logger.setLevel, logger.level)
                logger.setLevel(_LOG_LEVEL)
            _restore_stack.enter_context(_set_environment_defaults(_SILENT_ENVIRONMENT))
        _active_block_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_block_count -= 1
            if _active_block_count == 0:
                _restore_stack.close()


@contextmanager
def _set_environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            os.environ.pop(name, None)
