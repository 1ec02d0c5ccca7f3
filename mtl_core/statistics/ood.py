"""Out-of-distribution (OOD) detection by the Mahalanobis distance to the training features."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Floats, Indices

_INLIER_RATE = 0.98  # the fraction of held-out images that the threshold accepts
_MIN_THRESHOLD_GROUPS = 100  # With fewer held-out groups, the 98th percentile is their noisy maximum.
_FOLD_COUNT = 5
_MAX_COMPONENTS = 128
_ROWS_PER_COMPONENT = 10  # With as many components as rows, they would span each row's features.
_MAX_ROW_VARIANCE_FRACTION = 0.5  # A component with more of its variance from one image reveals that image.
_SUBSPACE_ITERATIONS = 3
_MIN_DISTANCE = 1e-6
_MAX_DISTANCE = 2.0  # between two unit vectors


@dataclass(frozen=True)
class OodDetector:
    """A Gaussian model of L2-normalized features: a few principal components, and isotropic noise.

    The squared norm of each principal component is its shrinkage: the fraction of a displacement along it
    that doesn't count towards the distance.
    """

    mean: Floats  # (width,)
    principal_components: Floats  # (width, components)
    threshold: float

    def compute_scores(self, features: Floats) -> Floats:
        """Compute each row's distance over the threshold, as the exported graph does. Above 1 is OOD."""
        centered = _normalize_rows(features) - self.mean
        whitened = centered - centered @ self.principal_components @ self.principal_components.T
        return np.asarray(np.linalg.norm(whitened, axis=1) / self.threshold)


def pool_ood_features(vectors: Floats, patches: Floats | None = None, scales: Floats | float = 1.0) -> Floats:
    """Append the mean of the (rows, patches, width) `patches` to the (rows, width) `vectors`.

    Both parts are L2-normalized, so that they have equal weight. `scales` dequantizes the patches. Without
    patches, the vectors are returned unchanged.
    """
    if patches is None:
        return vectors
    mean_patches = patches.mean(axis=1, dtype=np.float32) * scales
    return np.hstack([_normalize_rows(vectors), _normalize_rows(mean_patches)])


def fit_ood_detector(
    train_features: Floats,
    held_out_features: Floats,
    held_out_groups: Indices,
    train_groups: Indices | None = None,
) -> OodDetector:
    """Fit a detector to two (rows, width) arrays. Rows of one group aren't independent.

    Training rows have optimistically small distances, so the held-out rows set the threshold. If those are
    few, the training rows' out-of-fold distances join them. Omit `train_groups` to prevent that, where the
    features come from a network that trained on those rows.
    """
    detector = _fit_distance(train_features)
    distances, groups = detector.compute_scores(held_out_features), held_out_groups
    # A new image is below the k-th smallest of n distances with probability k / (n + 1).
    held_out_threshold = float(np.quantile(distances, _INLIER_RATE, method="weibull"))
    if train_groups is not None and len(np.unique(groups)) < _MIN_THRESHOLD_GROUPS and np.ptp(train_groups):
        distances = np.concatenate([distances, _compute_out_of_fold_distances(train_features, train_groups)])
        groups = np.concatenate([groups, train_groups])
    threshold = max(held_out_threshold, _compute_threshold(distances, len(np.unique(groups))), _MIN_DISTANCE)
    return replace(detector, threshold=threshold)


def _fit_distance(features: Floats) -> OodDetector:
    normalized = _normalize_rows(features)
    mean = normalized.mean(axis=0)
    return OodDetector(mean, _fit_principal_components(normalized - mean), 1.0)


def _compute_out_of_fold_distances(features: Floats, groups: Indices) -> Floats:
    folds, distances = np.unique(groups, return_inverse=True)[1] % _FOLD_COUNT, np.empty(len(features))
    for fold in np.unique(folds):
        distances[folds == fold] = _fit_distance(features[folds != fold]).compute_scores(
            features[folds == fold]
        )
    return distances


def _compute_threshold(distances: Floats, group_count: int) -> float:
    """Compute the distance that an image of a new group stays below with probability `_INLIER_RATE`.

    It is the conformal quantile. Under 49 groups have none, so it is then the larger of the maximum and the
    prediction bound of a log-normal distribution.
    """
    level = _INLIER_RATE * (group_count + 1) / group_count
    if level <= 1:
        return float(np.quantile(distances, level, method="inverted_cdf"))
    log_distances = np.log(np.maximum(distances, _MIN_DISTANCE))
    degrees_of_freedom = max(group_count - 1, 1)
    standard_error = log_distances.std() * math.sqrt((group_count + 1) / degrees_of_freedom)
    log_bound = (
        log_distances.mean() + scipy.special.stdtrit(degrees_of_freedom, _INLIER_RATE) * standard_error
    )
    return max(float(distances.max()), math.exp(min(log_bound, math.log(_MAX_DISTANCE))))


def _fit_principal_components(centered: Floats) -> Floats:
    """Return (width, components) principal axes, each scaled by the square root of its shrinkage."""
    row_count, width = centered.shape
    component_count = min(row_count // _ROWS_PER_COMPONENT, width // 2, _MAX_COMPONENTS)
    if not component_count:
        return np.zeros((width, 1), np.float32)
    # Subspace iteration, because a full decomposition of 2,048 features would take seconds.
    basis = np.random.default_rng(0).standard_normal((width, component_count), np.float32)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(centered.T @ (centered @ basis))[0]
    projected = centered @ basis
    eigenvalues, eigenvectors = np.linalg.eigh(projected.T @ projected)
    noise_eigenvalue = max((np.square(centered).sum() - eigenvalues.sum()) / (width - component_count), 1e-12)
    shrinkage = 1 - np.sqrt(noise_eigenvalue / np.maximum(eigenvalues, noise_eigenvalue))
    is_shared = np.square(projected @ eigenvectors).max(axis=0) < _MAX_ROW_VARIANCE_FRACTION * eigenvalues
    return np.asarray(basis @ eigenvectors * np.sqrt(np.where(is_shared, shrinkage, 0)), np.float32)


def _normalize_rows(features: Floats) -> Floats:
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    return np.asarray(features / np.maximum(norms, 1e-12), np.float32)
