"""Finding cross-split pairs whose backbone features are unusually similar, though their pixels differ."""

from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import SPLITS, Dataset
from mtl_core.inference.task import Floats

# The scale of similarity depends on the backbone and the domain, so a pair's cosine distance is divided by
# that of the neighbor with this rank.
_REFERENCE_RANK = 10
_MAX_DISTANCE_RATIO = 0.5
_MAX_MATRIX_SIZE = 2**23  # distances in memory at one time


@dataclass(frozen=True)
class SimilarPair:
    """A held-out row, and its nearest neighbor in an earlier split."""

    row: int
    neighbor_row: int
    similarity: float  # the cosine similarity of their centered features


def find_similar_pairs(features: Floats, dataset: Dataset) -> list[SimilarPair]:
    """Find the held-out rows with an unusually near neighbor in an earlier split, most similar first.

    `features` has shape (rows, width). Pairs that are already in one group are omitted.
    """
    centered = features - features.mean(0)
    embeddings = centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(1e-12)
    pairs: list[SimilarPair] = []
    for split_index, split in enumerate(SPLITS):
        earlier_rows = np.flatnonzero(np.isin(dataset.splits, SPLITS[:split_index]))
        if len(earlier_rows) < 2:
            continue
        split_rows, earlier_embeddings = dataset.get_split_rows(split), embeddings[earlier_rows].T
        reference_index = min(_REFERENCE_RANK, len(earlier_rows)) - 1
        for rows in np.array_split(split_rows, len(split_rows) * len(earlier_rows) // _MAX_MATRIX_SIZE + 1):
            distances = 1 - embeddings[rows] @ earlier_embeddings
            neighbor_rows, min_distances = earlier_rows[distances.argmin(1)], distances.min(1)
            reference_distances = np.partition(distances, reference_index)[:, reference_index]
            is_similar = min_distances < _MAX_DISTANCE_RATIO * reference_distances
            is_similar &= dataset.groups[rows] != dataset.groups[neighbor_rows]
            similarities = (1 - min_distances).clip(-1, 1)
            pairs += (
                SimilarPair(int(rows[index]), int(neighbor_rows[index]), float(similarities[index]))
                for index in np.flatnonzero(is_similar)
            )
    return sorted(pairs, key=lambda pair: -pair.similarity)
