"""Pareto fronts."""

import numpy as np

from mtl_core.inference.task import Floats


def find_pareto_front(scores: Floats) -> list[int]:
    """Return the indices of the non-dominated rows of (rows, objectives) `scores`, higher being better.

    They are ordered by the first objective, descending. Equal rows don't dominate each other.
    """
    front: list[int] = []
    for index in np.lexsort(-scores.T[::-1]).tolist():  # A row can be dominated only by an earlier one.
        margins = scores[front] - scores[index]
        if not ((margins >= 0).all(axis=1) & (margins > 0).any(axis=1)).any():
            front.append(index)
    return front
