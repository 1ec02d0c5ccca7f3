"""A stage: one source's directory in the cache, whose manifest lets later runs skip fetching and hashing."""

import hashlib
import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock

from mtl_core.data.staging.origins import Origin, find_stage_directory
from mtl_core.storage.cache import (
    STAGE_SIZE_FILE,
    Lease,
    ensure_cache_space,
    get_staging_directory,
    translate_cache_errors,
)
from mtl_core.storage.stage_snapshots import COMPLETE_MARKER, ORIGIN_FILE

_FORMAT_VERSION = 1  # Part of every key: increment it when a source would be staged differently.
_MANIFEST_FILE = ".ledger"
_TEMPORARY_DIRECTORY = ".partial"
_MAX_RESERVATION_BYTES = 2**26  # reserved ahead at a time, when the total size is unknown

_active_lease: ContextVar[Lease | None] = ContextVar("lease", default=None)


class _ManifestEntry(NamedTuple):
    digest: str
    size: int
    mtime_ns: int
    version: str  # of the remote object that the file was fetched from, or ""

    def matches_file(self, path: str) -> bool:
        try:
            stat = os.stat(path)  # noqa: PTH116  # Creating a Path for each of a million files takes seconds.
        except OSError:
            return False
        return (stat.st_size, stat.st_mtime_ns) == (self.size, self.mtime_ns)


@contextmanager
def lease_stages() -> Iterator[None]:
    """Protect every stage that the block writes or reuses from eviction until the block ends."""
    with closing(Lease()) as lease, _active_lease.set(lease):
        yield


def compute_stage_key(*identity: object) -> str:
    """Hash the `repr` of the values that identify a source."""
    return hashlib.sha256(ascii((_FORMAT_VERSION, *identity)).encode()).hexdigest()[:24]


class Stage:
    """One source's files. Names are relative to `directory`, with forward slashes. Writes are thread-safe."""

    def __init__(self, key: str) -> None:
        self.directory = get_staging_directory() / key
        self._manifest: dict[str, _ManifestEntry] = {}
        self._manifest_lock = threading.Lock()
        self._written_bytes = self._reserved_bytes = 0
        self._lease = _active_lease.get() or Lease()  # A new lease ends when this instance is collected.
        self._lease.acquire([self.directory])

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Lock the stage and load its manifest. A second process blocks, and then reuses the files."""
        with translate_cache_errors():
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / ".lock"):
                self._manifest = _read_manifest(self.directory)
                self._written_bytes = sum(entry.size for entry in self._manifest.values())
                self._reserved_bytes = self._written_bytes
                (self.directory / _TEMPORARY_DIRECTORY).mkdir(exist_ok=True)
                try:
                    yield self
                finally:
                    shutil.rmtree(self.directory / _TEMPORARY_DIRECTORY, ignore_errors=True)
                    (self.directory / STAGE_SIZE_FILE).write_text(str(self._written_bytes))
                    self._manifest = {}

    def is_complete(self) -> bool:
        """Return whether the entire source was written, and no file has changed since."""
        is_marked = (self.directory / COMPLETE_MARKER).exists()
        return is_marked and bool(self._manifest) and all(map(self.has_file, self._manifest))

    @contextmanager
    def rebuild(self) -> Iterator[None]:
        """Clear the stage, and mark it complete after the block. An exception leaves it empty."""
        self._clear()
        try:
            yield
        except BaseException:
            self._clear()
            raise
        (self.directory / COMPLETE_MARKER).touch()

    def write_origin(self, origin: Origin) -> None:
        temporary_path = self.make_temporary_path()
        temporary_path.write_text(origin.to_json())
        temporary_path.replace(self.directory / ORIGIN_FILE)

    def has_file(self, name: str, version: str = "") -> bool:
        """Return whether `name` was written at `version`, and is unchanged."""
        entry = self._manifest.get(name)
        return bool(entry and entry.version == version and entry.matches_file(f"{self.directory}/{name}"))

    def reserve_space(self, byte_count: int) -> None:
        """Reserve cache space for `byte_count` bytes beyond those already written."""
        missing_bytes = self._written_bytes + byte_count - self._reserved_bytes
        if missing_bytes > 0:
            ensure_cache_space(missing_bytes, "pass a subset of the data")
            self._reserved_bytes += missing_bytes
            (self.directory / STAGE_SIZE_FILE).write_text(str(self._reserved_bytes))

    def make_temporary_path(self) -> Path:
        """Return a unique path that is deleted when the stage is unlocked."""
        return self.directory / _TEMPORARY_DIRECTORY / uuid.uuid4().hex

    def write_file(self, name: str, chunks: Iterable[bytes]) -> None:
        """Write `chunks` to `name` atomically, and add it to the manifest."""
        temporary_path, hasher = self.make_temporary_path(), hashlib.sha256()
        with temporary_path.open("wb") as stream:
            for chunk in chunks:
                stream.write(chunk)
                hasher.update(chunk)
        self._commit_file(temporary_path, name, hasher.hexdigest(), "")

    def add_file(self, temporary_path: Path, name: str, version: str = "") -> None:
        """Move a finished file from `make_temporary_path` to `name`, and add it to the manifest."""
        with temporary_path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        self._commit_file(temporary_path, name, digest, version)

    def _commit_file(self, temporary_path: Path, name: str, digest: str, version: str) -> None:
        path, stat = self.directory / name, temporary_path.stat()
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)
        entry = _ManifestEntry(digest, stat.st_size, stat.st_mtime_ns, version)
        with self._manifest_lock:
            _append_to_manifest(self.directory, name, entry)
            replaced_bytes = self._manifest[name].size if name in self._manifest else 0
            self._written_bytes += entry.size - replaced_bytes
            self._manifest[name] = entry
            if self._written_bytes > self._reserved_bytes:
                self.reserve_space(min(self._written_bytes, _MAX_RESERVATION_BYTES))

    def _clear(self) -> None:
        (self.directory / COMPLETE_MARKER).unlink(missing_ok=True)
        (self.directory / _MANIFEST_FILE).unlink(missing_ok=True)
        for path in self.directory.iterdir():
            if path.is_dir() and path.name != _TEMPORARY_DIRECTORY:
                shutil.rmtree(path)
        self._manifest = {}
        self._written_bytes = self._reserved_bytes = 0


def get_staged_digests(paths: Sequence[Path]) -> list[str]:
    """Return each path's digest from its stage's manifest, or "" if it is not staged or has changed."""
    manifests: dict[str, dict[str, _ManifestEntry]] = {}
    digests = []
    for path in map(str, paths):
        entry = None
        if directory := find_stage_directory(path):
            if directory not in manifests:
                manifests[directory] = _read_manifest(Path(directory))
            entry = manifests[directory].get(path[len(directory) + 1 :].replace(os.sep, "/"))
        digests.append(entry.digest if entry and entry.matches_file(path) else "")
    return digests


def _append_to_manifest(directory: Path, name: str, entry: _ManifestEntry) -> None:
    line = json.dumps([name, entry.digest, entry.size, entry.mtime_ns, entry.version])
    with (directory / _MANIFEST_FILE).open("a", encoding="ascii") as stream:
        stream.write("\n" + line)  # The newline comes first, since a kill may have truncated the last line.


def _read_manifest(directory: Path) -> dict[str, _ManifestEntry]:
    manifest = {}
    with suppress(OSError), (directory / _MANIFEST_FILE).open("rb") as stream:
        for line in stream:
            with suppress(ValueError, TypeError):
                name, digest, size, mtime_ns, version = json.loads(line)
                manifest[name] = _ManifestEntry(digest, size, mtime_ns, version)
    return manifest
