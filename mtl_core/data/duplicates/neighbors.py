"""Approximate nearest-neighbor search with random projection trees."""

from collections.abc import Iterator

import numpy as np

from mtl_core.inference.task import Floats, Indices

_MAX_LEAF_SIZE = 512
_TREE_COUNT = 5
_PROJECTION_SAMPLE_SIZE = 128


def find_nearest_neighbors(points: Floats, neighbor_count: int) -> tuple[Indices, Floats]:
    """Return each point's neighbors and their distances, nearest first.

    Both have shape (n, min(neighbor_count, n - 1)). Only points that share a leaf in some tree are compared.
    Two points that are much closer to each other than to the rest, as duplicates are, almost always do.
    """
    neighbor_count = min(neighbor_count, len(points) - 1)
    tree_count = _TREE_COUNT if len(points) > _MAX_LEAF_SIZE else 1
    visited = np.zeros((len(points), tree_count * neighbor_count), np.int32)  # each tree's candidates
    neighbors = np.zeros((len(points), neighbor_count), np.int32)
    squared_distances: Floats = np.full(neighbors.shape, np.inf, np.float32)
    rng = np.random.default_rng(0)
    for tree in range(tree_count):
        visited_count = tree * neighbor_count
        for leaf in _iter_leaves(points, np.arange(len(points)), rng):
            pairwise = _compute_pairwise_squared_distances(points[leaf])
            columns = pairwise.argpartition(neighbor_count - 1)[:, :neighbor_count]
            candidates = leaf[columns].astype(np.int32)
            candidate_distances = np.take_along_axis(pairwise, columns, 1)
            candidate_distances[(visited[leaf, :visited_count, None] == candidates[:, None]).any(1)] = np.inf
            visited[leaf, visited_count : visited_count + neighbor_count] = candidates

            candidates = np.hstack([neighbors[leaf], candidates])
            candidate_distances = np.hstack([squared_distances[leaf], candidate_distances])
            order = candidate_distances.argsort(kind="stable")[:, :neighbor_count]
            neighbors[leaf] = np.take_along_axis(candidates, order, 1)
            squared_distances[leaf] = np.take_along_axis(candidate_distances, order, 1)
    del visited  # Lowers the peak memory of the conversions below.
    return neighbors.astype(np.intp), np.sqrt(squared_distances.clip(0))


def compute_gap_radii(distances: Floats, gap_ratio: float) -> Floats:
    """Compute, for each point, a radius around the neighbors that are `gap_ratio` times nearer than the rest.

    `distances` has shape (n, neighbors), with sorted rows. The radius is 0 where there is no such gap.
    """
    radii = distances[:, 1:] / gap_ratio
    return np.asarray(np.where(distances[:, :-1] <= radii, radii, 0).max(1, initial=0))


def _compute_pairwise_squared_distances(points: Floats) -> Floats:
    """Compute the (n, n) squared distances, with infinity on the diagonal."""
    centered = points - points.mean(0)  # Avoids cancellation when all points are close.
    squared_norms = (centered**2).sum(1)
    squared_distances: Floats = squared_norms[:, None] + squared_norms - 2 * centered @ centered.T
    np.fill_diagonal(squared_distances, np.inf)
    return squared_distances


def _iter_leaves(points: Floats, indices: Indices, rng: np.random.Generator) -> Iterator[Indices]:
    if len(indices) <= _MAX_LEAF_SIZE:
        yield indices
        return
    # A random combination of many points follows their variance. Two points might differ only by noise.
    sample = points[rng.choice(indices, _PROJECTION_SAMPLE_SIZE)]
    direction = rng.standard_normal(len(sample), np.float32) @ (sample - sample.mean(0))
    batches = np.array_split(indices, len(indices) // _MAX_LEAF_SIZE)
    order = np.concatenate([points[batch] @ direction for batch in batches]).argsort(kind="stable")
    for child_indices in np.split(indices[order], [int(len(indices) * rng.uniform(0.35, 0.65))]):
        yield from _iter_leaves(points, child_indices, rng)
