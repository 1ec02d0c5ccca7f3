"""Duplicate detection: combines the evidence of pixels, labels and file names."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.clustering import MAX_DUPLICATE_CLUSTER_SIZE, cluster_fingerprints
from mtl_core.data.duplicates.components import merge_clusters
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.inspection import ImageInspection
from mtl_core.data.duplicates.overlap_verification import Overlaps
from mtl_core.data.duplicates.overlaps import find_overlaps, merge_overlaps
from mtl_core.data.duplicates.source_names import RowLabels, match_source_names
from mtl_core.data.duplicates.transforms import TransformedMatches, find_transformed_matches
from mtl_core.inference.task import Indices, Mask
from mtl_core.storage.array_cache import NamedArrays, load_or_compute_arrays
from mtl_core.version import VERSION

_NUMBER_CELL_PATTERN = re.compile(r"-?\d+(\.\d+)?e[-+]\d+|-?\d+\.\d+")  # `repr(float)`


@dataclass(frozen=True)
class DuplicateClusters:
    """Two cluster IDs for each image. The IDs depend on the images' content, not on their order."""

    duplicate_ids: NDArray[np.int64]  # shared by re-encoded, resized, edited, reoriented and gray versions
    near_duplicate_ids: NDArray[
        np.int64
    ]  # coarser: also shared by near-identical frames and overlapping views


def find_duplicates(
    images: Sequence[ImageInspection],
    labels: Sequence[RowLabels] = (),
    paths: Sequence[PurePath] = (),
    earlier_digests: Collection[str] = (),
) -> DuplicateClusters:
    """Cluster `images` into duplicates and near-duplicates.

    `labels` and `paths` are each empty, or have one entry for each image. `earlier_digests` identifies the
    images that are only in an earlier run's data. An unreadable image is a cluster of its own.
    """
    unique_images, fingerprint_indices = _deduplicate_by_digest(images)
    fingerprints = FingerprintReader(unique_images)
    duplicate_roots = near_duplicate_roots = np.arange(len(fingerprints))
    if len(fingerprints) > 1:
        duplicate_roots, near_duplicate_roots, matches, overlaps = _compare_pixels_cached(
            unique_images, fingerprints
        )
        is_readable = fingerprint_indices < len(fingerprints)
        readable_rows, readable_indices = np.flatnonzero(is_readable), fingerprint_indices[is_readable]
        readable_labels = [labels[row] if labels else () for row in map(int, readable_rows)]
        is_related, has_conflict = _compare_labels(
            matches.pairs, duplicate_roots, readable_indices, readable_labels
        )
        duplicate_pairs = matches.pairs[
            is_related & matches.is_exact & ~(has_conflict & matches.is_reoriented)
        ]
        is_overlap_related = ~overlaps["is_reoriented"]
        is_overlap_related[overlaps["is_reoriented"]], _ = _compare_labels(
            overlaps["pair"][overlaps["is_reoriented"]], duplicate_roots, readable_indices, readable_labels
        )
        if paths:
            readable_paths = [paths[row] for row in map(int, readable_rows)]
            name_pairs = match_source_names(readable_paths, readable_labels, fingerprints, readable_indices)
            duplicate_pairs = np.vstack([duplicate_pairs, name_pairs])
        merged_roots = merge_clusters(duplicate_roots, duplicate_pairs)
        merged_counts = np.bincount(merged_roots[np.unique(duplicate_roots)], minlength=len(fingerprints))
        is_too_large = merged_counts[merged_roots] > MAX_DUPLICATE_CLUSTER_SIZE
        duplicate_roots = np.where(is_too_large, duplicate_roots, merged_roots)
        near_duplicate_roots = merge_overlaps(
            merge_clusters(near_duplicate_roots, np.vstack([duplicate_pairs, matches.pairs[is_related]])),
            overlaps[is_overlap_related],
            _encode_labels(readable_indices, readable_labels),
            np.array([image.digest in earlier_digests for image in unique_images]),
        )
    singleton_ids = len(fingerprints) + np.arange(len(images))
    return DuplicateClusters(
        duplicate_ids=np.append(duplicate_roots, singleton_ids)[fingerprint_indices].astype(np.int64),
        near_duplicate_ids=np.append(near_duplicate_roots, singleton_ids)[fingerprint_indices].astype(
            np.int64
        ),
    )


def _deduplicate_by_digest(images: Sequence[ImageInspection]) -> tuple[list[ImageInspection], Indices]:
    """Return one image for each digest, those with a thumbnail first, and each image's index among them.

    An unreadable image gets a unique index past the last of them.
    """
    unique_images = sorted(
        {image.digest: image for image in images if image.store}.values(), key=attrgetter("digest")
    )
    unique_images.sort(key=lambda image: not image.has_thumbnail)
    index_by_digest = {image.digest: index for index, image in enumerate(unique_images)}
    indices = (
        index_by_digest.get(image.digest, len(index_by_digest) + row) for row, image in enumerate(images)
    )
    return unique_images, np.fromiter(indices, np.intp)


