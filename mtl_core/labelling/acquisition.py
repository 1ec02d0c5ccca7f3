"""Batch acquisition by margin and diversity.

The probe is the mean of a Gaussian process, whose posterior covariance doesn't depend on the labels. So each
pick can be conditioned on at once: it is the candidate that removes the most variance from the uncertain
candidates, given the labelled rows and the earlier picks. With no labels, that is a representative sample.
"""

import numpy as np

from mtl_core.inference.task import Floats, Indices
from mtl_core.statistics.kernel_ridge import RIDGE_PENALTY, compute_kernel

_UNCERTAINTY_EXPONENT = 2
_MIN_SHORTLIST_SIZE, _MAX_CONDITIONING_ROWS = 1000, 2000  # They bound the cost, whatever the pool's size.


def combine_uncertainties(uncertainties: Floats, task_weights: Floats) -> Floats:
    """Combine (tasks, candidates) `uncertainties`, from 0 to 1, into each candidate's weight."""
    return np.asarray(np.average(uncertainties**_UNCERTAINTY_EXPONENT, axis=0, weights=task_weights) + 1e-6)


def select_informative(
    labeled_features: Floats, candidate_features: Floats, available: Indices, weights: Floats, count: int
) -> Indices:
    """Return `count` of the `available` indices into the candidates and their `weights`, best first."""
    shortlist = available[
        np.argsort(-weights[available], kind="stable")[: max(_MIN_SHORTLIST_SIZE, 2 * count)]
    ]
    weights = weights[shortlist].astype(np.float32)
    covariance = _compute_posterior_covariance(
        candidate_features[shortlist], labeled_features[:_MAX_CONDITIONING_ROWS]
    )
    picks: list[int] = []
    for _ in range(count):
        variances = covariance.diagonal() + RIDGE_PENALTY
        gains = np.square(covariance) @ weights / variances
        gains[picks] = -1
        picks.append(pick := int(gains.argmax()))
        covariance -= np.outer(covariance[pick], covariance[pick] / variances[pick])
    return np.asarray(shortlist[picks])


def _compute_posterior_covariance(features: Floats, labeled_features: Floats) -> Floats:
    gram = compute_kernel(labeled_features, labeled_features) + RIDGE_PENALTY * np.eye(len(labeled_features))
    cross = compute_kernel(labeled_features, features)
    return np.asarray(compute_kernel(features, features) - cross.T @ np.linalg.solve(gram, cross), np.float32)
