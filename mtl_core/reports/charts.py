"""Charts of a study's trials and of a run's epochs."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import numpy as np

from mtl_core.inference.task import Task
from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.schema import MetricHistory, StudySummary, TrialSummary
from mtl_core.runtime.chart_layout import (
    Axis,
    Chart,
    DataPoint,
    Series,
    build_categorical_axis,
    build_integer_axis,
    build_linear_axis,
    build_log_axis,
    build_percent_axis,
)
from mtl_core.runtime.formatting import format_parameter_name, format_parameter_value, format_percent
from mtl_core.statistics.factors import WEIGHT_PREFIX
from mtl_core.statistics.pareto import find_pareto_front
from mtl_core.tasks import get_task_type

MAX_TASK_NAME_WIDTH = 22  # columns, in a chart's title or axis label
_MAX_EPOCH_MARKERS = 30
_SPLIT_NAMES = {"train": "training", "val": "validation"}
_TRIAL_SERIES_NAMES = {  # by style, in drawing order
    "pruned": "pruned",
    "val": "complete",
    "pareto": "Pareto-optimal",
    "train": "trial 0",
    "best": "best trial",
}


class TrialPoint(NamedTuple):
    trial: TrialSummary
    x: float
    y: float


def get_scored_trials(study: StudySummary) -> list[tuple[TrialSummary, float]]:
    """Return the trials that have a finite score, with that score, ordered by trial number."""
    trials = sorted(study.trials, key=lambda trial: trial.number)
    return [
        (trial, trial.score) for trial in trials if trial.score is not None and math.isfinite(trial.score)
    ]


def build_parameter_charts(study: StudySummary) -> list[Chart]:
    """Plot the score against each parameter that varied, unless the effects' charts show it."""
    scored_trials = get_scored_trials(study)
    names = list(dict.fromkeys(name for trial, _ in scored_trials for name in trial.params))
    weight_names = [name for name in names if name.startswith(WEIGHT_PREFIX)]
    if len(weight_names) == 2:
        names.remove(weight_names[1])  # The weights sum to 1, so the second chart would mirror the first.
    task_names = (name.removeprefix(WEIGHT_PREFIX) for name in weight_names)
    abbreviations = abbreviate_names(task_names, MAX_TASK_NAME_WIDTH)
    estimated_names = {setting.setting for setting in study.effects.settings if setting.effects}

    charts = []
    for name in names:
        trials = [(trial, score) for trial, score in scored_trials if name in trial.params]
        values = [trial.params[name] for trial, _ in trials]
        if name in estimated_names or len(set(map(format_parameter_value, values))) < 2:
            continue
        x_axis, x_values = build_parameter_axis(name, values)
        y_axis = build_percent_axis([score for _, score in scored_trials])
        points = [TrialPoint(trial, x, score) for (trial, score), x in zip(trials, x_values, strict=True)]
        label = format_parameter_label(name, abbreviations)
        charts.append(Chart(f"Score by {label}", label, x_axis, y_axis, build_trial_series(study, points)))
    return charts


def build_optimization_history_chart(study: StudySummary) -> Chart | None:
    """Plot each trial's score and the complete trials' running maximum. That needs two scored trials."""
    scored_trials = get_scored_trials(study)
    if len(scored_trials) < 2:
        return None
    steps: list[DataPoint] = []
    for trial, score in scored_trials:
        if trial.is_complete:
            previous_best = steps[-1][1] if steps else score
            steps += [(trial.number, previous_best, ""), (trial.number, max(previous_best, score), "")]
    points = [TrialPoint(trial, trial.number, score) for trial, score in scored_trials]
    series = [Series("guide", steps, line=True), *build_trial_series(study, points)]
    x_axis = build_integer_axis(0, points[-1].trial.number)
    y_axis = build_percent_axis([point.y for point in points])
    return Chart("Score, and the best so far", "trial", x_axis, y_axis, series)


def build_pareto_chart(study: StudySummary, x_task: str, y_task: str, tasks: Sequence[Task]) -> Chart | None:
    """Plot two tasks' primary metrics in the complete trials, with a line along their Pareto front."""
    abbreviations = abbreviate_names((task.name for task in tasks), MAX_TASK_NAME_WIDTH)
    labels = {
        task.name: f"{get_task_type(task).headline_metric[1]} of {abbreviations[task.name]}" for task in tasks
    }
    points = [
        TrialPoint(trial, trial.task_scores.get(x_task, math.nan), trial.task_scores.get(y_task, math.nan))
        for trial in study.trials
        if trial.is_complete
    ]
    points = [point for point in points if math.isfinite(point.x + point.y)]
    if not points:
        return None
    x_axis, y_axis = (
        build_percent_axis([point.x for point in points]),
        build_percent_axis([point.y for point in points]),
    )
    front = find_pareto_front(np.array([(point.x, point.y) for point in points]))
    line = Series("fit", [(points[index].x, points[index].y, "") for index in front], line=True, name="front")
    title = f"{capitalize_metric(labels[y_task])}, against {abbreviations[x_task]}"
    return Chart(title, labels[x_task], x_axis, y_axis, [line, *build_trial_series(study, points)])


