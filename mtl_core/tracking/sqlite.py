"""The SQLite database of a local store: parsing and validating its URI, and creating it atomically."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

from filelock import FileLock
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import URL, make_url

from mtl_core.errors import MtlError
from mtl_core.runtime.temporary_directory import create_temporary_directory

SQLITE_PREFIX = "sqlite:///"
# Both directories are siblings of the database file.
ARTIFACTS_DIRECTORY = "mlruns"
STUDIES_DIRECTORY = "mtl-studies"

_BUSY_TIMEOUT = 60  # seconds
_TRUE_VALUES = ("1", "on", "t", "true", "y", "yes")
_THREAD_UNSAFE_OPTIONS = {"check_same_thread": _TRUE_VALUES, "nolock": _TRUE_VALUES, "cache": ("shared",)}
_TABLES_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces"}


@dataclass(frozen=True)
class SqliteDatabase:
    path: Path  # with symlinks resolved, so that a store has one root however it is reached
    query_string: str = ""  # such as ?timeout=60
    is_uri_filename: bool = False  # file:PATH?uri=true, which passes options such as mode=ro to SQLite

    @classmethod
    def from_uri(cls, uri: str) -> Self | None:
        """Parse `uri`, or return None if it doesn't name a SQLite file."""
        if not uri.startswith(SQLITE_PREFIX):
            return None
        url = make_url(uri)
        filename = url.database or ""
        if is_uri_filename := filename.startswith("file:") and _has_option(url, "uri", _TRUE_VALUES):
            filename = "" if _has_option(url, "mode", ("memory",)) else url2pathname(urlsplit(filename).path)
        if filename in ("", ":memory:"):
            return None
        _, separator, query = uri.partition("?")
        return cls(Path(os.path.realpath(filename)), separator + query, is_uri_filename)

    @property
    def root(self) -> Path:
        """The directory that holds the database, the artifacts and the study journals."""
        return self.path.parent

    @property
    def uri(self) -> str:
        filename = self.path.as_posix()
        if self.is_uri_filename:
            filename = f"file:{quote(filename, safe='/:')}"
        uri = SQLITE_PREFIX + filename
        if make_url(uri).database != filename:  # It has characters that need escaping.
            uri = str(URL.create("sqlite", database=filename))
        return uri + self.query_string

    @contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Open a connection whose writes are committed as one transaction when the block exits."""
        filename = self.path.as_uri() + self.query_string if self.is_uri_filename else self.path
        connection = sqlite3.connect(filename, timeout=_BUSY_TIMEOUT, uri=self.is_uri_filename)
        with closing(connection), connection:
            yield connection

    def create_lock(self) -> FileLock:
        """Return the lock that guards creation and relocation. The OS releases it if the process dies."""
        return FileLock(self.root / STUDIES_DIRECTORY / f"{self.path.name}.lock")

    def ensure_initialized(self) -> None:
        """Create MLflow's schema if it is missing, or if its creation was interrupted.

        MLflow's migrations are neither atomic nor locked, so they run on a temporary file, which is copied.
        """
        if self._is_initialized():
            return
        with self.create_lock(), closing(sqlite3.connect(":memory:")) as template:
            if self._is_initialized():
                return
            with create_temporary_directory() as temporary_directory:
                migrated = type(self)(temporary_directory / "mlflow.db")
                _run_migrations(migrated, self.root / ARTIFACTS_DIRECTORY)
                with migrated.connect() as source:
                    source.backup(template)
            # Unlike a rename, a backup respects other connections and the journal of a killed process.
            with self.connect() as target:
                if not self._is_initialized():  # `mlflow ui` and `mlflow run` don't take the lock.
                    template.backup(target)

    def _is_initialized(self) -> bool:
        """Check for any row: MLflow inserts its default experiment last, so empty tables are incomplete."""
        if not self.path.exists():
            return False
        with self.connect() as connection:
            tables = list_tables(connection)
            if tables and not tables & {"experiments", "runs"}:
                return True  # It belongs to another application, and MLflow will add its tables.
            identifiers = (
                '"' + table.replace('"', '""') + '"' for table in tables - _TABLES_FILLED_BY_MIGRATIONS
            )
            return any(connection.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall() for name in identifiers)


def validate_sqlite_uri(uri: str, read_only: bool) -> None:
    """Reject a SQLite URI that would lose runs or has an invalid option. Other schemes pass."""
    if not uri.startswith(("sqlite://?", SQLITE_PREFIX)) and uri != "sqlite://":
        return
    url, database = make_url(uri), SqliteDatabase.from_uri(uri)
    if database is None:
        raise MtlError(f"{uri} is an in-memory database. Set MLFLOW_TRACKING_URI to sqlite:///mlflow.db.")
    try:
        (filename,), _ = url.get_dialect()().create_connect_args(url)
    except (TypeError, ValueError) as error:
        raise MtlError(f"{uri} has an invalid option: {error}. Correct MLFLOW_TRACKING_URI.") from None
    if not database.is_uri_filename and filename.startswith(f"{url.database}?"):
        raise MtlError(
            f"SQLite would parse the options in {uri} as part of the filename. "
            f"Set MLFLOW_TRACKING_URI to {uri.replace(SQLITE_PREFIX, SQLITE_PREFIX + 'file:', 1)}."
        )
    if read_only:
        return
    for option, values in _THREAD_UNSAFE_OPTIONS.items():
        if _has_option(url, option, values):
            raise MtlError(
                f"{option}={url.query[option]} in {uri} isn't thread-safe, and trials write from several "
                "threads. Remove it from MLFLOW_TRACKING_URI."
            )


def list_tables(connection: sqlite3.Connection) -> set[str]:
    query = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite_%'"
    return {name for (name,) in connection.execute(query)}


def _run_migrations(database: SqliteDatabase, artifact_root: Path) -> None:
    SqlAlchemyStore(database.uri, artifact_root.as_uri()).engine.dispose()


def _has_option(url: URL, option: str, values: tuple[str, ...]) -> bool:
    return str(url.query.get(option)).lower() in values
