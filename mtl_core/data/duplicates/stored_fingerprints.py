"""The file of fingerprints that a run keeps, to recognize its images after the originals are gone."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.fingerprints import FINGERPRINT_DTYPE, FINGERPRINT_VERSION, Fingerprints
from mtl_core.data.duplicates.inspection import ImageInspection, inspect_images, load_cached_inspections
from mtl_core.data.duplicates.source_names import RowLabels

_KEYPOINT_FIELDS = ("detection_size", "keypoints")
_KEYPOINTS_ONLY_DTYPE = np.dtype([(name, FINGERPRINT_DTYPE[name]) for name in _KEYPOINT_FIELDS])


def write_fingerprints(
    path: Path, files: Mapping[str, tuple[Path, RowLabels]], *, include_thumbnails: bool
) -> None:
    """Write the digests and the fingerprints of `files` to `path`, as an .npz file.

    Without `include_thumbnails`, only the keypoints are written, and no pixel values. A file that is neither
    cached nor readable with its digest is omitted.
    """
    images = load_cached_inspections(sorted(files))
    if uncached_digests := sorted(files.keys() - {image.digest for image in images}):
        inspections = inspect_images([files[digest][0] for digest in uncached_digests])
        images += (
            image
            for digest, image in zip(uncached_digests, inspections, strict=True)
            if image.store and image.digest == digest
        )
    dtype = FINGERPRINT_DTYPE if include_thumbnails else _KEYPOINTS_ONLY_DTYPE
    records = np.empty(0, dtype)
    if images:
        records = FingerprintReader(images).map(lambda batch: _convert_records(batch, dtype))
    digests = np.array([image.digest for image in images], "S64")
    with path.open("wb") as stream:
        np.savez(stream, version=FINGERPRINT_VERSION, digests=digests, fingerprints=records)


def read_fingerprints(path: Path, digests: Collection[str]) -> list[ImageInspection]:
    """Return an inspection for each of `digests` in the file; none if it is corrupt or of another version."""
    # An .npz file has checksums. A missing or corrupt one raises any of a dozen exception types.
    with suppress(Exception), path.open("rb") as stream, np.load(stream) as archive:
        records = archive["fingerprints"]
        if archive["version"] == FINGERPRINT_VERSION and records.dtype in (
            FINGERPRINT_DTYPE,
            _KEYPOINTS_ONLY_DTYPE,
        ):
            store, has_thumbnails = _ArrayStore(records), records.dtype == FINGERPRINT_DTYPE
            stored_digests = zip(range(len(records)), archive["digests"].astype(str).tolist(), strict=True)
            return [
                ImageInspection(digest, store=store, record_index=index, has_thumbnail=has_thumbnails)
                for index, digest in stored_digests
                if digest in digests
            ]
    return []


class _ArrayStore:
    """A `FingerprintStore` in memory. The fields that `records` lack are read as zeros."""

    def __init__(self, records: Fingerprints) -> None:
        self._records = records

    def read_values(self, addresses: NDArray[np.int64]) -> list[bytes]:
        return [record.tobytes() for record in _convert_records(self._records[addresses], FINGERPRINT_DTYPE)]


def _convert_records(records: Fingerprints, dtype: np.dtype[np.void]) -> Fingerprints:
    converted = np.zeros(len(records), dtype)
    for name in set(dtype.names or ()) & set(records.dtype.names or ()):
        converted[name] = records[name]
    return converted
