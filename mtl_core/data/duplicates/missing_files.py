"""Matching the current images against files that an earlier run read, and that are no longer in the data."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mtl_core.data.dataset import Dataset
from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.inspection import inspect_images, load_cached_inspections
from mtl_core.data.duplicates.source_names import RowLabels
from mtl_core.data.duplicates.stored_fingerprints import read_fingerprints
from mtl_core.runtime import progress

type FilesByDigest = Mapping[str, tuple[Path, RowLabels]]  # by digest


class ClusterIds(NamedTuple):
    """One image's entries of `DuplicateClusters`."""

    duplicate_id: int
    near_duplicate_id: int


def index_files_by_digest(dataset: Dataset) -> FilesByDigest:
    """Return the path and the labels of each of the dataset's images, by digest."""
    rows = zip(dataset.images, zip(*dataset.cells, strict=True), strict=True)
    return {image.digest: (Path(image.path), labels) for image, labels in rows}


def match_missing_files(
    current_files: FilesByDigest, missing_digests: Collection[str], stored_files: FilesByDigest
) -> dict[str, int]:
    """Return the duplicate IDs of `cluster_with_missing_files`."""
    clusters = cluster_with_missing_files(current_files, missing_digests, stored_files)
    return {digest: cluster_ids.duplicate_id for digest, cluster_ids in clusters.items()}


def cluster_with_missing_files(
    current_files: FilesByDigest,
    missing_digests: Collection[str],
    stored_files: FilesByDigest,
    fingerprint_paths: Sequence[Path] = (),
) -> dict[str, ClusterIds]:
    """Return the cluster IDs of each digest in `current_files` and `missing_digests`.

    A missing file's fingerprint comes from the cache, else from its path in `stored_files`, else from one of
    `fingerprint_paths`. A digest with none is omitted, and the result is empty if that holds for all of
    `missing_digests`.
    """
    pending_digests = set(missing_digests)
    earlier_images = load_cached_inspections(sorted(pending_digests))
    pending_digests -= {image.digest for image in earlier_images}
    stored_paths = [
        path for digest, (path, _) in stored_files.items() if digest in pending_digests and path.is_file()
    ]
    if stored_paths:
        earlier_images += (
            image for image in inspect_images(stored_paths) if image.store and image.digest in pending_digests
        )
    for path in fingerprint_paths:
        if pending_digests := pending_digests - {image.digest for image in earlier_images}:
            earlier_images += read_fingerprints(path, pending_digests)
    if not earlier_images:
        return {}
    progress.log_info("Comparing the images with those of earlier runs.")
    images = [*earlier_images, *inspect_images([path for path, _ in current_files.values()])]
    files = {**stored_files, **current_files}
    paths, labels = zip(*(files.get(image.digest, (Path(), ())) for image in images), strict=True)
    clusters = find_duplicates(images, labels, paths, {image.digest for image in earlier_images})
    cluster_ids = map(
        ClusterIds, clusters.duplicate_ids.tolist(), clusters.near_duplicate_ids.tolist(), strict=True
    )
    return dict(zip((image.digest for image in images), cluster_ids, strict=True))
