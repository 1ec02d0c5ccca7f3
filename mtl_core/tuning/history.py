"""A study's trials as users read them: with the settings that each one trained with.

The sampler's parameters differ from those. It draws unnormalized loss weights, and a learning rate that is
then scaled to suit the trial's optimizer.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import optuna
import pandas as pd
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from mtl_core.runtime.progress import suppress_loggers
from mtl_core.tuning.search_space import Dimension
from mtl_core.tuning.trial_result import TrialResult, rank_trials

OptunaStudy = optuna.Study

RESULT_ATTRIBUTE = "outcome"


def copy_study(
    name: str, trials: Sequence[FrozenTrial], dimensions: Mapping[str, Dimension], objective_count: int = 1
) -> OptunaStudy:
    """Return an in-memory study with these trials' numbers, values, reports, times and real settings."""
    results = [trial.user_attrs.get(RESULT_ATTRIBUTE, {}) for trial in trials]  # A running trial has none.
    values_by_key = defaultdict(list)
    for result in results:
        for key, value in result.get("params", {}).items():
            values_by_key[key].append(value)
    distributions = {
        key: _infer_distribution(dimensions.get(key), values) for key, values in values_by_key.items()
    }
    with suppress_loggers("optuna"):
        study = optuna.create_study(study_name=name, directions=["maximize"] * objective_count)
    for trial, result in zip(deepcopy(trials), results, strict=True):
        trial.params = result.get("params", {})
        trial.distributions = {key: distributions[key] for key in trial.params}
        trial.user_attrs = {key: value for key, value in result.items() if key not in ("number", "params")}
        trial.system_attrs = {}
        study.add_trial(trial)
    return study


def build_trial_table(study: OptunaStudy) -> pd.DataFrame:
    """Return a row for each finished trial of a study from `copy_study`, best first."""
    trials = {
        trial.number: trial for trial in study.get_trials(deepcopy=False) if "state" in trial.user_attrs
    }
    results = [
        TrialResult.from_dict(trial.user_attrs | {"number": number, "params": trial.params})
        for number, trial in trials.items()
    ]
    rows = (
        {
            "trial": result.number,
            "state": result.state,
            "epochs_run": trials[result.number].last_step,
            "score": None if result.state == "failed" else result.score,
            **{f"val.{task}": value for task, value in result.task_scores.items()},
            **result.params,
            "run_id": result.run_id,
            "error": result.error or "",
        }
        for result in rank_trials(results)
    )
    return pd.DataFrame(rows).set_index("trial")


def _infer_distribution(dimension: Dimension | None, values: Sequence[Any]) -> BaseDistribution:
    if dimension is None:  # a loss weight
        return FloatDistribution(0, 1)
    if isinstance(dimension, list):
        return CategoricalDistribution(list(dict.fromkeys([*dimension, *values])))
    low, high = min(dimension.low, *values), max(dimension.high, *values)
    if all(type(value) is int for value in values):
        return IntDistribution(int(low), int(high), log=dimension.log)
    return FloatDistribution(low, high, log=dimension.log)
