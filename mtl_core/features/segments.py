"""The feature cache's file format.

A segment stores one feature in two append-only files with a single writer: `.features` has fixed-size
records, and `.index` has each record's key and checksum. A record is valid only if its index entry is
complete and its checksum matches, so neither a killed process nor disk corruption yields wrong features.
"""

import uuid
import zlib
from collections.abc import Buffer, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.inference.task import Indices
from mtl_core.storage.record_files import read_records

_INDEX_ENTRY = np.dtype([("key", "V16"), ("checksum", "<u4")])
_MAX_OPEN_MAPS = 6  # Each memory map holds a file descriptor.
# Mapped pages count as resident memory, so a larger feature is unmapped after this many bytes are read.
_MAX_MAPPED_BYTES = 2**27
# A page fault maps 64 KB or more, so a few small records would map an entire file. Small records are read
# without a map once they total more than the second limit.
_MAX_SMALL_RECORD_BYTES = 2**14
_MAX_MAPPED_SMALL_RECORD_BYTES = 2**24


def write_segments(
    directory: Path,
    feature_names: Sequence[str],
    batches: Iterable[tuple[Sequence[bytes], Sequence[NDArray[Any]]]],
) -> Iterator[int]:
    """Write one new segment per feature, and yield the size of each batch once it is flushed.

    A batch is (keys, features): an array for each feature, with a row for each key.
    """
    directory.mkdir(parents=True, exist_ok=True)
    segment_id = uuid.uuid4().hex
    with ExitStack() as stack:
        record_files, index_files = (
            [
                stack.enter_context((directory / f"{name}.{segment_id}.{extension}").open("xb"))
                for name in feature_names
            ]
            for extension in ("features", "index")
        )
        pool = stack.enter_context(ThreadPoolExecutor(get_usable_cpu_count()))
        for keys, features in batches:
            # A single record is written in less time than it takes to pass it to a thread.
            map_features = pool.map if len(keys) > 1 else map
            list(map_features(partial(_append_records, keys), record_files, index_files, features))
            yield len(keys)


class SegmentReader:
    """Reads one feature's records by index into `keys`. `example` gives a record's shape and dtype."""

    def __init__(
        self, directory: Path, feature_name: str, keys: Sequence[bytes], example: NDArray[Any]
    ) -> None:
        self.segment_paths: list[Path] = []
        self.record_size = example.nbytes
        self._directory = directory
        self._feature_name = feature_name
        self._keys = keys
        self._example = example
        self._locations = np.full((len(keys), 2), -1)  # (segment index, record index), or -1 if not located
        self._located_bytes = 0
        self._bytes_since_unmap = 0
        self._get_map = lru_cache(maxsize=_MAX_OPEN_MAPS)(self._map_segment)

    def filter_unlocated(self, indices: Indices) -> Indices:
        """Return the `indices` whose records have not been located, without reading the disk."""
        return np.asarray(indices[self._locations[indices, 0] < 0])

    def find_missing(self, indices: Indices) -> Indices:
        """Locate the records of `indices` on disk, and return the indices of the missing or corrupt ones."""
        pending = self.filter_unlocated(indices)
        pending_keys = np.fromiter(
            (self._keys[index] for index in pending), _INDEX_ENTRY["key"], len(pending)
        )
        # Rows with the same image share a key.
        keys, inverse = np.unique(pending_keys.view("S16"), return_inverse=True)
        locations = np.full((len(keys), 2), -1)
        for index_path in sorted(self._directory.glob(f"{self._feature_name}.*.index")) if len(keys) else ():
            segment_path, content = index_path.with_suffix(".features"), index_path.read_bytes()
            if not segment_path.is_file():
                continue
            entries = np.frombuffer(content, _INDEX_ENTRY, count=len(content) // _INDEX_ENTRY.itemsize)
            entry_keys = entries["key"].view("S16")
            key_indices = keys.searchsorted(entry_keys).clip(max=len(keys) - 1)
            candidates = np.flatnonzero((keys[key_indices] == entry_keys) & (locations[key_indices, 0] < 0))
            if valid_records := list(self._iter_valid_records(segment_path, entries, candidates)):
                if segment_path not in self.segment_paths:
                    self.segment_paths.append(segment_path)
                locations[key_indices[valid_records], 0] = self.segment_paths.index(segment_path)
                locations[key_indices[valid_records], 1] = valid_records
                self._located_bytes += len(valid_records) * self.record_size
        self._locations[pending] = locations[inverse]
        self._get_map.cache_clear()  # Another process may have appended to a segment since it was mapped.
        return self.filter_unlocated(indices)

    def gather(self, indices: Indices, patch_indices: Indices | None = None) -> NDArray[Any]:
        """Return located records. With (len(indices), count) `patch_indices`, only those patches of each."""
        self._bytes_since_unmap += len(indices) * self.record_size
        if min(self._bytes_since_unmap, self._located_bytes) > _MAX_MAPPED_BYTES:
            self._get_map.cache_clear()
            self._bytes_since_unmap = 0
        segment_indices, offsets = self._locations[indices].T
        read_segment, item_shape = self._read_full_records, self._example.shape
        if patch_indices is not None:
            offsets = offsets[:, None] * len(self._example) + patch_indices
            read_segment, item_shape = self._read_patches, self._example.shape[1:]

        if (segment_indices == segment_indices[0]).all():
            return read_segment(segment_indices[0], offsets)
        result = np.empty((*offsets.shape, *item_shape), self._example.dtype)
        for segment_index in np.unique(segment_indices):
            in_segment = segment_indices == segment_index
            result[in_segment] = read_segment(segment_index, offsets[in_segment])
        return result

    def _iter_valid_records(
        self, segment_path: Path, entries: NDArray[Any], record_indices: Indices
    ) -> Iterator[int]:
        with segment_path.open("rb") as file:
            for record_index in map(int, record_indices):
                key, checksum = entries[record_index].item()
                file.seek(record_index * self.record_size)
                if _compute_checksum(key, file.read(self.record_size)) == checksum:
                    yield record_index

    def _read_full_records(self, segment_index: int, offsets: Indices) -> NDArray[Any]:
        if (
            self.record_size > _MAX_SMALL_RECORD_BYTES
            or self._located_bytes <= _MAX_MAPPED_SMALL_RECORD_BYTES
        ):
            return np.asarray(self._get_map(segment_index).take(offsets, axis=0))
        records = read_records(self.segment_paths[segment_index], self.record_size, offsets.tolist())
        values = np.frombuffer(bytearray().join(records), self._example.dtype)
        return values.reshape(len(offsets), *self._example.shape)

    def _read_patches(self, segment_index: int, offsets: Indices) -> NDArray[Any]:
        records = self._get_map(segment_index)
        return np.asarray(records.reshape(-1, records.shape[2]).take(offsets, axis=0))

    def _map_segment(self, segment_index: int) -> NDArray[Any]:
        path = self.segment_paths[segment_index]
        shape = path.stat().st_size // self.record_size, *self._example.shape
        return np.asarray(np.memmap(path, self._example.dtype, mode="r", shape=shape))


def _append_records(
    keys: Sequence[bytes], record_file: BinaryIO, index_file: BinaryIO, feature: NDArray[Any]
) -> None:
    records = np.ascontiguousarray(feature)
    record_file.write(records.data)
    record_file.flush()
    for key, record in zip(keys, records, strict=True):
        index_file.write(key + _compute_checksum(key, record.data).to_bytes(4, "little"))
    index_file.flush()


def _compute_checksum(key: bytes, record: Buffer) -> int:
    return zlib.crc32(record, zlib.crc32(key))
