"""Hashing, decoding and fingerprinting every image once, before any training."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.digests import DigestCache, HashResult
from mtl_core.data.duplicates.fingerprints import (
    FINGERPRINT_DTYPE,
    FINGERPRINT_VERSION,
    compute_fingerprint,
    is_blank,
    unpack_levels,
)
from mtl_core.data.duplicates.keypoints import disable_opencv_threads
from mtl_core.data.heic import has_heic_decoder, is_heic_file
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.staging.stage import get_staged_digests
from mtl_core.inference.images import PREPROCESSING_VERSION, ImageError
from mtl_core.inference.levels import IntensityLevels
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.runtime import progress
from mtl_core.storage.cache import trim_checks
from mtl_core.storage.record_cache import CachedRecord, RecordCache

_BATCH_SIZE = 256  # Small enough that a file is still in the page cache between hashing and decoding.


class FingerprintStore(Protocol):
    """The cache, or the fingerprints that a run stored."""

    def read_values(self, addresses: NDArray[np.int64]) -> list[bytes]: ...


@dataclass(frozen=True, slots=True)
class ImageInspection:
    """The result of inspecting one file.

    The fingerprint stays on disk, at `record_index` in `store`: it is larger than all other data of a row.
    """

    digest: str  # SHA-256 of the file's bytes, in hex; empty if they can't be read
    error: str | None = None
    is_blank: bool = False
    levels: IntensityLevels | None = None  # of a high-bit-depth image
    store: FingerprintStore | None = field(
        default=None, repr=False, compare=False
    )  # None if there is an error
    record_index: int = field(default=0, repr=False, compare=False)
    has_thumbnail: bool = True  # False if a run stored only the keypoints


def inspect_images(paths: Sequence[Path]) -> list[ImageInspection]:
    """Return an inspection for each of `paths`, in order. Only content that isn't cached is decoded."""
    trim_checks()
    store, staged_digests = _open_fingerprint_store(), get_staged_digests(paths)
    inspections: list[ImageInspection] = []
    inspection_by_digest: dict[str, ImageInspection] = {}
    with (
        ThreadPoolExecutor(get_usable_cpu_count()) as pool,
        progress.show_progress_bar("Checking images", len(paths)) as update_progress,
    ):
        digest_cache = DigestCache(pool)
        for start in range(0, len(paths), _BATCH_SIZE):
            batch = slice(start, start + _BATCH_SIZE)
            hashes = _hash_files(paths[batch], staged_digests[batch], digest_cache)
            new_files = {
                file_hash.digest: path
                for path, file_hash in zip(paths[batch], hashes, strict=True)
                if file_hash.digest and file_hash.digest not in inspection_by_digest
            }
            inspection_by_digest |= _inspect_files(new_files, store, pool)
            inspections += (
                inspection_by_digest.get(file_hash.digest) or ImageInspection("", file_hash.error)
                for file_hash in hashes
            )
            update_progress(len(inspections))
    return inspections


def load_cached_inspections(digests: Iterable[str]) -> list[ImageInspection]:
    """Return the inspections of those `digests` that are cached. The files need not exist any more."""
    store = _open_fingerprint_store()
    inspections: list[ImageInspection] = []
    for keys in batched(map(bytes.fromhex, digests), _BATCH_SIZE, strict=False):
        records = store.find(keys)
        inspections += (_build_inspection(key.hex(), store, records[key]) for key in keys if key in records)
    return inspections


def _open_fingerprint_store() -> RecordCache:
    return RecordCache(
        f"fingerprints-{PREPROCESSING_VERSION}-{FINGERPRINT_VERSION}", FINGERPRINT_DTYPE.itemsize
    )


def _hash_files(
    paths: Sequence[Path], staged_digests: Sequence[str | None], digest_cache: DigestCache
) -> list[HashResult]:
    """Return each file's hash. Staged files were hashed as they were written, and aren't read again."""
    unhashed_paths = [path for path, digest in zip(paths, staged_digests, strict=True) if not digest]
    computed_hashes = iter(digest_cache.hash_files(unhashed_paths))
    return [HashResult(digest) if digest else next(computed_hashes) for digest in staged_digests]


def _inspect_files(
    path_by_digest: Mapping[str, Path], store: RecordCache, pool: Executor
) -> dict[str, ImageInspection]:
    records = store.find([bytes.fromhex(digest) for digest in path_by_digest])
    if not has_heic_decoder():  # The cache may have been written in an environment that can decode HEIC.
        records = {
            key: record for key, record in records.items() if not is_heic_file(path_by_digest[key.hex()])
        }
    uncached_digests = [digest for digest in path_by_digest if bytes.fromhex(digest) not in records]
    with disable_opencv_threads() if uncached_digests else nullcontext():
        results = list(
            pool.map(lambda digest: _try_fingerprint(path_by_digest[digest], digest), uncached_digests)
        )
    new_fingerprints: dict[bytes, bytes] = {}
    inspections: dict[str, ImageInspection] = {}
    for digest, result in zip(uncached_digests, results, strict=True):
        if isinstance(result, bytes):
            new_fingerprints[bytes.fromhex(digest)] = result
        else:
            inspections[digest] = ImageInspection(digest, error=result)
    records |= store.add(new_fingerprints)
    return inspections | {
        key.hex(): _build_inspection(key.hex(), store, record) for key, record in records.items()
    }


def _try_fingerprint(path: Path, digest: str) -> bytes | str:
    """Return the fingerprint, or the error message if the file can't be decoded."""
    try:
        fingerprint = compute_fingerprint(path)
    except (ImageError, OSError) as error:
        return str(error)
    # Raises if the file changed after hashing: its fingerprint would be cached under a stale digest.
    ImageRef(str(path), digest).read_bytes()
    return fingerprint


def _build_inspection(digest: str, store: RecordCache, record: CachedRecord) -> ImageInspection:
    return ImageInspection(
        digest,
        is_blank=is_blank(record.value),
        levels=unpack_levels(record.value),
        store=store,
        record_index=record.address,
    )
