"""95% confidence intervals for a score, and for the paired difference between two models.

Rows with equal `groups` aren't independent, so the bootstrap resamples groups.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Floats, Indices, Mask

type Statistic = Callable[[Floats], Floats]  # from (draws, rows) weights to (draws,) values

_Z = 1.959964  # the 97.5th percentile of the standard normal distribution
_MIN_DRAWS = 40
_MAX_DRAWS = 400
_BOOTSTRAP_BUDGET = 2e7  # the number of draws times the cost of one


@dataclass(frozen=True)
class Gain:
    """The paired difference between two models' row scores, averaged over the tasks."""

    value: float
    interval: tuple[float, float]
    within_noise: bool  # the interval contains 0, so the gain is not statistically significant
    better: int  # the number of predictions that improved
    worse: int  # the number of predictions that got worse


def evaluate_unweighted(statistic: Statistic, row_count: int) -> float:
    """Evaluate `statistic` on the sample itself, with weight 1 for each row."""
    return float(statistic(np.ones((1, row_count)))[0])


def compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Compute the Wilson score interval of a binomial proportion."""
    center = proportion + _Z**2 / (2 * sample_size)
    radius = _Z * math.sqrt(proportion * (1 - proportion) / sample_size + _Z**2 / (4 * sample_size**2))
    denominator = 1 + _Z**2 / sample_size
    low, high = (center - radius) / denominator, (center + radius) / denominator
    return max(0.0, min(low, proportion)), min(1.0, max(high, proportion))


def compute_accuracy_interval(is_correct: Mask, groups: Indices) -> tuple[float, float]:
    """Compute the Wilson interval of the accuracy, widened by a cluster bootstrap if rows share groups."""
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_sizes = np.bincount(group_indices).astype(float)
    low, high = compute_wilson_interval(float(is_correct.mean()), len(is_correct))
    if len(group_sizes) == len(is_correct):
        return low, high
    correct_counts = np.bincount(group_indices, is_correct).astype(float)
    # As in the Jeffreys interval: half a group that is all wrong, and half a group that is all correct.
    pseudo_groups = [(0, 0.5), (_compute_size_biased_mean(group_sizes), 0.5)]
    bootstrap_low, bootstrap_high = _bootstrap_ratio(correct_counts, group_sizes, pseudo_groups)
    return min(low, bootstrap_low), max(high, bootstrap_high)


def compute_log_scale_interval(
    statistic: Statistic, groups: Indices, cost_per_draw: int = 0
) -> tuple[float, float]:
    """Compute the interval of a non-negative statistic, as a Student's t interval of its logarithm.

    The standard error comes from the Bayesian bootstrap. `cost_per_draw` is the number of values that one
    draw reads, if that exceeds the row count.
    """
    estimate = evaluate_unweighted(statistic, len(groups))
    group_indices = np.unique(groups, return_inverse=True)[1]
    group_count = int(group_indices.max()) + 1
    if group_count == 1:  # Only its rows can be resampled. One degree of freedom keeps the interval wide.
        group_indices = np.arange(len(groups))
    draw_count = int(np.clip(_BOOTSTRAP_BUDGET / max(cost_per_draw, len(groups)), _MIN_DRAWS, _MAX_DRAWS))
    group_weights = np.random.default_rng(0).standard_exponential((draw_count, group_indices.max() + 1))
    log_values = np.log(np.maximum(statistic(group_weights[:, group_indices]), 1e-300))
    degrees_of_freedom = max(group_count - 1, 1)
    standard_error = log_values.std(ddof=1) * math.sqrt((group_count + 1) / degrees_of_freedom)
    factor = math.exp(min(scipy.special.stdtrit(degrees_of_freedom, 0.975) * standard_error, 50))
    return estimate / factor, estimate * factor


def compute_proportion_interval(
    statistic: Statistic, groups: Indices, sample_size: float, cost_per_draw: int
) -> tuple[float, float]:
    """Compute the interval of a statistic between 0 and 1, from the log-scale interval of its odds.

    A bootstrap interval has zero width at 100%, so the result also contains the Wilson interval for
    `sample_size` trials, divided by the mean group size.
    """

    def compute_odds(weights: Floats) -> Floats:
        proportions = statistic(weights).clip(0, 1 - 1e-9)
        return np.asarray(proportions / (1 - proportions))

    low, high = (
        odds / (1 + odds) for odds in compute_log_scale_interval(compute_odds, groups, cost_per_draw)
    )
    proportion = min(evaluate_unweighted(statistic, len(groups)), 1.0)
    effective_sample_size = float(sample_size) * len(np.unique(groups)) / len(groups)
    wilson_low, wilson_high = compute_wilson_interval(proportion, effective_sample_size)
    return min(low, wilson_low), max(high, wilson_high)


def compute_paired_gain(differences: Floats, groups: Indices, importance: Floats | float = 1.0) -> Gain:
    """Compute the gain from the (rows, tasks) `differences` in row scores, which are NaN where unlabeled."""
    is_labeled, differences = ~np.isnan(differences), np.nan_to_num(differences)
    if not is_labeled.any():
        return Gain(0.0, (-1.0, 1.0), within_noise=True, better=0, worse=0)
    label_counts = is_labeled.sum(axis=0)
    importance = np.where(label_counts > 0, importance, 0.0)
    weights = importance / (np.maximum(label_counts, 1) * importance.sum())  # of one prediction, by task
    has_weight = is_labeled @ weights > 0
    group_indices = np.unique(groups[has_weight], return_inverse=True)[1]
    group_gains = np.bincount(group_indices, differences[has_weight] @ weights).astype(float)
    group_sizes = np.bincount(group_indices, is_labeled[has_weight] @ weights).astype(float)
    value = float(differences.sum(axis=0) @ weights)
    # Each bound allows for one more group that differs in its direction by as much as any group did. With
    # one task and independent rows, significance then agrees with the exact sign test.
    extreme_gain = max(np.abs(group_gains).max(), 1 / has_weight.sum())
    limit = max(1.0, float(np.abs(differences).max()))
    low = max(-limit, min(value, _bootstrap_ratio(group_gains, group_sizes, [(-extreme_gain, 1)])[0]))
    high = min(limit, max(value, _bootstrap_ratio(group_gains, group_sizes, [(extreme_gain, 1)])[1]))
    return Gain(
        value,
        (low, high),
        within_noise=low <= 0 <= high,
        better=int((differences > 0).sum()),
        worse=int((differences < 0).sum()),
    )


def _bootstrap_ratio(
    group_sums: Floats, group_sizes: Floats, pseudo_groups: Sequence[tuple[float, float]]
) -> tuple[float, float]:
    """Compute the Bayesian bootstrap interval of `group_sums.sum() / group_sizes.sum()`.

    A plain bootstrap draws only observed groups, so it has zero width at 100% and finds a gain on three
    images significant. `pseudo_groups` is a prior against that: (sum, pseudo-count) pairs, for groups of
    the size-biased mean size.
    """
    # Identical groups are drawn as one, since a sum of gamma variates is a gamma variate.
    observed, counts = np.unique(np.column_stack([group_sums, group_sizes]), axis=0, return_counts=True)
    pseudo_size = _compute_size_biased_mean(group_sizes)
    atoms = np.vstack([observed, [(pseudo_sum, pseudo_size) for pseudo_sum, _ in pseudo_groups]])
    concentrations = [*counts, *(pseudo_count for _, pseudo_count in pseudo_groups)]
    draw_count = min(max(1_000_000 // len(atoms), 1000), 10_000)
    totals = np.random.default_rng(0).standard_gamma(concentrations, (draw_count, len(atoms))) @ atoms
    low, high = np.quantile(totals[:, 0] / totals[:, 1], [0.025, 0.975])
    return float(low), float(high)


def _compute_size_biased_mean(group_sizes: Floats) -> float:
    """Compute the expected size of the group of a random row."""
    return float(group_sizes @ group_sizes / group_sizes.sum())
