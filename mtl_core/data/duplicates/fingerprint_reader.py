"""Batched reading of fingerprints from the cache, so that they are never all in memory."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprints import FINGERPRINT_DTYPE, Fingerprints
from mtl_core.data.duplicates.inspection import ImageInspection
from mtl_core.inference.task import Indices

_READ_BATCH_SIZE = 512


class FingerprintReader:
    """A read-only array of the fingerprints of `images`, none of which may have an error."""

    def __init__(self, images: Sequence[ImageInspection]) -> None:
        self._stores = list(dict.fromkeys(image.store for image in images if image.store))
        self._store_indices = np.fromiter(
            (self._stores.index(image.store) for image in images if image.store), np.int32
        )
        self._record_indices = np.fromiter((image.record_index for image in images), np.int64)

    def __len__(self) -> int:
        return len(self._record_indices)

    def __getitem__(self, indices: Indices) -> Fingerprints:
        """Read the fingerprints at `indices` into a new array of the same shape."""
        records = np.empty(indices.shape, (np.void, FINGERPRINT_DTYPE.itemsize))
        store_indices = self._store_indices[indices]
        for store_index, store in enumerate(self._stores):
            is_in_store = store_indices == store_index
            content = b"".join(store.read_values(self._record_indices[indices[is_in_store]]))
            records[is_in_store] = np.frombuffer(content, records.dtype)
        return records.view(FINGERPRINT_DTYPE)

    def map(
        self, function: Callable[[Fingerprints], NDArray[Any]], indices: Indices | None = None
    ) -> NDArray[Any]:
        """Compute `function(self[indices])` in batches; `indices` defaults to all.

        `function` must treat each fingerprint independently.
        """
        indices = np.arange(len(self)) if indices is None else indices
        first_output = function(self[np.arange(1)])
        outputs = np.empty((len(indices), *first_output.shape[1:]), first_output.dtype)
        for batch in iter_batch_slices(len(indices)):
            outputs[batch] = function(self[indices[batch]])
        return outputs

    def compute_digest(self) -> str:
        """Return the SHA-256 of all fingerprints, in hex."""
        hasher, indices = hashlib.sha256(), np.arange(len(self))
        for batch in iter_batch_slices(len(indices)):
            hasher.update(self[indices[batch]].tobytes())
        return hasher.hexdigest()


def iter_batch_slices(length: int, batch_size: int = _READ_BATCH_SIZE) -> Iterator[slice]:
    """Yield the consecutive slices of `batch_size` that cover `range(length)`."""
    return (slice(start, start + batch_size) for start in range(0, length, batch_size))
