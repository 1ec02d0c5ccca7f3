"""Stacking: the weights of a task's terms, fitted on held-out samples.

Each candidate uses a subset of the terms, and is cross-validated. The candidates that a variant may use are
averaged by their cross-validated likelihood (pseudo-Bayesian model averaging), so a useless source gets no
weight, and a close call gets a mixture.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtl_core.fusion.comparison import BOTH, IMAGES, TABLE
from mtl_core.fusion.objective import TaskObjective, minimize
from mtl_core.inference.fusion import TERM_NAMES
from mtl_core.inference.task import Floats, Indices

FOLD_COUNT = 5

_POOLING_TERMS = {"maximum": 0.0, "sum": 0.0, "count": 0.0, "bias": 0.0}
# Each candidate's sources, and the prior mean of the weight of each of its terms.
_CANDIDATES = (
    (IMAGES, {"mean": 1.0}),
    (IMAGES, {"mean": 0.7, "features": 0.3}),
    (IMAGES, {"mean": 0.7, "features": 0.3, **_POOLING_TERMS}),
    (TABLE, {"table": 1.0}),
    (BOTH, {"mean": 0.5, "table": 0.5, "joint": 0.5}),
    (BOTH, {"mean": 0.5, "table": 0.5, "joint": 0.5, "product": 0.0, **_POOLING_TERMS}),
)
_IS_PREDICTION = np.isin(TERM_NAMES, ("mean", "features", "table", "joint"))  # Their weights are positive.
_HAS_OUTPUT_WEIGHTS = np.isin(TERM_NAMES, ("maximum", "count", "bias"))  # as well as one that outputs share
_PRIOR_DEVIATION = 0.5  # of a weight; for a term that is no prediction, if its root mean square is at most 1
_MIN_LOSS = 1e-3
_MAX_FITTED_LOGITS = 30_000  # samples times outputs. A few weights need no more.
_MIN_FITTED_SAMPLES = 300


class Stack(NamedTuple):
    """The term weights of one variant."""

    weights: Floats  # (width, terms), fitted on all samples
    fold_weights: Floats  # (folds, width, terms), each fitted without the samples of its fold


def fit_stacks(
    objective: TaskObjective, terms: Floats, prior_logits: Floats, folds: Indices, has_inputs: bool
) -> dict[str, Stack]:
    """Fit each variant to (samples, width, terms) held-out `terms`. `folds` has each sample's fold."""
    candidates = [candidate for candidate in _CANDIDATES if has_inputs or candidate[0] == IMAGES]
    sample_limit = max(_MAX_FITTED_LOGITS // objective.width, _MIN_FITTED_SAMPLES)
    sample = np.random.default_rng(0).permutation(len(objective))[:sample_limit]
    weights, log_likelihoods = _fit_candidates(
        objective[sample], terms[sample], prior_logits, folds[sample], [means for _, means in candidates]
    )
    stacks = {}
    for variant in (TABLE, IMAGES, BOTH) if has_inputs else (IMAGES,):
        is_allowed = np.array([variant in (sources, BOTH) for sources, _ in candidates])
        posterior = np.exp(log_likelihoods[is_allowed] - log_likelihoods[is_allowed].max())
        average = np.average(weights[is_allowed], axis=0, weights=posterior)
        stacks[variant] = Stack(average[-1], average[:-1])
    return stacks


def _fit_candidates(
    objective: TaskObjective,
    terms: Floats,
    prior_logits: Floats,
    folds: Indices,
    candidates: list[dict[str, float]],
) -> tuple[Floats, Floats]:
    """Return the (candidates, folds + 1, width, terms) weights, and the cross-validated log likelihoods.

    The likelihood is -samples / 2 * log(mean loss), which is that of a Gaussian of unknown variance, and
    doesn't depend on the scale of a task type's loss. All fits are independent, and solved as one problem.
    """
    sample_count, width, term_count = terms.shape
    shape = (len(candidates), FOLD_COUNT + 1, 1 + width, term_count)  # The shared weight comes first.
    means = np.array([[candidate.get(name, 0.0) for name in TERM_NAMES] for candidate in candidates])
    if not sample_count:
        return np.broadcast_to(means[:, None, None], (*shape[:2], width, term_count)), np.zeros(len(means))
    is_used = np.array([[name in candidate for name in TERM_NAMES] for candidate in candidates])
    magnitudes = np.where(_IS_PREDICTION, 1, np.sqrt(np.mean(terms**2, axis=(0, 1))).clip(min=1))
    deviations = np.zeros(shape)
    deviations[:] = (_PRIOR_DEVIATION * is_used / magnitudes)[:, None, None]
    deviations[:, :, 1:] *= _HAS_OUTPUT_WEIGHTS & (width > 1)
    is_free = deviations > 0
    lower_bounds = np.full(shape, -np.inf)
    lower_bounds[:, :, 0, _IS_PREDICTION] = -means[:, None, _IS_PREDICTION] / _PRIOR_DEVIATION

    is_fitted = torch.from_numpy(folds[:, None, None] != np.arange(FOLD_COUNT + 1))
    fitted_counts = is_fitted.sum(dim=0)
    term_tensor, prior = torch.from_numpy(terms), torch.from_numpy(prior_logits)[:, None]
    mask, scales = torch.from_numpy(is_free), torch.from_numpy(deviations)

    def build_weights(scores: Tensor) -> Tensor:
        offsets = torch.zeros_like(scales).masked_scatter(mask, scores) * scales
        return torch.from_numpy(means)[:, None, None] + offsets[:, :, :1] + offsets[:, :, 1:]

    def compute_losses(scores: Tensor) -> Tensor:
        logits = prior + torch.einsum("swt,mwt->swm", term_tensor, build_weights(scores).flatten(0, 1))
        return objective.compute_losses(logits).reshape(sample_count, *shape[:2])

    def compute_objective(scores: Tensor) -> Tensor:
        mean_losses = (compute_losses(scores) * is_fitted).sum(dim=0) / fitted_counts.clamp(min=1)
        return ((fitted_counts * (mean_losses + _MIN_LOSS).log()).sum() + scores.square().sum()) / 2

    scores = torch.from_numpy(minimize(compute_objective, np.zeros(is_free.sum()), lower_bounds[is_free]))
    held_out_losses = (compute_losses(scores) * ~is_fitted).sum(dim=(0, 2)).numpy() / sample_count
    return build_weights(scores).numpy(), -sample_count / 2 * np.log(held_out_losses + _MIN_LOSS)
