"""The split history for `mtl check`, which neither requires a tracking store nor creates one.

Importing MLflow takes seconds, so it is imported only if a store may exist.
"""

import os
from pathlib import Path

from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.errors import MtlError, StoreError
from mtl_core.runtime import progress
from mtl_core.settings.commands import CheckSettings


def load_split_history_if_available(settings: CheckSettings, dataset_name: str) -> SplitHistory:
    """Load the split history that a run would inherit. It is empty if there is no readable store."""
    if not _is_store_configured():
        return EMPTY_SPLIT_HISTORY
    from mtl_core.artifacts.split_history import load_split_history, resolve_model_name
    from mtl_core.tracking import store
    from mtl_core.tracking.verbosity import silence_mlflow

    try:
        with silence_mlflow():
            store.prepare_store(must_exist=True, read_only=True)
            return load_split_history(resolve_model_name(settings, dataset_name), None)
    except StoreError as error:
        progress.log_info(f"{error}\nA run may therefore split the images otherwise than this check does.")
    except MtlError:  # The store doesn't exist yet.
        pass
    return EMPTY_SPLIT_HISTORY


def _is_store_configured() -> bool:
    """Return whether MLflow could find a store.

    `mlflow.set_tracking_uri` sets MLFLOW_TRACKING_URI too, so this covers a caller in Python. With no URI,
    MLflow uses ./mlflow.db, or a file store in ./mlruns if MLFLOW_ALLOW_FILE_STORE permits it.
    """
    variables = ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE")
    return any(map(os.environ.get, variables)) or Path("mlflow.db").exists()
