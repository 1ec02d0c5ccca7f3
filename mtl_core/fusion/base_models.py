"""Fitting a base model: a sparse Bayesian polynomial of the table inputs and the frozen image features.

Automatic relevance determination (ARD) on the least squares problem gives each block of monomials its ridge
penalty, and removes the useless blocks. With those penalties, the weights then minimize the task's own loss.
"""

from collections.abc import Sequence

import numpy as np
import scipy  # Loads its subpackages on first use.
import torch
from torch import Tensor

from mtl_core.fusion.monomials import Block
from mtl_core.fusion.objective import TaskObjective, minimize
from mtl_core.inference.fusion import PolynomialModel, expand_monomials
from mtl_core.inference.task import Floats, Indices

_CONSTANT_MONOMIAL = np.zeros((1, 3), np.int64)
_ARD_ITERATIONS = 20
_SPARSITY = 0.5  # twice the shape of a gamma prior on each precision, which removes blocks that fit by chance
_MIN_DEGREES_OF_FREEDOM = 0.02  # of a block that is kept
_MIN_NOISE_FRACTION = 1e-4  # of the targets' variance
_LOGIT_SCALES = 2.0 ** np.arange(7)  # candidate factors from a least squares score to a logit


def fit_prior_logits(objective: TaskObjective) -> Floats:
    """Return the (width,) constant logits with the least loss. A weak penalty keeps them finite."""
    if not len(objective):
        return np.zeros(objective.width)
    return minimize(
        lambda logits: (
            objective.compute_losses(logits[None, :, None].expand(len(objective), -1, 1)).sum()
            + 0.01 * logits.square().sum()
        ),
        np.zeros(objective.width),
    )


def fit_base_model(
    objective: TaskObjective, variables: Floats, blocks: Sequence[Block], prior_logits: Floats
) -> PolynomialModel:
    """Fit a polynomial to the (samples, variables) matrix. Without a useful block, it is `prior_logits`."""
    constant_model = PolynomialModel(_CONSTANT_MONOMIAL, prior_logits[None])
    if not blocks:
        return constant_model
    monomials, sample_weights = np.concatenate(blocks), objective.sample_weights
    design = expand_monomials(variables, monomials)
    means = np.average(design, axis=0, weights=sample_weights)
    design -= means
    targets = objective.least_squares_targets
    targets = targets - np.average(targets, axis=0, weights=sample_weights)
    weighted = design.T * sample_weights
    gram, moments = weighted @ design, weighted @ targets
    block_ids = np.repeat(np.arange(len(blocks)), list(map(len, blocks)))
    total_squares = float(sample_weights @ (targets**2).sum(axis=1))
    kept, penalties = _select_penalties(gram, moments, total_squares, len(design), block_ids)
    if not len(kept):
        return constant_model

    # In these coordinates the least squares Hessian is the identity, so that L-BFGS needs few iterations.
    factor = np.linalg.cholesky(gram[np.ix_(kept, kept)] + np.diag(penalties))
    basis = scipy.linalg.solve_triangular(factor, np.eye(len(kept)), lower=True).T
    coefficients = _minimize_task_loss(
        objective, design[:, kept] @ basis, np.sqrt(penalties)[:, None] * basis, targets, prior_logits
    )
    weights = basis @ coefficients[1:]
    intercept = prior_logits + coefficients[0] / np.sqrt(len(design)) - means[kept] @ weights
    return PolynomialModel(np.vstack([_CONSTANT_MONOMIAL, monomials[kept]]), np.vstack([intercept, weights]))


def _select_penalties(
    gram: Floats, moments: Floats, total_squares: float, sample_count: int, block_ids: Indices
) -> tuple[Indices, Floats]:
    """Return the monomials to keep and their ridge penalties, by MacKay's updates of the evidence."""
    width = moments.shape[1]
    kept = np.flatnonzero((np.diag(gram) > 1e-9) & (total_squares > 1e-9))
    # At first, each block's prior variance is a tenth of the noise's.
    penalties = 10 * np.bincount(block_ids, np.diag(gram))[block_ids[kept]] / sample_count
    for _ in range(_ARD_ITERATIONS):
        if not len(kept):
            break
        kept_gram, ids = gram[np.ix_(kept, kept)], block_ids[kept]
        factor = scipy.linalg.cho_factor(kept_gram + np.diag(penalties))
        covariance = scipy.linalg.cho_solve(factor, np.eye(len(kept)))
        weights = covariance @ moments[kept]
        degrees_of_freedom = np.bincount(ids, 1 - penalties * np.diag(covariance))
        residual_squares = total_squares - np.sum(weights * (2 * moments[kept] - kept_gram @ weights))
        noise_variance = max(residual_squares, _MIN_NOISE_FRACTION * total_squares) / (
            width * max(sample_count - 1 - degrees_of_freedom.sum(), 1)
        )
        squared_norms = np.bincount(ids, (weights**2).sum(axis=1)) + 1e-30
        penalties = (noise_variance * (width * degrees_of_freedom + _SPARSITY) / squared_norms)[ids]
        is_kept = degrees_of_freedom[ids] > _MIN_DEGREES_OF_FREEDOM
        kept, penalties = kept[is_kept], penalties[is_kept]
    return kept, penalties


def _minimize_task_loss(
    objective: TaskObjective, design: Floats, penalty_matrix: Floats, targets: Floats, prior_logits: Floats
) -> Floats:
    """Return the (1 + features, width) coefficients: the intercept's times sqrt(samples), then the others.

    The penalty is scaled by the loss's mean curvature, since it was chosen for a loss of curvature 1.
    """
    least_squares = design.T @ (targets * objective.sample_weights[:, None])
    prior = torch.from_numpy(prior_logits)[:, None]
    scaled_scores = torch.from_numpy((design @ least_squares)[:, :, None] * _LOGIT_SCALES)
    logit_scale = _LOGIT_SCALES[int(objective.compute_losses(prior + scaled_scores).sum(dim=0).argmin())]
    step = torch.from_numpy(1e-3 * targets[:, :, None] * np.array([-1.0, 1.0]))
    before, after = objective.compute_losses(prior + step).sum(dim=0).tolist()
    curvature = (
        abs(before - after) / (2e-3 * objective.sample_weights @ (targets**2).sum(axis=1)) / logit_scale
    )

    full_design = torch.from_numpy(np.column_stack([np.full(len(design), len(design) ** -0.5), design]))
    penalty_tensor = torch.from_numpy(penalty_matrix)

    def compute_objective(coefficients: Tensor) -> Tensor:
        losses = objective.compute_losses(prior + (full_design @ coefficients)[:, :, None])
        return losses.sum() + float(curvature) / 2 * (penalty_tensor @ coefficients[1:]).square().sum()

    return minimize(compute_objective, np.vstack([np.zeros(objective.width), logit_scale * least_squares]))
