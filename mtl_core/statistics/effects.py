"""The effect of each setting on a study's validation scores and losses, from an additive linear model.

Each outcome is regressed on the settings, with a fixed effect for each repeat. An effect is the difference
between the fitted outcomes at two values of one setting. Every trial is scored on the same validation rows,
so its variance is clustered two ways, by trial and by row (Cameron, Gelbach and Miller, 2011). A Bonferroni
correction makes all of a study's intervals hold together with probability 95%.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Floats
from mtl_core.statistics.factors import WEIGHT_PREFIX, Factor, encode_factor, encode_weight_ratios

type Metric = Literal["score", "loss"]
type Scope = Literal["task", "other tasks", "all tasks"]
type Status = Literal["significant", "not significant", "not varied", "confounded", "too few trials"]

METRICS: tuple[Metric, ...] = ("score", "loss")

_SIGNIFICANCE_LEVEL = 0.05
_MIN_RESIDUAL_DOF = 5
_TRIALS_PER_WEIGHT_COVARIATE = 4  # With more tasks than this allows, the other weights count as noise.


@dataclass(frozen=True, kw_only=True)
class TrialMeasurements:
    """The validation results of complete trials. The last axis of an array follows `METRICS`."""

    numbers: Sequence[int]
    params: Sequence[Mapping[str, Any]]
    repeats: Sequence[int]
    task_names: Sequence[str]
    score_names: Sequence[str]  # by task, as in "accuracy"
    importance: Floats  # (tasks,)
    sample_sizes: Floats  # (tasks,): the number of independent groups with a label
    values: Floats  # (trials, tasks, 2)
    deviations: Floats  # (replicates, trials, tasks, 2), from `Jackknife.compute_deviations`


@dataclass(frozen=True, kw_only=True)
class Effect:
    """How one validation outcome changes when a setting goes from `start` to `end`."""

    scope: Scope  # "task" for `task` alone, "other tasks" for the mean of the rest, or "all tasks"
    task: str | None  # None for all tasks
    metric: Metric  # "score", as a fraction, or "loss"
    metric_name: str  # for one task's score, a name such as "accuracy"; else as `metric`
    start: Any
    end: Any
    change: float
    interval: tuple[float, float]  # 95%, simultaneously for all effects of the study
    is_significant: bool  # whether the interval excludes 0
    bound: float  # no change between any two of the compared values is larger, with the same confidence


@dataclass(frozen=True, kw_only=True)
class SettingEffects:
    """What one setting does to the validation scores and losses."""

    setting: str  # `lr`, `weight.<task>`, or another searched setting
    status: Status  # "significant", "not significant", "not varied", "confounded" or "too few trials"
    effects: list[Effect]  # empty unless the status is "significant" or "not significant"

    def select_effects(self, metric: Metric) -> list[Effect]:
        return [effect for effect in self.effects if effect.metric == metric]


@dataclass(frozen=True, kw_only=True)
class PartialResiduals:
    """One outcome against one setting, with the other settings held at their means."""

    setting: str
    effect: Effect
    values: Floats  # (trials,): the fitted outcome plus the trial's residual
    curve: list[tuple[Any, float]]  # the fitted outcome, by value of the setting


@dataclass(frozen=True)
class EffectAnalysis:
    settings: list[SettingEffects] = field(default_factory=list)  # the largest certain effect first
    partial_residuals: list[PartialResiduals] = field(default_factory=list)


@dataclass(frozen=True)
class _Regression:
    """The least-squares fit for one setting. The setting's columns are the last of the design matrix."""

    factor: Factor
    design: Floats  # (trials, columns)
    pseudoinverse: Floats  # (columns, trials)
    residual_dof: int
    level_pairs: list[tuple[int, int]]  # the pairs of levels whose difference is estimable
    contrasts: Floats  # (pairs, trials): each maps the trials' outcomes to that difference

    def compute_residuals(self, values: Floats) -> Floats:
        """Compute the residuals of (..., trials) `values`."""
        return np.asarray(values - values @ self.pseudoinverse.T @ self.design.T)


