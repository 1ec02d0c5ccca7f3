import numpy as np

from mtl_core.data.duplicates.neighbors import find_nearest_neighbors


def test_nearest_neighbors_include_close_pairs_in_multi_leaf_trees():
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(2000, 64))
    points = np.vstack([originals, originals + rng.normal(0, 0.03, originals.shape)]).astype(np.float32)
    neighbors, distances = find_nearest_neighbors(points, 3)
    assert np.array_equal(neighbors[:2000, 0], np.arange(2000, 4000))
    assert (np.diff(np.sort(neighbors)) > 0).all()  # no neighbor is listed twice
    assert (np.diff(distances) >= 0).all()
