"""An ablation: each combination of settings, with its mean validation scores over seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.charts import (
    MAX_TASK_NAME_WIDTH,
    build_parameter_axis,
    capitalize_metric,
    format_parameter_label,
)
from mtl_core.reports.tables import Table, format_parameter_column
from mtl_core.runtime.chart_layout import Chart, Series, build_percent_axis
from mtl_core.runtime.formatting import format_parameter_name, format_parameter_value, format_percent
from mtl_core.statistics.effects import TrialMeasurements, compute_mean_interval
from mtl_core.statistics.factors import WEIGHT_PREFIX

ABLATION_CAPTION = "means on validation data, with 95% intervals over seeds"

_MAX_CHART_COUNT = 24
_SERIES_STYLES = ("val", "train", "best", "accent")


@dataclass(frozen=True, kw_only=True)
class SeedMean:
    """A validation score over seeds."""

    mean: float
    interval: (
        tuple[float, float] | None
    )  # Student's 95% interval, on these validation rows; None for one seed


@dataclass(frozen=True, kw_only=True)
class Combination:
    """The complete trials that differ only in their seed."""

    params: dict[str, Any]
    trials: list[int]  # their numbers
    score: SeedMean  # the mean over the tasks
    task_scores: dict[str, SeedMean]


def summarize_combinations(trials: TrialMeasurements | None) -> list[Combination]:
    """Return the combinations in the order of their first trials, or none if the study has one seed."""
    if trials is None or not any(trials.repeats):
        return []
    indices_by_params = defaultdict(list)
    for index, params in enumerate(trials.params):
        indices_by_params[repr(sorted(params.items()))].append(index)
    combinations = []
    for indices in indices_by_params.values():
        by_seed = {trials.repeats[index]: index for index in indices}  # A seed that ran twice counts once.
        scores = trials.values[list(by_seed.values()), :, 0]
        combinations.append(
            Combination(
                params=dict(trials.params[indices[0]]),
                trials=[trials.numbers[index] for index in by_seed.values()],
                score=_average_seeds(np.average(scores, axis=1, weights=trials.importance).tolist()),
                task_scores=dict(zip(trials.task_names, map(_average_seeds, scores.T.tolist()), strict=True)),
            )
        )
    return combinations


def build_ablation_table(combinations: Sequence[Combination]) -> Table:
    """Build a row for each combination, best first, with the settings that vary and the scores."""
    ranked = sorted(combinations, key=lambda combination: -combination.score.mean)
    columns = [
        [
            format_parameter_name(name),
            *format_parameter_column(name, [row.params.get(name) for row in ranked]),
        ]
        for name in _list_varied_names(combinations)
    ]
    columns.append(["seeds", *(str(len(row.trials)) for row in ranked)])
    if len(task_names := ranked[0].task_scores) > 1:
        columns.append(["mean score", *(_format_mean(row.score) for row in ranked)])
    columns += [[task, *(_format_mean(row.task_scores[task]) for row in ranked)] for task in task_names]
    return list(map(list, zip(*columns, strict=True)))


def build_ablation_charts(combinations: Sequence[Combination], score_names: Mapping[str, str]) -> list[Chart]:
    """Chart each task's score against its loss weight, and against each other setting that varies."""
    names = _list_varied_names(combinations)
    abbreviations = abbreviate_names(score_names, MAX_TASK_NAME_WIDTH)
    pairs = [
        (name, task)
        for name in names
        for task in score_names
        if name == WEIGHT_PREFIX + task or not name.startswith(WEIGHT_PREFIX)
    ]
    charts = []
    for name, task in pairs[:_MAX_CHART_COUNT]:
        x_axis, coordinates = build_parameter_axis(name, [row.params.get(name) for row in combinations])
        series = _build_series(combinations, coordinates, name, names, task)
        y_values = [y for line in series for _, y, _ in line.points]
        y_values += [bound for line in series for interval in line.intervals for bound in interval or ()]
        label = format_parameter_label(name, abbreviations)
        outcome = capitalize_metric(f"{score_names[task]} of {abbreviations[task]}")
        title = f"{outcome} over seeds, by {'its weight' if name.startswith(WEIGHT_PREFIX) else label}"
        charts.append(Chart(title, label, x_axis, build_percent_axis(y_values), series, has_legend=True))
    return charts


def _build_series(
    combinations: Sequence[Combination],
    coordinates: Sequence[float],
    name: str,
    varied_names: Sequence[str],
    task: str,
) -> list[Series]:
    """Join the combinations that differ only in the setting `name`. Loss weights change together."""
    other_names = [
        other
        for other in varied_names
        if other != name and not (other.startswith(WEIGHT_PREFIX) and name.startswith(WEIGHT_PREFIX))
    ]
    rows_by_label = defaultdict(list)
    for x, row in sorted(zip(coordinates, combinations, strict=True), key=lambda pair: pair[0]):
        rows_by_label[_format_params(row, other_names)].append((x, row))
    return [
        Series(
            _SERIES_STYLES[index % len(_SERIES_STYLES)],
            [(x, row.task_scores[task].mean, _format_params(row, varied_names)) for x, row in rows],
            line=len({x for x, _ in rows}) == len(rows),
            intervals=[row.task_scores[task].interval for _, row in rows],
            name=label or "mean",
        )
        for index, (label, rows) in enumerate(rows_by_label.items())
    ]


def _average_seeds(scores: Sequence[float]) -> SeedMean:
    if interval := compute_mean_interval(scores):
        interval = interval[0], min(interval[1], 1.0)
    return SeedMean(mean=float(np.mean(scores)), interval=interval)


def _list_varied_names(combinations: Sequence[Combination]) -> list[str]:
    names = dict.fromkeys(name for row in combinations for name in row.params)
    return [
        name
        for name in names
        if len({format_parameter_value(row.params.get(name)) for row in combinations}) > 1
    ]


def _format_params(combination: Combination, names: Sequence[str]) -> str:
    return ", ".join(
        f"{format_parameter_name(name)} {format_parameter_value(combination.params.get(name))}"
        for name in names
    )


def _format_mean(score: SeedMean) -> str:
    if score.interval is None:
        return format_percent(score.mean)
    return f"{format_percent(score.mean)} ({100 * score.interval[0]:.1f} to {100 * score.interval[1]:.1f})"
