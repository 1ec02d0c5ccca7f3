"""A disk cache of fixed-size values under 32-byte keys.

Values are stored in pack files, so that a million of them are quick to count and evict. A pack is two
append-only files with a single writer: `.records` has each key, value and checksum, and `.keys` has a prefix
of each key. A truncated or corrupt record is a cache miss.
"""

import os
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtl_core.storage.cache import Lease, get_checks_directory, translate_cache_errors
from mtl_core.storage.record_files import read_records

_KEY_BYTES = 32
_PREFIX_BYTES = 8
_CHECKSUM_BYTES = 4
_PACK_STRIDE = 2**32  # address = pack index * _PACK_STRIDE + record index


class CachedRecord(NamedTuple):
    """A cached value, and the address from which `RecordCache.read_values` reads it again."""

    address: int
    value: bytes


class RecordCache:
    """The packs that exist under `name` at construction, plus pack 0, to which this instance appends.

    No pack is evicted while the instance is alive.
    """

    def __init__(self, name: str, value_size: int) -> None:
        self._directory = get_checks_directory()
        self._record_size = _KEY_BYTES + value_size + _CHECKSUM_BYTES
        self._lease = Lease()
        self._lease.acquire([self._directory])
        self._pack_paths = [self._directory / f"{name}.{uuid.uuid4().hex}.records"]
        self._written_count = 0
        prefixes, addresses = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for index_path in sorted(self._directory.glob(f"{name}.*.keys")):
            with suppress(OSError):
                content = index_path.read_bytes()
                record_count = len(content) // _PREFIX_BYTES
                prefixes.append(np.frombuffer(content, np.uint64, record_count))
                first_address = len(self._pack_paths) * _PACK_STRIDE
                addresses.append(first_address + np.arange(record_count, dtype=np.int64))
                self._pack_paths.append(index_path.with_suffix(".records"))
        self._untouched_packs = set(range(1, len(self._pack_paths)))
        order = np.concatenate(prefixes).argsort(kind="stable")
        self._prefixes = np.concatenate(prefixes)[order]
        self._addresses = np.concatenate(addresses)[order]

    def find(self, keys: Sequence[bytes]) -> dict[bytes, CachedRecord]:
        """Return the record of each key that had a valid one when this instance was created."""
        prefixes = np.frombuffer(b"".join(key[:_PREFIX_BYTES] for key in keys), np.uint64)
        starts = self._prefixes.searchsorted(prefixes)
        ends = self._prefixes.searchsorted(prefixes, "right")
        hits: dict[bytes, CachedRecord] = {}
        # A key has several candidates if a record was corrupt, or if two runs wrote it concurrently.
        while len(pending := np.flatnonzero(starts < ends)):
            addresses = self._addresses[starts[pending]]
            starts[pending] += 1
            for position, record in self._read_records(addresses):
                key_index = int(pending[position])
                key, value = keys[key_index], record[_KEY_BYTES:-_CHECKSUM_BYTES]
                if len(record) == self._record_size and record == _encode_record(key, value):
                    hits[key] = CachedRecord(int(addresses[position]), value)
                    ends[key_index] = 0
        self._touch_packs({hit.address // _PACK_STRIDE for hit in hits.values()})
        return hits

    def add(self, values: dict[bytes, bytes]) -> dict[bytes, CachedRecord]:
        """Append `values` to this instance's pack, and return their records by key."""
        if values:
            pack_path = self._pack_paths[0]
            with translate_cache_errors():
                self._directory.mkdir(parents=True, exist_ok=True)
                with pack_path.open("ab") as record_file:
                    if record_file.tell() != self._written_count * self._record_size:
                        raise OSError(f"{pack_path.name} was modified while it was being written")
                    record_file.writelines(_encode_record(key, value) for key, value in values.items())
                with pack_path.with_suffix(".keys").open("ab") as index_file:
                    index_file.writelines(key[:_PREFIX_BYTES] for key in values)
        first_address = self._written_count
        self._written_count += len(values)
        return {key: CachedRecord(address, values[key]) for address, key in enumerate(values, first_address)}

    def read_values(self, addresses: NDArray[np.int64]) -> list[bytes]:
        """Read the values at addresses that `find` or `add` returned."""
        records = dict(self._read_records(addresses))
        with translate_cache_errors():
            if sum(map(len, records.values())) < len(addresses) * self._record_size:
                raise OSError(f"files in {self._directory.name} were removed while the command was running")
        return [records[position][_KEY_BYTES:-_CHECKSUM_BYTES] for position in range(len(addresses))]

    def _read_records(self, addresses: NDArray[np.int64]) -> Iterator[tuple[int, bytes]]:
        """Yield each address's position in `addresses` and its record. Unreadable packs are skipped."""
        pack_indices, record_indices = np.divmod(addresses, _PACK_STRIDE)
        for pack_index in set(pack_indices.tolist()):
            positions = np.flatnonzero(pack_indices == pack_index)
            with suppress(OSError):
                pack_path = self._pack_paths[pack_index]
                records = read_records(pack_path, self._record_size, record_indices[positions].tolist())
                yield from zip(positions.tolist(), records, strict=True)

    def _touch_packs(self, pack_indices: set[int]) -> None:
        """Update each pack's mtime once, for LRU eviction."""
        for pack_index in self._untouched_packs & pack_indices:
            with suppress(OSError):  # The file may belong to another user.
                os.utime(self._pack_paths[pack_index])
        self._untouched_packs -= pack_indices


def invalidate_records(name: str) -> None:
    """Hide the records under `name` from later runs. Running commands can still read theirs."""
    for index_path in get_checks_directory().glob(f"{name}.*.keys"):
        with suppress(OSError):
            index_path.unlink()


def _encode_record(key: bytes, value: bytes) -> bytes:
    return key + value + zlib.crc32(value, zlib.crc32(key)).to_bytes(_CHECKSUM_BYTES)
