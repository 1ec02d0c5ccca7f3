"""Clustering fingerprints in their stored orientation, by pixels alone.

A cluster is identified by its root: the index of its largest image, which is assumed to be the original.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.comparison import (
    PAIR_BATCH_SIZE,
    TEXTURELESS_GAP_RATIO,
    THUMBNAIL_PIXEL_COUNT,
    compute_descriptors,
    compute_match_radii,
    is_edited,
    is_near_duplicate,
    is_reencoded,
    is_textureless,
)
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader, iter_batch_slices
from mtl_core.data.duplicates.fingerprints import Fingerprints
from mtl_core.data.duplicates.neighbors import compute_gap_radii, find_nearest_neighbors
from mtl_core.inference.task import Floats, Indices, Mask

# A larger cluster is distinct images with one template, such as scans of a filled-in form.
MAX_DUPLICATE_CLUSTER_SIZE = 20

_NEIGHBOR_COUNT = 6
_MAX_ISOLATED_DISTANCE_RATIO = 0.7


def cluster_fingerprints(fingerprints: FingerprintReader) -> tuple[Indices, Indices]:
    """Return each fingerprint's root among the duplicate clusters, and among the near-duplicate clusters."""
    descriptors, clusters = fingerprints.map(compute_descriptors), _UnionFind(fingerprints)
    neighbors, distances = find_nearest_neighbors(descriptors, _NEIGHBOR_COUNT)
    pairs = _select_candidate_pairs(descriptors, neighbors, distances)

    _merge_matching_pairs(clusters, descriptors, pairs, is_reencoded, check_metadata=True)
    for pair in _find_isolated_pairs(clusters.find_roots(), neighbors, distances):
        if is_edited(*fingerprints[pair]):
            clusters.merge(*pair.tolist(), check_metadata=True)
    roots = clusters.find_roots()
    roots = np.where(np.bincount(roots)[roots] > MAX_DUPLICATE_CLUSTER_SIZE, np.arange(len(roots)), roots)
    chance_matches = _find_chance_matches(fingerprints, descriptors, roots, distances)
    roots[chance_matches] = chance_matches

    _merge_matching_pairs(clusters, descriptors, pairs, is_near_duplicate, check_metadata=False)
    return roots, clusters.find_roots()


class _UnionFind:
    """Disjoint sets of fingerprints, each rooted at its largest image."""

    def __init__(self, fingerprints: FingerprintReader) -> None:
        self.fingerprints = fingerprints
        self._parents = list(range(len(fingerprints)))
        self._areas, self._timestamps, self._encodings = fingerprints.map(_extract_metadata).T
        # By root, the encodings of the images that are as large as it. Absent while it is the only one.
        self._full_size_encodings: dict[int, set[int]] = {}

    def find_roots(self) -> Indices:
        return np.array([self._find_root(index) for index in range(len(self.fingerprints))])

    def merge(self, first: int, second: int, *, check_metadata: bool) -> None:
        """Merge the sets of `first` and `second`.

        With `check_metadata`, two frames from one camera aren't merged through a duplicate that matches both.
        """
        root, child = sorted(
            map(self._find_root, (first, second)), key=lambda index: (-self._areas[index], index)
        )
        if root == child:
            return
        if check_metadata:
            root_encodings, child_encodings = map(self._get_full_size_encodings, (root, child))
            is_indirect_match = self._encodings[first] != self._encodings[second]
            has_two_timestamps = len({self._timestamps[root], self._timestamps[child]} - {0}) > 1
            if (is_indirect_match and root_encodings & child_encodings) or has_two_timestamps:
                return
            self._timestamps[root] = self._timestamps[root] or self._timestamps[child]
            if self._areas[root] == self._areas[child]:
                self._full_size_encodings[root] = root_encodings | child_encodings
            self._full_size_encodings.pop(child, None)
        self._parents[child] = root

    def _get_full_size_encodings(self, root: int) -> set[int]:
        return self._full_size_encodings.get(root) or {int(self._encodings[root])}

    def _find_root(self, index: int) -> int:
        while (parent := self._parents[index]) != index:
            self._parents[index] = self._parents[parent]
            index = parent
        return index


