"""The feature store: one trunk's features for a list of image views, extracted on demand and cached."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mtl_core.errors import StoreError
from mtl_core.features.extraction import extract_to_cache, get_feature_directory
from mtl_core.features.segments import SegmentReader
from mtl_core.features.view import ImageView
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.inference.task import Indices, Mask
from mtl_core.models.partition import BackbonePartition
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_byte_size, format_duration
from mtl_core.storage.cache import Lease, ensure_cache_space, translate_cache_errors

_MIN_IMAGES_FOR_ESTIMATE = 16
_MIN_REPORTED_SECONDS = 60

# Writes the named features of the views to the cache, and yields increments of the number of finished views.
type FeatureExtractor = Callable[[Sequence[str], Sequence[ImageView]], Iterator[int]]
# For each combination of feature names, the views that miss exactly those, by cache key.
type _ExtractionJobs = dict[tuple[str, ...], dict[bytes, ImageView]]


class FeatureStore:
    """Thread-safe access to cached features, by index into `views`. `lease` protects them from eviction."""

    def __init__(
        self, partition: BackbonePartition, views: Sequence[ImageView], device: torch.device, lease: Lease
    ) -> None:
        self.cache_key = partition.cache_key
        self._partition = partition
        self._views = views
        self._view_keys = [view.cache_key for view in views]
        self._device = device
        self._lease = lease
        self._directory = get_feature_directory(partition, device)
        self._readers: dict[str, SegmentReader] = {}
        self._lock = threading.Lock()

    def gather(
        self, feature_name: str, indices: Indices, patch_indices: Indices | None = None
    ) -> NDArray[Any]:
        """Return a feature of views that `ensure_cached` has covered, optionally only some patches."""
        return self._readers[feature_name].gather(indices, patch_indices)

    def find_missing(self, feature_names: Iterable[str], indices: Indices) -> Indices:
        """Return the sorted `indices` for which at least one of the features is not cached."""
        with self._lock, translate_cache_errors():
            self._lease.acquire([self._directory])
            is_missing = _locate_records(map(self._get_reader, dict.fromkeys(feature_names)), indices)
            self._lease_used_segments()
        return np.unique(indices[is_missing.any(axis=1)])

    def ensure_cached(
        self, feature_names: Iterable[str], indices: Indices, extractor: FeatureExtractor | None = None
    ) -> None:
        """Locate the features in the cache, and extract the missing ones; by default in this process."""
        with self._lock, translate_cache_errors():
            readers = {name: self._get_reader(name) for name in feature_names}
            if not any(len(reader.filter_unlocated(indices)) for reader in readers.values()):
                return
            self._lease.acquire([self._directory])
            is_missing = _locate_records(readers.values(), indices)
            if is_missing.any():
                jobs = self._group_missing_views(list(readers), indices, is_missing)
                self._extract(jobs, extractor or partial(extract_to_cache, self._partition, self._device))
                if _locate_records(readers.values(), indices).any():
                    raise StoreError(
                        f"Features written to {self._directory} can't be read back. Check the disk."
                    )
            self._lease_used_segments()

    def _get_reader(self, feature_name: str) -> SegmentReader:
        if feature_name not in self._readers:
            example = self._partition.example_outputs[feature_name][0].numpy()
            self._readers[feature_name] = SegmentReader(
                self._directory, feature_name, self._view_keys, example
            )
        return self._readers[feature_name]

    def _lease_used_segments(self) -> None:
        """Mark the segments in use as recently used, and narrow the lease from the directory to them."""
        paths = [path for reader in self._readers.values() for path in reader.segment_paths]
        for path in paths:
            os.utime(path)
        self._lease.acquire(paths, instead_of=self._directory)

    def _group_missing_views(
        self, feature_names: Sequence[str], indices: Indices, is_missing: Mask
    ) -> _ExtractionJobs:
        """Group the views by their missing features. `is_missing` is (indices, feature names)."""
        jobs: _ExtractionJobs = {}
        rows = np.flatnonzero(is_missing.any(axis=1))
        for row in rows[indices[rows].argsort()]:
            missing_names, index = tuple(compress(feature_names, is_missing[row])), indices[row]
            jobs.setdefault(missing_names, {})[self._view_keys[index]] = self._views[index]
        return jobs

    def _extract(self, jobs: _ExtractionJobs, extractor: FeatureExtractor) -> None:
        view_count = sum(map(len, jobs.values()))
        required_bytes = sum(
            self._readers[name].record_size * len(views) for names, views in jobs.items() for name in names
        )
        self._lease_used_segments()
        ensure_cache_space(required_bytes)
        self._lease.acquire([self._directory])
        progress.log_info(
            f"Caching the features of {view_count:,} images: {format_byte_size(required_bytes)}."
        )
        increments = chain.from_iterable(
            extractor(names, list(views.values())) for names, views in jobs.items()
        )
        _consume_with_progress(increments, view_count)


def _locate_records(readers: Iterable[SegmentReader], indices: Indices) -> Mask:
    """Return the (indices, readers) mask of missing records. Checksums are verified in parallel."""
    with ThreadPoolExecutor(get_usable_cpu_count()) as pool:
        missing_indices = pool.map(lambda reader: reader.find_missing(indices), readers)
        return np.column_stack([np.isin(indices, missing) for missing in missing_indices])


def _consume_with_progress(increments: Iterator[int], total: int) -> None:
    """Show a progress bar, and report the remaining time once if it is long."""
    completed, start_time, has_estimate = 0, 0.0, False
    with progress.show_progress_bar("Trunk pass", total) as update_bar:
        for increment in increments:
            completed += increment
            start_time = start_time or time.monotonic()  # The first increment includes the setup time.
            update_bar(completed)
            if not has_estimate and completed >= increment + _MIN_IMAGES_FOR_ESTIMATE:
                has_estimate = True
                seconds_per_image = (time.monotonic() - start_time) / (completed - increment)
                if (remaining_seconds := seconds_per_image * (total - completed)) > _MIN_REPORTED_SECONDS:
                    progress.log_info(f"The trunk pass will take about {format_duration(remaining_seconds)}.")
