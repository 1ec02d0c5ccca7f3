"""Which artifact directories belong to the current store alone, and so may be deleted."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from mtl_core.errors import StoreError
from mtl_core.tracking import store
from mtl_core.tracking.relocation import parse_local_path
from mtl_core.tracking.sqlite import ARTIFACTS_DIRECTORY, SqliteDatabase, list_tables

_SQLITE_HEADER = b"SQLite format 3\0"
_ID_COLUMNS = {"runs": "run_uuid", "logged_models": "model_id"}


class OwnedFiles:
    """The files in `mlruns` beside a SQLite database. A copy of any other store may share its files."""

    def __init__(self) -> None:
        self._database = store.get_sqlite_database()
        self._shared_ids = set(_iter_sibling_ids(self._database)) if self._database else set()

    def find_directory(self, owner_id: str, location: str) -> Path | None:
        """Return the directory of the run or logged model `owner_id`, unless another store may use it."""
        path = parse_local_path(location)
        if self._database is None or path is None or owner_id in self._shared_ids:
            return None
        path = Path(os.path.realpath(path))  # A copy of a symlink still points to the original's files.
        is_inside_store = path.is_relative_to(self._database.root / ARTIFACTS_DIRECTORY)
        return path if is_inside_store and path.parent.name == owner_id else None


def measure_directory(directory: Path) -> int:
    """Return the size of the files under `directory` in bytes, without following symlinks."""
    return sum((parent / name).lstat().st_size for parent, _, names in directory.walk() for name in names)


def delete_directory(directory: Path) -> None:
    """Delete an artifact directory, and its parent if that is then empty."""
    try:
        shutil.rmtree(directory)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise StoreError(
            f"{directory} can't be deleted: {error.strerror}. Correct that, and run `mtl clean` again."
        ) from None
    with suppress(OSError):
        directory.parent.rmdir()


def _iter_sibling_ids(database: SqliteDatabase) -> Iterator[str]:
    """Yield the run and model IDs of the other databases in the root: `cp mlflow.db copy.db` shares files."""
    for path in database.root.iterdir():
        with suppress(OSError, sqlite3.Error):
            if path.is_file() and not path.samefile(database.path) and _has_sqlite_header(path):
                with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
                    for table in _ID_COLUMNS.keys() & list_tables(connection):
                        rows = connection.execute(f"SELECT {_ID_COLUMNS[table]} FROM {table}")
                        yield from (owner_id for (owner_id,) in rows)


def _has_sqlite_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
