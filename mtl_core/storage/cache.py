"""The cache directory: its layout, leases on the entries in use, and LRU eviction."""

import math
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

from filelock import FileLock, Timeout

from mtl_core.errors import StoreError
from mtl_core.runtime.formatting import format_byte_size
from mtl_core.runtime.result import Result
from mtl_core.settings.loading import get_cache_directory, get_cache_limit_bytes
from mtl_core.storage.stage_snapshots import get_user_snapshot_directory, is_only_copy, write_snapshot

STAGE_SIZE_FILE = ".size"  # A stage records its total bytes, since it may have a million files.

_DEFAULT_ADVICE = (
    "cache less: --sample, --blocks 1, a smaller --image-size, or --depth neck, which takes a few KB an image"
)
_RESERVED_DISK_BYTES = 2**29  # for checkpoints and the model, which often go to the same disk
_DISK_BLOCK_BYTES = 4096
# MTL_CACHE_DIR may contain a user's `staged` or `checks` directory, so only names that we generate count.
_STAGE_NAME = re.compile(r"[0-9a-f]{24}")
_CHECK_NAME = re.compile(r"(copies-[0-9a-f]{32}|.+\.)?[0-9a-f]{32}\.(records|npz)")


@dataclass(frozen=True)
class _CacheEntry:
    """A unit of eviction: a feature segment, an exported graph, a stage, or a file of check results."""

    path: Path
    size: int
    last_used: float
    in_use: bool


@dataclass(frozen=True)
class CacheUsage(Result):
    """The result of `mtl cache`. Sizes are in bytes, and the field names are the keys of `--json`."""

    folder: Path
    size: int
    in_use: int
    limit: int

    def format_summary(self) -> list[str]:
        in_use = f", {format_byte_size(self.in_use)} of it in use" if self.in_use else ""
        return [
            f"{self.folder} holds {format_byte_size(self.size)}{in_use}. Its limit is "
            f"{format_byte_size(self.limit)}."
        ]


def get_trunk_directory(name: str) -> Path:
    """Return the directory for one trunk's features and exported graphs."""
    return get_cache_directory() / "trunks" / name


def get_staging_directory() -> Path:
    """Return the directory that contains every stage."""
    return get_cache_directory().resolve() / "staged"


def get_checks_directory() -> Path:
    """Return the directory for image digests, fingerprints and duplicate matches."""
    return get_cache_directory() / "checks"


@contextmanager
def translate_cache_errors() -> Iterator[None]:
    """Convert an `OSError` in the block to a `StoreError` that names the cache directory."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"The cache in {get_cache_directory()} can't be used: {error.strerror or error}. "
            "Free some space with `mtl cache --clear`, or set MTL_CACHE_DIR to another directory."
        ) from error


class Lease:
    """Protection from eviction, backed by a file lock that the OS releases if the process dies."""

    def __init__(self) -> None:
        self._lease_file = get_cache_directory() / "leases" / f"{uuid.uuid4().hex}.txt"
        self._lock = FileLock(self._lease_file.with_suffix(".lock"), thread_local=False)
        self._paths: set[Path] = set()

    def acquire(self, paths: Iterable[Path], instead_of: Path | None = None) -> None:
        """Add `paths` to the lease, and drop `instead_of`. A directory covers all of its files."""
        self._paths = (self._paths | set(paths)) - {instead_of}
        with _lock_cache():
            if not self._lock.is_locked:
                self._lock.acquire()
            self._lease_file.write_text("\n".join(path.name for path in self._paths), encoding="utf-8")

    def close(self) -> None:
        self._lock.release()


def get_usage() -> CacheUsage:
    """Return the cache's total size, leased size and limit."""
    with _lock_cache():
        entries = _list_entries()
    leased_size = _compute_size(entry for entry in entries if entry.in_use)
    return CacheUsage(get_cache_directory(), _compute_size(entries), leased_size, get_cache_limit_bytes())


def clear() -> None:
    """Remove every entry that is not leased."""
    with _lock_cache():
        for entry in _list_entries():
            if not entry.in_use:
                _remove_entry(entry)


def ensure_cache_space(required_bytes: int, advice: str = _DEFAULT_ADVICE) -> None:
    """Evict the least recently used entries until `required_bytes` more fit the cache limit and the disk.

    If the disk would be too small even then, evict nothing and raise a `StoreError` that ends with `advice`.
    """
    with _lock_cache():
        entries = _list_entries()
        free_bytes = shutil.disk_usage(get_cache_directory()).free - _RESERVED_DISK_BYTES
        available_bytes = free_bytes + _compute_size(entry for entry in entries if not entry.in_use)
        if required_bytes > available_bytes:
            raise StoreError(
                f"The cache needs {format_byte_size(required_bytes)} more, and {get_cache_directory()} has "
                f"{format_byte_size(max(available_bytes, 0))} available.\n"
                f"Set MTL_CACHE_DIR to a larger disk, or {advice}."
            )
        _evict_entries(
            entries, required_bytes - min(free_bytes, get_cache_limit_bytes() - _compute_size(entries))
        )


