"""The rule that selects a trunk: a costlier candidate must beat the winner so far in a paired test."""

import time

import numpy as np

from mtl_core.inference.task import Floats
from mtl_core.reports.backbone_selection import BackboneCandidate, BackboneSelection
from mtl_core.runtime import progress
from mtl_core.statistics.intervals import Gain, compute_paired_gain
from mtl_core.tasks.scoring import get_importance_weights
from mtl_core.tuning.backbones.probe import compute_probe_scores, shuffle_rows
from mtl_core.tuning.backbones.trunk import CandidateTrunk

_FIRST_SAMPLE_FRACTION = 0.2  # so that the probes' cost stays a fraction of the study's
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 300, 3000
_MIN_GAIN = 0.02  # A smaller gain on a sample isn't worth several times the cost.


class BackboneSelector:
    """Compares candidates with the winner so far, until `deadline`, a value of `time.monotonic`."""

    def __init__(self, cheapest: CandidateTrunk, deadline: float) -> None:
        plan = cheapest.plan
        self.winner = self._cheapest = cheapest
        self.rows = shuffle_rows(plan.dataset, plan.config.balanced_tasks, plan.config.seed)
        self._dataset, self._deadline = plan.dataset, deadline
        self._importance = get_importance_weights(plan.dataset.tasks, plan.config.importance)
        self._row_scores: dict[tuple[str, int], Floats] = {}
        self._candidates: dict[str, BackboneCandidate] = {}
        self._notes: list[str] = []

    def try_candidate(self, trunk: CandidateTrunk) -> bool:
        """Probe `trunk`, on more rows while its gain is inconclusive, and return whether it is the winner."""
        try:
            self._require_time(trunk)
            for row_count in list_sample_sizes(len(self.rows)):
                progress.log_info(
                    f"Probing {trunk.label} against {self.winner.label} on {row_count:,} images."
                )
                reference_scores = self._get_row_scores(self.winner, row_count)
                gain = compute_paired_gain(
                    self._get_row_scores(trunk, row_count) - reference_scores,
                    self._dataset.groups[self.rows[:row_count]],
                    self._importance,
                )
                if not self._candidates:
                    self._record_candidate(self.winner, row_count, None)
                self._record_candidate(trunk, row_count, gain)
                if (is_better := decide_candidate(gain)) is not None:
                    break
            if is_better:
                self._require_time(trunk)
                self.winner = trunk
        except TimeoutError:
            self.skip_candidate(trunk.label, "its feature extraction doesn't fit in --timeout")
        return self.winner is trunk

    def skip_candidate(self, label: str, reason: str) -> None:
        self._notes.append(f"Skipped {label}: {reason}.")
        progress.log_info(self._notes[-1])

    def estimate_additional_seconds(self, trunk: CandidateTrunk) -> float:
        """Estimate how much longer `trunk` takes than the cheapest one to extract every image's features."""
        if trunk is self._cheapest:
            return 0.0
        difference = trunk.size_and_latency[1] - self._cheapest.size_and_latency[1]
        return max(difference, 0.0) * len(self._dataset.images)

    def build_selection(self) -> BackboneSelection:
        return BackboneSelection(
            backbone=self.winner.backbone.name,
            image_size=self.winner.plan.settings.image_size,
            candidates=list(self._candidates.values()),
            notes=self._notes,
        )

    def _require_time(self, trunk: CandidateTrunk) -> None:
        # The first test spares the export that the estimate needs.
        if (
            time.monotonic() > self._deadline
            or self.estimate_additional_seconds(trunk) > self._deadline - time.monotonic()
        ):
            raise TimeoutError

    def _get_row_scores(self, trunk: CandidateTrunk, row_count: int) -> Floats:
        if (key := (trunk.label, row_count)) not in self._row_scores:
            rows = self.rows[:row_count]
            feature_sets = trunk.load_pooled_features(rows, self._deadline)
            self._row_scores[key] = compute_probe_scores(feature_sets, self._dataset, rows)
        return self._row_scores[key]

    def _record_candidate(self, trunk: CandidateTrunk, row_count: int, gain: Gain | None) -> None:
        task_scores = np.ma.masked_invalid(self._get_row_scores(trunk, row_count)).mean(axis=0)
        trunk_bytes, latency_seconds = trunk.size_and_latency
        self._candidates[trunk.label] = BackboneCandidate(
            backbone=trunk.backbone.name,
            image_size=trunk.plan.settings.image_size,
            rows=row_count,
            score=float(np.ma.average(task_scores, weights=self._importance)),
            reference=self.winner.label if gain else None,
            gain=gain,
            flops=trunk.flops,
            trunk_bytes=trunk_bytes,
            latency_seconds=latency_seconds,
        )


def list_sample_sizes(row_count: int) -> list[int]:
    """Return the sizes of up to three nested samples of `row_count` rows, each twice the one before."""
    first_size = max(round(_FIRST_SAMPLE_FRACTION * row_count), _MIN_SAMPLE_SIZE)
    return sorted({min(factor * first_size, _MAX_SAMPLE_SIZE, row_count) for factor in (1, 2, 4)})


def decide_candidate(gain: Gain) -> bool | None:
    """Return whether a candidate's gain justifies its cost, or None if more rows are needed to tell."""
    if gain.value < _MIN_GAIN:
        return False
    return None if gain.within_noise else True