def estimate_effects(trials: TrialMeasurements) -> EffectAnalysis:
    """Estimate the effect of each setting in `trials.params`. A lone task's loss weight is no setting."""
    names = list(dict.fromkeys(name for params in trials.params for name in params))
    if sum(name.startswith(WEIGHT_PREFIX) for name in names) == 1:
        names = [name for name in names if not name.startswith(WEIGHT_PREFIX)]
    factors = {name: encode_factor(name, [params.get(name) for params in trials.params]) for name in names}
    varied_count = sum(len(factor.levels) > 1 for factor in factors.values())
    settings, partial_residuals = [], []
    for name, factor in factors.items():
        regression = _fit_regression(trials, factors, name) if len(factor.levels) > 1 else None
        effects = []
        status: Status
        if regression is None:
            status = "not varied"
        elif regression.residual_dof < _MIN_RESIDUAL_DOF:
            status = "too few trials"
        elif not regression.level_pairs:
            status = "confounded"
        else:
            outcomes = _list_outcomes(trials, name)
            level = _SIGNIFICANCE_LEVEL / (varied_count * len(outcomes) * len(METRICS))
            for scope, task, task_weights in outcomes:
                for metric in METRICS:
                    effect, values = _estimate_effect(
                        trials, regression, level, scope, task, task_weights, metric
                    )
                    effects.append(effect)
                    partial_residuals.append(_compute_partial_residuals(name, effect, regression, values))
            status = "significant" if any(effect.is_significant for effect in effects) else "not significant"
        settings.append(SettingEffects(setting=name, status=status, effects=effects))
    return EffectAnalysis(sorted(settings, key=_get_ranking_key, reverse=True), partial_residuals)


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Compute Student's 95% interval of the mean of independent `values`, or None for fewer than two."""
    if len(values) < 2:
        return None
    radius = scipy.special.stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / len(values) ** 0.5
    return float(np.mean(values) - radius), float(np.mean(values) + radius)


def _list_outcomes(trials: TrialMeasurements, setting: str) -> list[tuple[Scope, str | None, Floats]]:
    """Return the outcomes on which `setting` is tested, each with its weights on the tasks.

    With over two tasks, a loss weight is tested on its own and on the others' mean, so the count is linear.
    """
    names = np.array(trials.task_names, object)
    outcomes: list[tuple[Scope, str | None, Floats]]
    if setting.startswith(WEIGHT_PREFIX) and len(names) > 2:
        task = setting.removeprefix(WEIGHT_PREFIX)
        outcomes = [("task", task, 1.0 * (names == task)), ("other tasks", task, 1.0 * (names != task))]
    else:
        outcomes = [("task", task, 1.0 * (names == task)) for task in trials.task_names]
    if len(names) > 1:
        outcomes.append(("all tasks", None, trials.importance))
    return [(scope, task, weights / weights.sum()) for scope, task, weights in outcomes if weights.any()]


def _fit_regression(trials: TrialMeasurements, factors: Mapping[str, Factor], name: str) -> _Regression:
    """Regress on the setting `name` and on the others.

    Loss weights sum to 1, so a weight is raised at the cost of all others, with their ratios held fixed.
    """
    factor, repeats = factors[name], np.array(trials.repeats)
    other_names = [other for other in factors if other != name]
    columns = [np.asarray(repeats[:, None] == np.unique(repeats), float)]
    columns += [factors[other].columns for other in other_names if not other.startswith(WEIGHT_PREFIX)]
    weight_names = [other for other in other_names if other.startswith(WEIGHT_PREFIX)]
    weight_columns = [factors[other].columns for other in weight_names]
    max_column_count = len(repeats) // _TRIALS_PER_WEIGHT_COVARIATE
    if (
        not name.startswith(WEIGHT_PREFIX)
        and sum(block.shape[1] for block in weight_columns) <= max_column_count
    ):
        columns += weight_columns
    elif 1 < len(weight_names) <= 1 + max_column_count:
        columns.append(encode_weight_ratios([factors[other].values for other in weight_names]))
    design = np.column_stack([*columns, factor.columns])
    pseudoinverse = np.linalg.pinv(design, rcond=1e-6)
    projection = pseudoinverse @ design  # onto the estimable linear functions of the coefficients

    level_columns = np.pad(
        factor.encode(factor.levels), [(0, 0), (design.shape[1] - factor.columns.shape[1], 0)]
    )
    differences = {
        (first, second): level_columns[second] - level_columns[first]
        for first, second in combinations(range(len(factor.levels)), 2)
    }
    estimable = {
        pair: row for pair, row in differences.items() if np.allclose(row @ projection, row, atol=1e-4)
    }
    contrasts = np.reshape(list(estimable.values()), (-1, design.shape[1])) @ pseudoinverse
    residual_dof = len(design) - round(float(np.trace(projection)))
    return _Regression(factor, design, pseudoinverse, residual_dof, list(estimable), contrasts)