def trim_checks() -> None:
    """Evict check results beyond the cache limit, which nothing else enforces if no model is ever trained.

    Features are not evicted, since the current run may be about to use them.
    """
    with _lock_cache():
        entries = _list_check_entries(_collect_leased_names())
        _evict_entries(entries, _compute_size(entries) - get_cache_limit_bytes())


@contextmanager
def _lock_cache() -> Iterator[None]:
    with translate_cache_errors():
        (get_cache_directory() / "leases").mkdir(parents=True, exist_ok=True)
        with FileLock(get_cache_directory() / "cache.lock"):
            yield


def _collect_leased_names() -> set[str]:
    """Return the file names in active leases, and delete the leases whose lock was released."""
    names = set()
    for lease_file in (get_cache_directory() / "leases").glob("*.txt"):
        lock_file = lease_file.with_suffix(".lock")
        try:
            with FileLock(lock_file, timeout=0):
                lease_file.unlink()
            lock_file.unlink(missing_ok=True)
        except Timeout:
            names |= set(lease_file.read_text(encoding="utf-8").splitlines())
    return names


def _list_entries() -> list[_CacheEntry]:
    leased_names = _collect_leased_names()
    return [
        *_list_trunk_entries(leased_names),
        *_list_stage_entries(leased_names),
        *_list_check_entries(leased_names),
    ]


def _list_trunk_entries(leased_names: set[str]) -> list[_CacheEntry]:
    entries = []
    for path in (get_cache_directory() / "trunks").glob("*/*"):
        if path.suffix in (".features", ".onnx"):
            stat = path.stat()
            in_use = path.name in leased_names or path.parent.name in leased_names
            entries.append(_CacheEntry(path, stat.st_size, stat.st_mtime, in_use))
    return entries


def _list_stage_entries(leased_names: set[str]) -> list[_CacheEntry]:
    entries = []
    for directory in _list_matching_paths(get_staging_directory(), _STAGE_NAME):
        size_file = directory / STAGE_SIZE_FILE
        try:
            stage_size, last_used = int(size_file.read_text()), size_file.stat().st_mtime
        except OSError, ValueError:  # The stage was just created, or its size file is being written.
            stage_size, last_used = 0, 0
        entries.append(_CacheEntry(directory, stage_size, last_used, directory.name in leased_names))
    return entries


def _list_check_entries(leased_names: set[str]) -> list[_CacheEntry]:
    entries = []
    for path in _list_matching_paths(get_checks_directory(), _CHECK_NAME):
        with suppress(FileNotFoundError):  # A temporary file was just renamed.
            disk_size = _get_disk_size(path) + _get_disk_size(path.with_suffix(".keys"))
            in_use = path.parent.name in leased_names
            entries.append(_CacheEntry(path, disk_size, path.stat().st_mtime, in_use))
    return entries


def _list_matching_paths(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    return [path for path in directory.glob("*") if pattern.fullmatch(path.name)]


def _get_disk_size(path: Path) -> int:
    try:
        return math.ceil(path.stat().st_size / _DISK_BLOCK_BYTES) * _DISK_BLOCK_BYTES
    except FileNotFoundError:
        return 0


def _compute_size(entries: Iterable[_CacheEntry]) -> int:
    return sum(entry.size for entry in entries)


def _evict_entries(entries: Iterable[_CacheEntry], excess_bytes: int) -> None:
    """Remove unleased entries, least recently used first, until `excess_bytes` are freed."""
    for entry in sorted(entries, key=attrgetter("last_used")):
        if excess_bytes > 0 and not entry.in_use and _remove_entry(entry):
            excess_bytes -= entry.size


def _remove_entry(entry: _CacheEntry) -> bool:
    """Remove `entry`, and return whether it was. The only copy of a table is saved first, or else kept."""
    if entry.path.is_dir():
        try:
            if is_only_copy(entry.path):
                write_snapshot(entry.path, get_user_snapshot_directory())
        except OSError:
            return False
        shutil.rmtree(entry.path)
        return True
    for index_suffix in (".index", ".keys"):  # of features and of check results
        entry.path.with_suffix(index_suffix).unlink(missing_ok=True)
    entry.path.unlink()
    with suppress(OSError):  # The directory is not empty.
        entry.path.parent.rmdir()
    return True
