"""Recognition of the files and directories that mtl wrote, so that they are never read as data."""

import re
from collections.abc import Collection
from pathlib import Path

from mtl_core.settings.loading import get_cache_directory

_STORE_DIRECTORY_NAMES = {"mlruns", "mlartifacts"}
_RUN_ID_PATTERN = re.compile(r"(m-)?[0-9a-f]{32}")


def is_output_directory(directory: Path, child_names: Collection[str]) -> bool:
    """Return whether the resolved `directory` is an MLflow store, a run, a model or the cache."""
    return (
        directory.name in _STORE_DIRECTORY_NAMES
        or "MLmodel" in child_names
        or ("artifacts" in child_names and bool(_RUN_ID_PATTERN.fullmatch(directory.name)))
        or (directory.name == get_cache_directory().name and directory == get_cache_directory().resolve())
    )