def _compare_pixels_cached(
    images: Sequence[ImageInspection], fingerprints: FingerprintReader
) -> tuple[Indices, Indices, TransformedMatches, Overlaps]:
    """Return the duplicate roots, the near-duplicate roots, the transformed matches and the overlaps.

    This is the slow step. It depends on neither labels nor file names, so editing those keeps it cached.
    """

    def compare_pixels() -> NamedArrays:
        thumbnails = FingerprintReader([image for image in images if image.has_thumbnail])
        duplicate_roots, near_duplicate_roots = np.arange(len(images)), np.arange(len(images))
        matches = TransformedMatches(np.empty((0, 2), np.intp), np.empty(0, bool), np.empty(0, bool))
        if (count := len(thumbnails)) > 1:
            duplicate_roots[:count], near_duplicate_roots[:count] = cluster_fingerprints(thumbnails)
            matches = find_transformed_matches(thumbnails)
        return {
            "duplicate_roots": duplicate_roots,
            "near_duplicate_roots": near_duplicate_roots,
            "overlaps": find_overlaps(fingerprints, near_duplicate_roots),
            **vars(matches),
        }

    arrays = load_or_compute_arrays(_compute_cache_key(fingerprints), compare_pixels)
    matches = TransformedMatches(arrays["pairs"], arrays["is_reoriented"], arrays["is_exact"])
    return arrays["duplicate_roots"], arrays["near_duplicate_roots"], matches, arrays["overlaps"]


def _compute_cache_key(fingerprints: FingerprintReader) -> str:
    """Hash every input of the pixel comparison: the fingerprints, this package's source and the versions."""
    import scipy

    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    inputs = fingerprints.compute_digest(), sources, VERSION, np.__version__, scipy.__version__
    return f"copies-{hashlib.sha256(repr(inputs).encode()).hexdigest()}"


def _compare_labels(
    pairs: Indices, roots: Indices, fingerprint_indices: Indices, labels: Sequence[RowLabels]
) -> tuple[Mask, Mask]:
    """Mask the `pairs` whose labels allow a relation, and those whose labels conflict in some task.

    A left-turn sign is no duplicate of a right-turn sign. But if two images agree in one task and not in
    another, as in the directories plain/cats and flipped/cats, separating them would inflate the first
    task's score.
    """
    labels_by_root: dict[int, set[tuple[int, str]]] = defaultdict(set)  # (task index, label)
    row_roots, root_pairs = roots[fingerprint_indices], roots[pairs]
    for row in np.flatnonzero(np.isin(row_roots, root_pairs)).tolist():
        labels_by_root[int(row_roots[row])].update(
            (task, label) for task, label in enumerate(labels[row]) if label
        )
    has_agreement, has_conflict = np.zeros((2, len(pairs)), bool)
    for index, (first_root, second_root) in enumerate(root_pairs):
        first_labels, second_labels = labels_by_root[first_root], labels_by_root[second_root]
        agreeing_tasks = {task for task, _ in first_labels & second_labels}
        common_tasks = {task for task, _ in first_labels} & {task for task, _ in second_labels}
        has_agreement[index], has_conflict[index] = bool(agreeing_tasks), agreeing_tasks != common_tasks
    return has_agreement | ~has_conflict, has_conflict


def _encode_labels(fingerprint_indices: Indices, labels: Sequence[RowLabels]) -> Indices:
    """Return the highest label combination ID among each fingerprint's rows, or -1 if none has a label."""
    columns = [_bin_numbers(cells) for cells in zip_longest(*labels, fillvalue="")]
    labels = list(zip(*columns, strict=True)) or labels
    id_by_labels = {row_labels: index for index, row_labels in enumerate(sorted(filter(any, set(labels))))}
    label_ids = np.full(fingerprint_indices.max() + 1, -1)
    np.maximum.at(label_ids, fingerprint_indices, [id_by_labels.get(row_labels, -1) for row_labels in labels])
    return label_ids


def _bin_numbers(cells: Sequence[str]) -> Sequence[str]:
    """Replace a regression task's `cells` by their quartiles, since no two frames have the same target."""
    values = set(cells) - {""}
    if len(values) <= 4 or not all(map(_NUMBER_CELL_PATTERN.fullmatch, values)):
        return cells
    quartile_by_value = {
        value: str(4 * rank // len(values)) for rank, value in enumerate(sorted(values, key=float))
    }
    return [quartile_by_value.get(cell, "") for cell in cells]
