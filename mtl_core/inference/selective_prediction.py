"""Selective prediction: the confidence threshold above which predictions reach a target accuracy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .task import Floats

ACCEPT_ALL_THRESHOLD = -1.0  # a threshold below every confidence

_MIN_SAMPLE_SIZE = 10  # for an observed accuracy to predict what more images would show
_MIN_SUGGESTED_GROWTH = 0.25  # of the held-out split


@dataclass(frozen=True)
class RiskCoverageCurve:
    """A task's held-out accuracy by confidence threshold. The tuples are ordered by increasing coverage."""

    thresholds: tuple[float, ...] = ()  # A prediction is accepted if its confidence exceeds the threshold.
    accuracy_bounds: tuple[float, ...] = ()  # the highest target accuracy that each threshold guarantees
    accuracies: tuple[float, ...] = ()  # observed
    effective_sample_sizes: tuple[float, ...] = ()  # the equivalent number of independent images
    image_count: int = 0
    min_significance_level: float = 0.0  # the lowest significance level of one bound, for any sample size
    used_for_selection: bool = False  # whether the held-out images also selected the model

    def get_threshold(self, target_accuracy: float) -> float:
        """Return the lowest threshold whose bound reaches `target_accuracy`, or infinity."""
        points = zip(self.thresholds, self.accuracy_bounds, strict=True)
        return min((threshold for threshold, bound in points if bound >= target_accuracy), default=math.inf)

    def describe_target_accuracy(self, task_name: str, target_accuracy: float) -> str | None:
        """Return why `target_accuracy` isn't guaranteed and how to fix that, or None if it is."""
        target = f"{100 * target_accuracy:g}%"
        if self.get_threshold(target_accuracy) < math.inf:
            if not self.used_for_selection:
                return None
            return (
                f"The {target} for {task_name} rests on validation images, which also chose the model. "
                "A stricter bound allows for that, but only a test split makes it a guarantee."
            )
        prefix = f"Every answer for {task_name} is marked for review"
        if not self.image_count:
            return (
                f"{prefix}: no held-out image can vouch for it. Train again with a test split whose images "
                "are labelled, and unrelated to the training ones."
            )
        accuracies, sample_sizes = np.array(self.accuracies), np.array(self.effective_sample_sizes)
        is_reliable = sample_sizes >= min(_MIN_SAMPLE_SIZE, sample_sizes[-1])
        is_candidate = is_reliable & (accuracies > target_accuracy)
        if not is_candidate.any():
            return (
                f"{prefix}: at best, {accuracies[is_reliable].max():.1%} of its answers to "
                f"{self.image_count:,} held-out images are right. Ask for less than that, not {target}."
            )
        divergences = _compute_bernoulli_kl(accuracies[is_candidate], target_accuracy)
        required_sizes = -math.log(self.min_significance_level) / divergences
        growth = max((required_sizes / sample_sizes[is_candidate]).min() - 1, _MIN_SUGGESTED_GROWTH)
        split = "validation" if self.used_for_selection else "test"
        return (
            f"{prefix}: {self.image_count:,} held-out images are too few to show {target}. Train again with "
            f"about {math.ceil(self.image_count * growth):,} more in the {split} split, or ask for less."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "cuts": list(self.thresholds),
            "bounds": list(self.accuracy_bounds),
            "accuracies": list(self.accuracies),
            "sizes": list(self.effective_sample_sizes),
            "images": self.image_count,
            "least_risk": self.min_significance_level,
            "chose_the_model": self.used_for_selection,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(
            thresholds=tuple(stored["cuts"]),
            accuracy_bounds=tuple(stored["bounds"]),
            accuracies=tuple(stored["accuracies"]),
            effective_sample_sizes=tuple(stored["sizes"]),
            image_count=stored["images"],
            min_significance_level=stored["least_risk"],
            used_for_selection=stored["chose_the_model"],
        )


def _compute_bernoulli_kl(observed: Floats, target: float) -> Floats:
    """Compute KL(observed ‖ target), the exponent of the Chernoff bound.

    n predictions with true accuracy `target` reach `observed` with probability at most exp(-n · KL).
    """
    observed = np.minimum(observed, 1 - 1e-12)
    divergence = observed * np.log(observed / target) + (1 - observed) * np.log((1 - observed) / (1 - target))
    return np.asarray(np.maximum(divergence, 1e-12))
