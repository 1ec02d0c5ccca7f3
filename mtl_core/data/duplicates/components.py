"""Merging clusters along the edges of a graph."""

import numpy as np

from mtl_core.inference.task import Indices


def merge_clusters(roots: Indices, pairs: Indices) -> Indices:
    """Return each fingerprint's root after merging the clusters that `pairs` connect."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs), bool), tuple(roots[pairs].T)), (len(roots), len(roots)))
    components = connected_components(graph, directed=False)[1]
    component_roots = np.unique(components, return_index=True)[1]
    return np.asarray(component_roots[components[roots]])