def build_epoch_charts(
    history: MetricHistory, task_names: Sequence[str], best_epoch: int, metric_names: Mapping[str, str]
) -> list[list[Chart]]:
    """Return a column of charts for all tasks together, then one for each task: the loss, then the metrics.

    `metric_names` maps metric keys to display names; metrics that weren't logged are skipped. Tasks of
    different types have no common metric, so their joint column plots the score that ranks epochs.
    """
    joint_metric_names = metric_names if len(metric_names) == 1 else {"score": "mean score"}
    column_specs = [("", "all tasks", joint_metric_names)]
    if len(task_names) > 1:
        for task_name, abbreviation in abbreviate_names(task_names, MAX_TASK_NAME_WIDTH).items():
            column_specs.append((f"/{task_name}", abbreviation, metric_names))
    columns = []
    for key_suffix, subject, column_metric_names in column_specs:
        charts = (
            _build_epoch_chart(
                history, metric, key_suffix, f"{capitalize_metric(name)} of {subject}", best_epoch
            )
            for metric, name in {"loss": "loss", **column_metric_names}.items()
        )
        columns.append([chart for chart in charts if chart])
    return [column for column in columns if column]


def format_parameter_label(name: str, task_abbreviations: Mapping[str, str]) -> str:
    """Return a parameter's display name, in which a loss weight's task is abbreviated."""
    if name.startswith(WEIGHT_PREFIX) and (task := name.removeprefix(WEIGHT_PREFIX)) in task_abbreviations:
        name = WEIGHT_PREFIX + task_abbreviations[task]
    return format_parameter_name(name)


def build_parameter_axis(name: str, values: Sequence[object]) -> tuple[Axis, Sequence[float]]:
    """Return an axis for a parameter's values, and their coordinates on it."""
    numbers = [float(value) for value in values if isinstance(value, Real) and not isinstance(value, bool)]
    if len(numbers) < len(values):
        texts = [format_parameter_value(value) for value in values]
        categories = sorted(set(texts))
        abbreviations = abbreviate_names(categories, max(30 // len(categories), 6))
        axis = build_categorical_axis([abbreviations[category] for category in categories], categories)
        return axis, [categories.index(text) for text in texts]
    if name.startswith(WEIGHT_PREFIX):
        return build_linear_axis([0, *numbers]), numbers
    is_logarithmic = 0 < 5 * min(numbers) < max(numbers)
    return build_log_axis(numbers) if is_logarithmic else build_linear_axis(numbers), numbers


def build_trial_series(study: StudySummary, points: Sequence[TrialPoint]) -> list[Series]:
    """Group the points by style, in drawing order. Trial 0 and complete trials reuse the splits' colors."""
    points_by_style: dict[str, list[DataPoint]] = {style: [] for style in _TRIAL_SERIES_NAMES}
    for point in points:
        trial = point.trial
        if trial.number == study.best_trial_number:
            style = "best"
        elif not trial.is_complete:
            style = "pruned"
        elif trial.number == 0:
            style = "train"
        else:
            style = "pareto" if trial.is_pareto_optimal else "val"
        points_by_style[style].append((point.x, point.y, _format_tooltip(trial)))
    return [Series(style, points_by_style[style], name=name) for style, name in _TRIAL_SERIES_NAMES.items()]


def _format_tooltip(trial: TrialSummary) -> str:
    lines = [f"Trial {trial.number}, {trial.format_state()}: {format_percent(trial.score)}"]
    lines += [
        f"{format_parameter_name(name)}: {format_parameter_value(value)}"
        for name, value in trial.params.items()
    ]
    return "\n".join(lines)


def capitalize_metric(text: str) -> str:
    """Capitalize the metric name that begins `text` if it is lowercase, and keep one such as "mAP"."""
    return text[0].upper() + text[1:] if text.split()[0].islower() else text


def _build_epoch_chart(
    history: MetricHistory, metric: str, key_suffix: str, title: str, best_epoch: int
) -> Chart | None:
    curves = {split: _extract_curve(history, f"{split}_{metric}{key_suffix}") for split in ("train", "val")}
    if not (values := [value for curve in curves.values() for _, value in curve]):
        return None
    format_value: Callable[[float], str] = "{:.3f}".format if metric == "loss" else format_percent
    y_axis = build_linear_axis(values) if metric == "loss" else build_percent_axis(values)
    series = [Series("guide", [(best_epoch, y_axis.low, ""), (best_epoch, y_axis.high, "")], line=True)]
    for split, curve in curves.items():
        has_markers = len(curve) <= _MAX_EPOCH_MARKERS
        points = [
            (epoch, value, f"Epoch {epoch}: {format_value(value)}" if has_markers else "")
            for epoch, value in curve
        ]
        series.append(Series(split, points, line=True, name=_SPLIT_NAMES[split]))
    return Chart(title, "epoch", build_integer_axis(1, len(history)), y_axis, series)


def _extract_curve(history: MetricHistory, key: str) -> list[tuple[int, float]]:
    """Return the (epoch, value) pairs at which `key` was logged and finite."""
    return [
        (epoch, metrics[key])
        for epoch, metrics in enumerate(history, 1)
        if math.isfinite(metrics.get(key, math.nan))
    ]
