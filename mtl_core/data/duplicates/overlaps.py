"""Relating images that show overlapping parts of one scene: crops, rotated copies and a video's frames."""

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.components import merge_clusters
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.keypoint_index import KeypointIndex
from mtl_core.data.duplicates.overlap_verification import OVERLAP_DTYPE, Overlaps, verify_pairs
from mtl_core.inference.task import Indices, Mask

_MAX_SEARCH_COUNT = 5
_SMALL_CLUSTER_SIZE = 10
_MAX_WEAK_CLUSTER_FRACTION = 0.1
_MAX_CLUSTER_FRACTION = 0.5


def find_overlaps(fingerprints: FingerprintReader, roots: Indices) -> Overlaps:
    """Find overlapping images in different clusters of `roots`: enough to connect them, not every pair."""
    index, overlaps = KeypointIndex(fingerprints), [np.empty(0, OVERLAP_DTYPE)]
    visited_keys, is_changed = np.empty(0, np.intp), np.ones(len(roots), bool)
    # A frame's nearest neighbors are in its own part of the video. As in Borůvka's algorithm, the search is
    # repeated without them.
    for _ in range(_MAX_SEARCH_COUNT):
        pairs = index.find_candidate_pairs(roots)
        keys = pairs @ [len(roots), 1]
        is_pending = is_changed[pairs].any(1) & ~np.isin(keys, visited_keys)
        pairs, visited_keys = pairs[is_pending], np.append(visited_keys, keys[is_pending])
        matches = verify_pairs(fingerprints, pairs)
        if not len(matches):
            break
        overlaps.append(matches)
        roots = merge_clusters(roots, matches["pair"])
        is_changed = np.isin(roots, roots[matches["pair"]])
    return np.concatenate(overlaps)


def merge_overlaps(roots: Indices, overlaps: Overlaps, label_ids: Indices, is_earlier: Mask) -> Indices:
    """Return each fingerprint's root after merging `overlaps`, except for the chains that a template causes.

    A cluster with a tenth of the images, or with most images of a label, may be one pose, glyph or backdrop.
    It keeps only its strong matches, and no backdrop matches if its labels are mixed. If it then has over
    half of the images, it is kept only if its matches predict labels, as those of a long video do.

    `label_ids` numbers the label combinations, with -1 for none. `is_earlier` masks an earlier run's images.
    """
    merged_roots, first_images = merge_clusters(roots, overlaps["pair"]), overlaps["pair"][:, 0]
    has_label_majority, has_mixed_labels = _summarize_labels(merged_roots, label_ids)
    is_suspect = (np.bincount(merged_roots)[merged_roots] > _SMALL_CLUSTER_SIZE) & (
        (_compute_cluster_fractions(merged_roots, is_earlier) > _MAX_WEAK_CLUSTER_FRACTION)
        | has_label_majority
    )
    is_reliable = overlaps["is_strong"] & ~(overlaps["is_backdrop"] & has_mixed_labels[first_images])
    pairs = overlaps["pair"][is_reliable | ~is_suspect[first_images]]
    is_majority = _compute_cluster_fractions(merge_clusters(roots, pairs), is_earlier) > _MAX_CLUSTER_FRACTION
    is_in_majority = is_majority[pairs[:, 0]]
    if not _is_predictive_of_labels(pairs[is_in_majority], label_ids):
        pairs = pairs[~is_in_majority]
    return merge_clusters(roots, pairs)


def _compute_cluster_fractions(roots: Indices, is_earlier: Mask) -> NDArray[np.float64]:
    """Return the fraction of the images that is in each fingerprint's cluster.

    New data may consist of one earlier video's frames, so its fraction of the earlier images counts if lower.
    """
    fractions = np.bincount(roots) / len(roots)
    earlier_fractions = np.bincount(roots, is_earlier) / max(int(is_earlier.sum()), 1)
    return np.asarray(
        np.where(earlier_fractions > 0, np.minimum(fractions, earlier_fractions), fractions)[roots]
    )


def _is_predictive_of_labels(pairs: Indices, label_ids: Indices) -> bool:
    """Return whether `pairs` differ in their labels under half as often as two images of the dataset."""
    pair_labels = label_ids[pairs][(label_ids[pairs] >= 0).all(1)]
    label_fractions = np.bincount(label_ids[label_ids >= 0]) / max(int((label_ids >= 0).sum()), 1)
    differing_count = (pair_labels[:, 0] != pair_labels[:, 1]).sum()
    return bool(2 * differing_count < (1 - label_fractions @ label_fractions) * len(pair_labels))


def _summarize_labels(roots: Indices, label_ids: Indices) -> tuple[Mask, Mask]:
    """Mask the clusters whose labels occur mostly in them, and those whose labels are mixed.

    Labels are mixed if two images of the cluster differ at least half as often as two of the dataset.
    """
    clusters, labels = roots[label_ids >= 0], label_ids[label_ids >= 0]
    _, cells, counts = np.unique(labels * len(roots) + clusters, return_inverse=True, return_counts=True)
    cell_sizes, label_sizes = counts[cells], np.bincount(labels)[labels]
    cluster_sizes = np.bincount(clusters, minlength=len(roots)).clip(1)
    majority_fractions = np.bincount(clusters, 2 * cell_sizes > label_sizes, len(roots)) / cluster_sizes
    gini_impurities = 1 - np.bincount(clusters, cell_sizes, len(roots)) / cluster_sizes**2
    dataset_impurity = 1 - label_sizes.sum() / max(len(labels), 1) ** 2
    return (majority_fractions > 0.5)[roots], (2 * gini_impurities >= dataset_impurity)[roots]
