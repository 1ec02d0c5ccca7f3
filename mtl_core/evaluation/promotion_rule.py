"""The non-inferiority test that decides whether a challenger replaces the champion."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Indices
from mtl_core.runtime.formatting import format_list, format_percentage_points
from mtl_core.tasks.base import LabeledOutputs
from mtl_core.tasks.comparison import PairedComparison, compare_outputs
from mtl_core.tasks.scoring import EQUAL_IMPORTANCE, Importance, get_importance_weights

MAX_MARGIN = 0.05  # in units of the mean score

_ALPHA = 0.025  # the one-sided error rate of a paired 95% interval


@dataclass(frozen=True, kw_only=True)
class PromotionEvidence:
    comparison: PairedComparison  # of the champion, first, and the challenger
    importance: Importance
    effective_sample_size: float  # Kish's, over the groups' weights in the mean gain


def collect_evidence(
    champion: Sequence[LabeledOutputs],
    challenger: Sequence[LabeledOutputs],
    groups: Indices,
    balanced_tasks: Collection[str] = (),
    importance: Importance = EQUAL_IMPORTANCE,
) -> PromotionEvidence:
    """Compare the outputs of two models on the same rows. The arguments are those of `compare_outputs`."""
    row_weights = np.zeros(len(groups))
    task_weights = get_importance_weights([labeled.task for labeled in challenger], importance)
    for labeled, task_weight in zip(challenger, task_weights, strict=True):
        is_balanced = labeled.task.name in balanced_tasks
        weights = labeled.task_type.compute_balancing_weights(labeled.targets.values) if is_balanced else 1.0
        row_weights[labeled.rows] += task_weight * weights / len(labeled.rows)
    group_weights = np.bincount(np.unique(groups, return_inverse=True)[1], row_weights)
    return PromotionEvidence(
        comparison=compare_outputs(champion, challenger, groups, balanced_tasks, importance),
        importance=importance,
        effective_sample_size=float(group_weights.sum() ** 2 / (group_weights @ group_weights)),
    )


def decide_promotion(
    evidence: PromotionEvidence, *, changed_fraction: float, attempt_count: int = 1
) -> tuple[bool, str]:
    """Return whether the challenger is promoted, and the reason.

    `changed_fraction` is the fraction of its training and validation rows that are new or corrected. The
    margin grows with it from 0, a superiority test, to `MAX_MARGIN` once the data has doubled.

    `attempt_count` is the number of versions since the champion, the challenger included. The best of many
    retrains wins on test noise, so alpha is divided among them, as far as the data is unchanged.
    """
    gain = evidence.comparison.mean.gain
    regressed_tasks = [
        task_name
        for task_name, result in evidence.comparison.tasks.items()
        if result.gain.interval[1] < 0 and evidence.importance.get(task_name, 1) > 0
    ]
    if regressed_tasks:
        return False, f"it is significantly worse at {format_list(regressed_tasks)}"
    if gain.value < -1e-9:
        return False, "its mean score is lower"

    data_growth = changed_fraction / max(1 - changed_fraction, changed_fraction)  # capped at 1
    alpha = _ALPHA / (1 + (attempt_count - 1) * (1 - data_growth))
    width_factor = scipy.special.ndtri(alpha) / scipy.special.ndtri(_ALPHA)
    lower_bound = gain.value - width_factor * (gain.value - gain.interval[0])
    threshold = 0 - MAX_MARGIN * data_growth
    is_non_inferior = bool(lower_bound > threshold)
    # A bootstrap sees only the disagreements that occurred. A rare label's few rows may show none.
    unobserved_loss = 1 - _ALPHA ** (1 / evidence.effective_sample_size)
    if is_non_inferior and gain.value - unobserved_loss <= -MAX_MARGIN:
        return False, (
            f"an effective sample size of {evidence.effective_sample_size:,.0f} can't exclude a loss of "
            f"{100 * MAX_MARGIN:.0f} points"
        )
    adjustment = f", adjusted for {attempt_count} versions since the champion," if alpha < _ALPHA else ""
    return is_non_inferior, (
        f"the lower confidence bound of its gain{adjustment} is {format_percentage_points(lower_bound)} "
        f"points; promotion requires more than {format_percentage_points(threshold)}"
    )
