"""A kernel ridge probe on pooled features, with leave-one-group-out predictions.

It is a ridge regression on each image's RBF similarities to a sample of landmark images (the Nyström
approximation). Leaving a group out has a closed form, so one fit gives every group a fold of its own.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mtl_core.inference.task import Floats, Indices

RIDGE_PENALTY = 0.05
_JITTER = 1e-4  # Duplicate landmarks would make the normal matrix singular without it.
_INTERCEPT = 0.1  # A constant term in the kernel acts as the intercept.

# Returns the (rows, outputs) regression targets of some rows, with the columns of all tasks concatenated.
type TargetSource = Callable[[Indices], Floats]


def normalize_features(features: Floats, *, standardize: bool = False) -> Floats:
    """Center the (rows, width) `features`, optionally standardize each column, and scale rows to norm 1."""
    centered = np.subtract(features, features.mean(axis=0, dtype=np.float64), dtype=np.float32)
    if standardize:
        centered /= np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(centered)) + 1e-6
    centered /= np.sqrt(np.einsum("ij,ij->i", centered, centered))[:, None] + 1e-12
    return np.asarray(centered)


def compute_kernel(first: Floats, second: Floats) -> Floats:
    """Compute the (len(first), len(second)) RBF similarities of rows with norm 1."""
    return np.asarray(np.exp(first @ second.T - 1) + _INTERCEPT)


class KernelRidge:
    """A probe that is fitted to (rows, width) `features` whose rows have norm 1."""

    def __init__(
        self,
        features: Floats,
        get_targets: TargetSource,
        *,
        landmark_count: int = 1500,
        batch_size: int = 4000,
    ) -> None:
        self._features, self._get_targets, self._batch_size = features, get_targets, batch_size
        self._landmarks = features[np.random.default_rng(0).permutation(len(features))[:landmark_count]]
        normal_matrix = RIDGE_PENALTY * compute_kernel(self._landmarks, self._landmarks).astype(np.float64)
        normal_matrix += _JITTER * np.eye(len(self._landmarks))
        moments = np.zeros((len(self._landmarks), get_targets(np.arange(1)).shape[1]))
        for start in range(0, len(features), batch_size):
            rows = np.arange(start, min(start + batch_size, len(features)))
            kernel = compute_kernel(features[rows], self._landmarks).astype(np.float64)
            normal_matrix += kernel.T @ kernel
            moments += kernel.T @ get_targets(rows)
        whitening = np.linalg.inv(np.linalg.cholesky(normal_matrix)).T
        self._coefficients = (whitening.T @ moments).astype(np.float32)
        self._whitening = whitening.astype(np.float32)

    def predict(self, features: Floats) -> Floats:
        """Return the (rows, outputs) predictions for other `features`."""
        weights = self._whitening @ self._coefficients
        batches = np.array_split(features, len(features) // self._batch_size + 1)
        return np.vstack([compute_kernel(batch, self._landmarks) @ weights for batch in batches])

    def iter_held_out_predictions(self, groups: Indices) -> Iterator[tuple[Indices, Floats]]:
        """Yield the rows and the leave-one-group-out predictions of random batches of complete groups."""
        for batch in _iter_group_batches(groups, self._batch_size, np.random.default_rng(0)):
            rows = np.concatenate(batch)
            design = compute_kernel(self._features[rows], self._landmarks) @ self._whitening
            targets = self._get_targets(rows)
            residuals, start = targets - design @ self._coefficients, 0
            for group_rows in batch:
                span = slice(start, start + len(group_rows))
                residuals[span] = _compute_held_out_residuals(design[span], residuals[span])
                start = span.stop
            yield rows, targets - residuals


def predict_leave_one_group_out(
    features: Floats, get_targets: TargetSource, groups: Indices
) -> Iterator[tuple[Indices, Floats]]:
    """Fit a probe to unnormalized (rows, width) `features`, and yield its held-out predictions."""
    return KernelRidge(normalize_features(features), get_targets).iter_held_out_predictions(groups)


def _compute_held_out_residuals(design: Floats, residuals: Floats) -> Floats:
    """Compute (I - X Xᵀ)⁻¹ e, a group's residuals had it been left out, for its whitened `design` X.

    If X has more rows than columns, the Woodbury identity gives a smaller system.
    """
    row_count, width = design.shape
    if row_count <= width:
        return np.linalg.solve(np.eye(row_count) - design @ design.T, residuals)
    design = design.astype(np.float64)
    correction = np.linalg.solve(np.eye(width) - design.T @ design, design.T @ residuals)
    return np.asarray(residuals + design @ correction)


def _iter_group_batches(
    groups: Indices, batch_size: int, rng: np.random.Generator
) -> Iterator[list[Indices]]:
    """Yield the groups' rows in random order, in batches of at least `batch_size` rows, but for the last."""
    order = np.argsort(groups, kind="stable")
    rows_by_group = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    batch, row_count = [], 0
    for index in rng.permutation(len(rows_by_group)):
        batch.append(rows_by_group[index])
        row_count += len(rows_by_group[index])
        if row_count >= batch_size:
            yield batch
            batch, row_count = [], 0
    if batch:
        yield batch
