"""The result of a trial, and the ranking of a study's results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from mtl_core.errors import MtlError

type TrialState = Literal["complete", "pruned", "failed"]

TRIAL_NUMBER_TAG = "trial"
TRIAL_STATES: tuple[TrialState, ...] = ("complete", "pruned", "failed")  # in the order of their ranks


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    number: int
    state: TrialState
    run_id: str | None = None  # None if the trial killed its worker
    params: dict[str, Any] = field(
        default_factory=dict
    )  # "lr", "weight.<task>" and all else that is searched
    objective_value: float = 0.0  # the score with its tie-break; meaningless for a failed trial
    score: float = 0.0  # on validation, at the best epoch; likewise
    task_scores: dict[str, float] = field(default_factory=dict)  # each task's primary metric, likewise
    task_losses: dict[str, float] = field(default_factory=dict)  # each task's validation loss, likewise
    task_objectives: dict[str, float] = field(
        default_factory=dict
    )  # each task's `score`, if it is an objective
    repeat: int = 0  # the trial's seed is the study's plus this
    epoch_count: int = 0
    timed_out: bool = False
    error: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "state": self.state,
            "run_id": self.run_id,
            "params": self.params,
            "rank": self.objective_value,
            "score": self.score,
            "accuracy": self.task_scores,
            "losses": self.task_losses,
            "objectives": self.task_objectives,
            "repeat": self.repeat,
            "epochs": self.epoch_count,
            "cut_short": self.timed_out,
            "error": self.error,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], last_step: int | None = None) -> Self:
        """Read a stored result. `last_step` is the last epoch that the trial reported to Optuna."""
        if "epochs" not in values:
            values = _migrate_format_1(values, last_step)
        return cls(
            number=values["number"],
            state=values["state"],
            run_id=values["run_id"],
            params=values["params"],
            objective_value=values["rank"],
            score=values["score"],
            task_scores=values["accuracy"],
            task_losses=values.get("losses", {}),
            task_objectives=values.get("objectives", {}),
            repeat=values.get("repeat", 0),
            epoch_count=values["epochs"],
            timed_out=values["cut_short"],
            error=values["error"],
        )


def rank_trials(results: Sequence[TrialResult]) -> list[TrialResult]:
    """Sort best first: complete, pruned, then failed trials, each by objective value and then by number."""
    return sorted(
        results, key=lambda result: (TRIAL_STATES.index(result.state), -result.objective_value, result.number)
    )


def get_best_trial(results: Sequence[TrialResult]) -> TrialResult:
    """Return the best complete trial, or raise with the commonest causes of failure."""
    if (best := rank_trials(results)[0]).state == "complete":
        return best
    causes = Counter(result.error or "The timeout stopped it." for result in results)
    lines = [f"  {count} of {len(results)}: {cause}" for cause, count in causes.most_common(3)]
    raise MtlError("\n".join(["No trial completed, so there is no model.", *lines]))


def _migrate_format_1(values: Mapping[str, Any], last_step: int | None) -> dict[str, Any]:
    """Format 1 has no epoch count, and its failed trials have no scores."""
    return {
        **values,
        "epochs": last_step or 0,
        "rank": values["rank"] or 0.0,
        "score": values["score"] or 0.0,
    }
