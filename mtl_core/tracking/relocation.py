"""Updating a local store's artifact paths after its root directory is moved or copied.

MLflow stores absolute paths and has no API to change them, so its rows are updated directly. An extra table
records each root that the database has had, and when the move away from it was detected.
"""

# ruff: noqa: PTH110  # `Path.exists` raises inside an inaccessible directory, as a previous root may be.

import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlparse

from mlflow.utils.file_utils import local_file_uri_to_path

from mtl_core.settings.types import IN_MEMORY_URL_PREFIX
from mtl_core.storage.stage_snapshots import SNAPSHOT_DIRECTORY, get_snapshot_path
from mtl_core.tracking.sqlite import ARTIFACTS_DIRECTORY, STUDIES_DIRECTORY, SqliteDatabase, list_tables

_ROOTS_TABLE = "mtl_homes"
# As (table, column). The rows of these two own the files at their locations.
_ARTIFACT_COLUMNS = (("runs", "artifact_uri"), ("logged_models", "artifact_location"))
_LOCATION_COLUMNS = (
    *_ARTIFACT_COLUMNS,
    ("experiments", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def update_artifact_paths(database: SqliteDatabase) -> None:
    """Point the database at the files under its current root, if that root is new.

    Files that are missing there are copied from previous roots, which are never modified.
    """
    if _is_root_recorded(database):
        return
    root = database.root
    with database.create_lock(), database.connect() as connection:
        if _is_root_recorded(database):
            return
        previous_roots = find_previous_roots(database)
        _copy_missing_files(connection, previous_roots, root)
        connection.execute("BEGIN IMMEDIATE")
        for table, column in _LOCATION_COLUMNS:
            stale_paths = _find_stale_paths(connection, table, column, previous_roots, root)
            updates = [(new_path.as_uri(), row_id) for row_id, _, new_path in stale_paths]
            connection.executemany(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", updates)
        _record_roots(connection, previous_roots, root)


def find_previous_roots(database: SqliteDatabase, since: float = 0) -> list[Path]:
    """Return the roots that the database left after the Unix time `since`, most recent first.

    Release 0.1.0 recorded no roots, so they are also inferred from the store's files.
    """
    with database.connect() as connection:
        roots = _read_roots(connection, since)
        if roots[:1] != [database.root]:
            roots += _infer_roots(connection, database.root)
    return [root for root in dict.fromkeys(roots) if root != database.root]


def relocate_path(path: Path, previous_roots: Sequence[Path], root: Path) -> Path:
    """Return the new location of `path` if it was moved or copied with the store, and otherwise `path`."""
    if not previous_roots or (path.is_relative_to(root) and os.path.exists(path)):
        return path
    for previous_root in previous_roots:
        if path.is_relative_to(previous_root) or not os.path.exists(path):
            with suppress(ValueError):  # On Windows, there is no relative path between drives.
                candidate = os.path.normpath(root / os.path.relpath(path, previous_root))
                if os.path.exists(candidate):
                    return Path(candidate)
    return path


def relocate_default_artifacts(
    database: SqliteDatabase, experiment_id: str, new_run_id: str | None = None
) -> None:
    """Move an experiment's artifact location under the store's root, if it has MLflow's default.

    That default is under the working directory, often the project's checkout, wherever the database is.
    `new_run_id` is a run that `mlflow run` has just created in the experiment; it moves if it has no files.
    """
    target = database.root / ARTIFACTS_DIRECTORY / experiment_id
    with database.connect() as connection:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = ?"
        row = connection.execute(query, (experiment_id,)).fetchone()
        current = parse_local_path(row[0]) if row else None
        if current is None or current == target or current.parts[-2:] != (ARTIFACTS_DIRECTORY, experiment_id):
            return
        if current.parent.exists() and current.parents[1] != Path.cwd():
            return  # The user may have chosen this location.
        connection.execute(
            "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?",
            (target.as_uri(), experiment_id),
        )
        if new_run_id and not (current / new_run_id).exists():
            connection.execute(
                "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?",
                ((target / new_run_id / "artifacts").as_uri(), new_run_id),
            )


def parse_local_path(location: str | None) -> Path | None:
    """Return `location` as a path if it is a file URI or an absolute path, and otherwise None."""
    if not location or not (urlparse(location).scheme == "file" or Path(location).is_absolute()):
        return None
    return Path(local_file_uri_to_path(location))


def _is_root_recorded(database: SqliteDatabase) -> bool:
    with database.connect() as connection:
        return _read_roots(connection)[:1] == [database.root]


def _record_roots(connection: sqlite3.Connection, previous_roots: Sequence[Path], root: Path) -> None:
    now = time.time()
    connection.execute(f"CREATE TABLE IF NOT EXISTS {_ROOTS_TABLE} (uri TEXT PRIMARY KEY, left_at REAL)")
    connection.execute(f"UPDATE {_ROOTS_TABLE} SET left_at = ? WHERE left_at IS NULL", (now,))
    connection.executemany(
        f"INSERT OR IGNORE INTO {_ROOTS_TABLE} VALUES (?, ?)",
        [(previous_root.as_uri(), now) for previous_root in previous_roots],
    )
    connection.execute(f"INSERT OR REPLACE INTO {_ROOTS_TABLE} VALUES (?, NULL)", (root.as_uri(),))


def _read_roots(connection: sqlite3.Connection, since: float = 0) -> list[Path]:
    if _ROOTS_TABLE not in list_tables(connection):
        return []
    query = (
        f"SELECT uri FROM {_ROOTS_TABLE} WHERE left_at IS NULL OR left_at > ? "
        "ORDER BY left_at DESC NULLS FIRST"
    )
    return [Path(local_file_uri_to_path(uri)) for (uri,) in connection.execute(query, (since,))]


def _infer_roots(connection: sqlite3.Connection, root: Path) -> Iterator[Path]:
    """Yield the parent of a run's `mlruns` if the run's files are now under `root`, or its lock is there."""
    for run_id, location in connection.execute("SELECT run_uuid, artifact_uri FROM runs").fetchall():
        if (path := parse_local_path(location)) is None:
            continue
        candidate = next(
            (parent.parent for parent in path.parents if parent.name == ARTIFACTS_DIRECTORY), None
        )
        if candidate is None:
            continue
        marker_paths = (
            root / path.relative_to(candidate),
            candidate / STUDIES_DIRECTORY / f"{run_id}.lock",
            candidate / STUDIES_DIRECTORY / f"{run_id}.journal",
        )
        if any(map(os.path.exists, marker_paths)):
            yield candidate


def _find_stale_paths(
    connection: sqlite3.Connection, table: str, column: str, previous_roots: Sequence[Path], root: Path
) -> Iterator[tuple[int, Path, Path]]:
    """Yield (row ID, old path, new path) for each row that points into a previous root.

    Outside `mlruns`, a path counts only if its top-level directory also exists under `root`.
    """
    deepest_first = sorted(previous_roots, key=lambda directory: len(directory.parts), reverse=True)
    for row_id, location in connection.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
        path = parse_local_path(location)
        if path is None or path.is_relative_to(root / ARTIFACTS_DIRECTORY):
            continue
        if previous_root := next(filter(path.is_relative_to, deepest_first), None):
            relative = path.relative_to(previous_root)
            if relative.is_relative_to(ARTIFACTS_DIRECTORY) or root.joinpath(*relative.parts[:1]).exists():
                yield row_id, path, root / relative


def _copy_missing_files(connection: sqlite3.Connection, previous_roots: Sequence[Path], root: Path) -> None:
    """Copy the runs' files to `root`: the database may have moved alone, or written to an old root."""
    for table, column in _ARTIFACT_COLUMNS:
        for _, old_path, new_path in _find_stale_paths(connection, table, column, previous_roots, root):
            _copy_if_missing(old_path, new_path)
    for path in _iter_study_files(connection):
        for previous_root in previous_roots:
            _copy_if_missing(previous_root / path, root / path)


def _iter_study_files(connection: sqlite3.Connection) -> Iterator[Path]:
    """Yield the paths, relative to a root, of the runs' journals and snapshots of in-memory tables."""
    for (run_id,) in connection.execute("SELECT run_uuid FROM runs").fetchall():
        yield Path(STUDIES_DIRECTORY, f"{run_id}.journal")
    query = "SELECT DISTINCT value FROM params WHERE instr(value, ?)"
    for (value,) in connection.execute(query, (IN_MEMORY_URL_PREFIX,)).fetchall():
        for stage_key in re.findall(rf"{IN_MEMORY_URL_PREFIX}([0-9a-f]+)/", value):
            yield get_snapshot_path(Path(STUDIES_DIRECTORY, SNAPSHOT_DIRECTORY), Path(stage_key))


def _copy_if_missing(source: Path, target: Path) -> None:
    if target.exists() or not os.path.exists(source):
        return
    partial_target = target.with_name(f"{target.name}.partial")
    partial_target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, partial_target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, partial_target)
    partial_target.rename(target)