def _estimate_effect(
    trials: TrialMeasurements,
    regression: _Regression,
    significance_level: float,
    scope: Scope,
    task: str | None,
    task_weights: Floats,
    metric: Metric,
) -> tuple[Effect, Floats]:
    """Return the most certain change among the pairs of levels, and the trials' outcomes."""
    task_indices, metric_index = np.flatnonzero(task_weights), METRICS.index(metric)
    values = trials.values[..., task_indices, metric_index] @ task_weights[task_indices]
    deviations = trials.deviations[..., task_indices, metric_index] @ task_weights[task_indices]
    changes = regression.contrasts @ values

    row_variances = np.square(deviations @ regression.contrasts.T).sum(axis=0)
    # The residuals include the sampling noise that is particular to each trial, and `row_variances` has that.
    trial_noise = np.square(regression.compute_residuals(values)).sum()
    trial_noise -= np.square(regression.compute_residuals(deviations)).sum()
    trial_variances = (
        np.square(regression.contrasts).sum(axis=1) * max(float(trial_noise), 0) / regression.residual_dof
    )
    # Trials that all score 100% show no noise, so one more row is assumed to differ by 1.
    min_variance = np.square(task_weights / trials.sample_sizes).sum()
    dof = max(min(regression.residual_dof, len(deviations) - 1), 1)
    quantile = scipy.special.stdtrit(dof, 1 - significance_level / len(changes) / 2)
    radii = quantile * np.sqrt(row_variances + trial_variances + min_variance)

    margins = np.abs(changes) - radii
    index = int(np.argmax(margins if margins.max() > 0 else np.abs(changes) / radii))
    change, radius = float(changes[index]), float(radii[index])
    start, end = (regression.factor.levels[level] for level in regression.level_pairs[index])
    effect = Effect(
        scope=scope,
        task=task,
        metric=metric,
        metric_name=trials.score_names[int(task_indices[0])]
        if (scope, metric) == ("task", "score")
        else metric,
        start=start,
        end=end,
        change=change,
        interval=(change - radius, change + radius),
        is_significant=abs(change) > radius,
        bound=float((np.abs(changes) + radii).max()),
    )
    return effect, values


def _compute_partial_residuals(
    name: str, effect: Effect, regression: _Regression, values: Floats
) -> PartialResiduals:
    factor = regression.factor
    coefficients = regression.pseudoinverse[-factor.columns.shape[1] :] @ values
    offset = values.mean() - factor.columns.mean(axis=0) @ coefficients
    return PartialResiduals(
        setting=name,
        effect=effect,
        values=offset + factor.columns @ coefficients + regression.compute_residuals(values),
        curve=list(zip(factor.grid, (offset + factor.grid_columns @ coefficients).tolist(), strict=True)),
    )


def _get_ranking_key(setting: SettingEffects) -> list[float]:
    """Rank by the change of score that is certain, then by that of loss, then by the estimated change."""
    certain_changes = [
        max(
            [
                0.0,
                *(max(effect.interval[0], -effect.interval[1]) for effect in setting.select_effects(metric)),
            ]
        )
        for metric in METRICS
    ]
    return [
        *certain_changes,
        max((abs(effect.change) for effect in setting.select_effects("score")), default=-1),
    ]
