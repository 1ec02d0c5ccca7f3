"""Candidate pairs of images that share keypoints, by locality-sensitive hashing of the descriptors."""

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader, iter_batch_slices
from mtl_core.data.duplicates.keypoints import WORD_BITS
from mtl_core.inference.task import Indices

_INDEXED_KEYPOINT_COUNT = 48  # the strongest of each image
_TABLE_COUNT = 16
_WINDOW_SIZE = 3  # the successors in a sorted table to which each descriptor is compared
_MAX_HAMMING_DISTANCE = 24
_MIN_VOTE_COUNT = 2
_CANDIDATE_COUNT = 4  # for each image
_BATCH_SIZE = 2**14  # descriptors


class KeypointIndex:
    """The descriptors of all images. A search takes O(n log n) time."""

    def __init__(self, fingerprints: FingerprintReader) -> None:
        self._descriptors = fingerprints.map(
            lambda batch: batch["keypoints"]["descriptor"][:, :_INDEXED_KEYPOINT_COUNT]
        ).reshape(-1, 2)

    def find_candidate_pairs(self, cluster_ids: Indices) -> Indices:
        """Return the sorted, unique pairs of images from different clusters that share the most keypoints.

        Each keypoint votes for the image that has its nearest neighbor.
        """
        votes = self._find_nearest_images(cluster_ids).reshape(-1, _INDEXED_KEYPOINT_COUNT)
        pairs = []
        for batch in iter_batch_slices(len(votes)):
            rows, columns = np.nonzero(votes[batch] >= 0)
            keys, counts = np.unique(rows * len(votes) + votes[batch][rows, columns], return_counts=True)
            keys, counts = keys[counts >= _MIN_VOTE_COUNT], counts[counts >= _MIN_VOTE_COUNT]
            rows, candidates = np.divmod(keys[np.lexsort((-counts, keys // len(votes)))], len(votes))
            ranks = np.arange(len(rows)) - rows.searchsorted(rows)
            pairs.append(np.column_stack([batch.start + rows, candidates])[ranks < _CANDIDATE_COUNT])
        return np.unique(np.sort(np.vstack(pairs)), axis=0)

    def _find_nearest_images(self, cluster_ids: Indices) -> NDArray[np.int32]:
        """Return the image of each keypoint's nearest neighbor in another cluster, or -1 if none is near."""
        nearest_images = np.full(len(self._descriptors), -1, np.int32)
        min_distances = np.full(len(self._descriptors), _MAX_HAMMING_DISTANCE + 1, np.uint8)
        for table in range(_TABLE_COUNT):
            order = self._sort_keypoints(table)
            for start in range(0, len(order), _BATCH_SIZE):
                keypoints = order[start : start + _BATCH_SIZE + _WINDOW_SIZE].astype(np.intp)
                images = keypoints // _INDEXED_KEYPOINT_COUNT
                even, odd = self._descriptors.take(keypoints, 0).T.copy()
                clusters, distances = cluster_ids[images], min_distances[keypoints]
                for offset in range(1, _WINDOW_SIZE + 1):
                    left, right = slice(-offset), slice(offset, None)
                    odd_distances = np.bitwise_count(odd[left] ^ odd[right])
                    pair_distances = np.bitwise_count(even[left] ^ even[right])
                    pair_distances += np.minimum(odd_distances, WORD_BITS - odd_distances)
                    is_external = clusters[left] != clusters[right]
                    for query, neighbor in (left, right), (right, left):
                        nearer = np.flatnonzero(is_external & (pair_distances < distances[query]))
                        distances[query][nearer] = pair_distances[nearer]
                        nearest_images[keypoints[query][nearer]] = images[neighbor][nearer]
                min_distances[keypoints] = distances
            del order  # Lowers the peak memory of the next sort.
        return nearest_images

    def _sort_keypoints(self, table: int) -> NDArray[np.uint32]:
        """Return the indices of the used keypoints, sorted by four descriptor bytes that `table` selects."""
        byte_indices = (table + np.array([0, 3, 9, 14])) % 16
        entries = np.empty(len(self._descriptors), "<u8")  # the key in the high half, the index in the low
        entry_count = 0
        for batch in iter_batch_slices(len(entries), _BATCH_SIZE):
            descriptors = self._descriptors[batch].copy()
            used = np.flatnonzero(descriptors[:, 0])
            # XOR with one of its own bits makes the second word invariant to mirroring.
            descriptors[:, 1] ^= -(descriptors[:, 1] >> (4 * table) & 1)
            keys = descriptors.view(np.uint8).take(byte_indices, 1).view(">u4")[used, 0].astype(np.uint64)
            entries[entry_count : entry_count + len(used)] = keys << 32 | (batch.start + used).astype(
                np.uint64
            )
            entry_count += len(used)
        entries[:entry_count].sort()
        return entries[:entry_count].view("<u4")[::2]
