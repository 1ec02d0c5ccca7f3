"""SHA-256 digests of files, cached so that an unchanged file is not read again.

A program can restore a file's size and mtime, but not its inode's ctime. The ctime is reliable only on a
local file system that maintains it. Anywhere else, every file is hashed on every run.
"""

import hashlib
import os
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mtl_core.inference.images import ImageError, open_file
from mtl_core.storage.record_cache import RecordCache, invalidate_records

# Excluded: FAT and NTFS, which report no ctime; network file systems, which cache it and use another clock;
# and tmpfs, where a write through mmap may not update it.
_CTIME_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay", "apfs", "hfs"}
# A second write leaves the ctime unchanged within one clock tick, and through mmap until the page is written
# back, which Linux does in about 30 s.
_MIN_CTIME_AGE_NS = 60 * 10**9
_CACHE_NAME = "digests"
_DIGEST_BYTES = 32


class HashResult(NamedTuple):
    """A file's digest, or the reason why it could not be read."""

    digest: str  # in hex; empty if there is an error
    error: str | None = None


class DigestCache:
    """File digests, cached under a key that is derived from each file's metadata."""

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._record_cache = RecordCache(_CACHE_NAME, _DIGEST_BYTES)
        self._ctime_devices = _find_ctime_devices()

    def hash_files(self, paths: Sequence[Path]) -> list[HashResult]:
        """Return a result for each path, in order. Only cache misses are read."""
        # Keys are computed before the files are read, so a write in between leaves a key that never recurs.
        keys = [self._compute_key(path) for path in paths]
        cached = self._record_cache.find([key for key in keys if key])
        missing_paths = [path for path, key in zip(paths, keys, strict=True) if key not in cached]
        computed = self._pool.map(_hash_file, missing_paths)
        results = [HashResult(cached[key].value.hex()) if key in cached else next(computed) for key in keys]
        self._record_cache.add(
            {
                key: bytes.fromhex(result.digest)
                for key, result in zip(keys, results, strict=True)
                if key and result.digest and key not in cached
            }
        )
        return results

    def _compute_key(self, path: Path) -> bytes:
        """Return a key that any write to the file would change, or b"" if its metadata can't promise that."""
        now_ns = time.time_ns()
        try:
            stat = path.stat()
        except OSError, ValueError:
            return b""
        if stat.st_dev not in self._ctime_devices or now_ns - stat.st_ctime_ns < _MIN_CTIME_AGE_NS:
            return b""
        metadata = str(path), stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return hashlib.sha256(ascii(metadata).encode()).digest()


def get_file_identities(paths: Sequence[Path]) -> list[tuple[object, ...]]:
    """Return a tuple for each file that changes whenever the file does, even if its mtime is restored."""
    ctime_devices = _find_ctime_devices()
    identities: list[tuple[object, ...]] = []
    for path in paths:
        stat = path.stat()
        version = (stat.st_mtime_ns, stat.st_ctime_ns) if stat.st_dev in ctime_devices else _hash_file(path)
        identities.append((str(path), stat.st_size, *version))
    return identities


def invalidate_digests() -> None:
    """Make later runs hash every file again."""
    invalidate_records(_CACHE_NAME)


def _hash_file(path: Path) -> HashResult:
    try:
        with open_file(path) as stream:
            return HashResult(hashlib.file_digest(stream, "sha256").hexdigest())
    except (ImageError, OSError) as error:
        return HashResult("", str(error))


def _find_ctime_devices() -> set[int]:
    """Return the `st_dev` of each mounted file system whose ctime is reliable."""
    import psutil

    file_systems: dict[str, str] = {}  # by mount point
    with suppress(OSError):
        for mount in psutil.disk_partitions(all=True) if os.name == "posix" else ():
            prefix = mount.mountpoint.rstrip("/") + "/"
            # A later mount hides the earlier mounts below it.
            file_systems = {
                mount_point: file_system
                for mount_point, file_system in file_systems.items()
                if not mount_point.startswith(prefix)
            }
            file_systems[prefix] = mount.fstype
    devices = set()
    for mount_point, file_system in file_systems.items():
        if file_system in _CTIME_FILE_SYSTEMS:
            with suppress(OSError):
                devices.add(Path(mount_point).stat().st_dev)
    return devices
