"""Snapshots: zip files outside the cache, of the stages that have no source to be staged from again."""

import json
import os
import uuid
import zipfile
from pathlib import Path

import platformdirs

from mtl_core.settings.types import IN_MEMORY_URL_PREFIX

SNAPSHOT_DIRECTORY = "tables"  # in the directory of the study journals
ORIGIN_FILE = ".origin"
IMAGE_DIRECTORY = ".images"  # in a stage, for the images that were extracted from a table's cells
COMPLETE_MARKER = ".complete"
# In an in-memory table's stage: every run that uses it writes a snapshot. 0.2.0 wrote neither.
DISPOSABLE_MARKER = ".disposable"


def get_user_snapshot_directory() -> Path:
    """Return the directory for the snapshots that belong to no SQLite store."""
    return platformdirs.user_data_path("mtl-core") / "studies" / SNAPSHOT_DIRECTORY


def get_snapshot_path(snapshot_directory: Path, stage_directory: Path) -> Path:
    return snapshot_directory / f"{stage_directory.name}.zip"


def write_snapshot(stage_directory: Path, snapshot_directory: Path) -> None:
    """Write a staged table's origin, rows and images atomically, unless their snapshot exists."""
    snapshot_path = get_snapshot_path(snapshot_directory, stage_directory)
    if zipfile.is_zipfile(snapshot_path):
        return
    table_paths = [path for path in stage_directory.iterdir() if not path.name.startswith(".")]
    image_paths = [path for path in (stage_directory / IMAGE_DIRECTORY).rglob("*") if path.is_file()]
    snapshot_directory.mkdir(parents=True, exist_ok=True)
    temporary_path = snapshot_directory / f".{uuid.uuid4().hex}.partial"
    try:
        with temporary_path.open("wb") as stream:
            with zipfile.ZipFile(stream, "w", strict_timestamps=False) as snapshot:
                for path in (stage_directory / ORIGIN_FILE, *table_paths, *image_paths):
                    snapshot.write(path, path.relative_to(stage_directory))
            stream.flush()
            os.fsync(stream.fileno())  # The stage may be deleted next.
        temporary_path.replace(snapshot_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_only_copy(stage_directory: Path) -> bool:
    """Return whether the stage is an in-memory table that a run may need, and that no run has saved."""
    if (stage_directory / DISPOSABLE_MARKER).exists() or not (stage_directory / COMPLETE_MARKER).exists():
        return False
    try:
        source = json.loads((stage_directory / ORIGIN_FILE).read_bytes())["name"]
    except FileNotFoundError, ValueError, KeyError:
        return False
    return str(source).startswith(IN_MEMORY_URL_PREFIX)