def _extract_metadata(fingerprints: Fingerprints) -> NDArray[np.int64]:
    columns = [fingerprints["size"].prod(1), fingerprints["timestamp_hash"], fingerprints["encoding_hash"]]
    return np.column_stack(columns).astype(np.int64)


def _select_candidate_pairs(descriptors: Floats, neighbors: Indices, distances: Floats) -> Indices:
    """Return the unique pairs of neighbors that are within the match radius, nearest first."""
    radii = compute_match_radii(descriptors[:, :THUMBNAIL_PIXEL_COUNT])
    rows, columns = np.nonzero(distances <= radii[:, None])
    pairs = np.sort(np.column_stack([rows, neighbors[rows, columns]]))
    pairs = pairs[distances[rows, columns].argsort(kind="stable")]
    first_occurrences = np.unique(pairs @ [len(descriptors), 1], return_index=True)[1]
    return pairs.take(np.sort(first_occurrences), axis=0)


def _merge_matching_pairs(
    clusters: _UnionFind,
    descriptors: Floats,
    pairs: Indices,
    is_match: Callable[[Fingerprints, Fingerprints], Mask],
    *,
    check_metadata: bool,
) -> None:
    """Merge the `pairs` that pass `is_match`, and then the clusters whose roots do, until convergence."""
    previous_roots = clusters.find_roots()
    while True:
        pairs = pairs[previous_roots[pairs[:, 0]] != previous_roots[pairs[:, 1]]]
        for batch in iter_batch_slices(len(pairs), PAIR_BATCH_SIZE):
            for first, second in pairs[batch][is_match(*clusters.fingerprints[pairs[batch].T])].tolist():
                clusters.merge(first, second, check_metadata=check_metadata)
        # All neighbors of a large cluster's members are in that cluster, so compare the roots too.
        roots = clusters.find_roots()
        shared_roots = np.flatnonzero(np.bincount(roots) > 1)
        if len(shared_roots) < 2 or (roots == previous_roots).all():
            return
        previous_roots, points = roots, descriptors[shared_roots]
        pairs = shared_roots[
            _select_candidate_pairs(points, *find_nearest_neighbors(points, _NEIGHBOR_COUNT))
        ]


def _find_isolated_pairs(roots: Indices, neighbors: Indices, distances: Floats) -> Indices:
    """Find the pairs of clusters that are much nearer to each other than to any third.

    The frames of a video and the products of one range are not isolated.
    """
    indices, neighbor_roots = np.arange(len(roots)), roots[neighbors]
    external_distances = np.where(neighbor_roots == roots[:, None], np.inf, distances)
    nearest_columns = external_distances.argmin(1)
    partners = neighbor_roots[indices, nearest_columns]
    runner_up_distances = np.where(neighbor_roots == partners[:, None], np.inf, external_distances).min(1)
    is_isolated = (
        external_distances[indices, nearest_columns] < _MAX_ISOLATED_DISTANCE_RATIO * runner_up_distances
    )
    is_mutual = (roots == indices) & (indices < partners) & (partners[partners] == indices)
    return np.asarray(np.column_stack([indices, partners])[is_mutual & is_isolated & is_isolated[partners]])


def _find_chance_matches(
    fingerprints: FingerprintReader, descriptors: Floats, roots: Indices, distances: Floats
) -> Indices:
    """Find the textureless images that are hardly nearer to their root than other images are.

    Two photos never match by chance, but two drawings of a circle or a digit do.
    """
    if len(fingerprints) <= _NEIGHBOR_COUNT:  # All may be duplicates, with no unrelated image to form a gap.
        return np.empty(0, np.intp)
    gap_radii = compute_gap_radii(distances, TEXTURELESS_GAP_RATIO)
    members = np.flatnonzero(roots != np.arange(len(roots)))
    root_distances = np.zeros(len(members), descriptors.dtype)
    for batch in iter_batch_slices(len(members)):
        differences = descriptors[members[batch]] - descriptors[roots[members[batch]]]
        root_distances[batch] = np.linalg.norm(differences, axis=1)
    members = members[root_distances > np.minimum(gap_radii[members], gap_radii[roots[members]])]
    return np.asarray(members[fingerprints.map(is_textureless, members)])
