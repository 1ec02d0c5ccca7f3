"""Charts of each task's validation score and loss against the settings, as partial residual plots."""

from collections.abc import Sequence

from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.charts import (
    MAX_TASK_NAME_WIDTH,
    TrialPoint,
    build_parameter_axis,
    build_trial_series,
    capitalize_metric,
    format_parameter_label,
)
from mtl_core.reports.effects import format_outcome
from mtl_core.reports.schema import StudySummary
from mtl_core.runtime.chart_layout import Chart, Series, build_linear_axis, build_percent_axis
from mtl_core.statistics.effects import PartialResiduals
from mtl_core.statistics.factors import WEIGHT_PREFIX

_MAX_CHART_COUNT = 36
_MAX_TASKS_CHARTED_BY_RATE = 4  # With more, the rate's charts show the mean, as those of other settings do.


def build_effect_charts(study: StudySummary, task_names: Sequence[str]) -> list[Chart]:
    """Chart each task against its loss weight and the rate, and the mean against every other setting."""

    def is_charted(residuals: PartialResiduals) -> bool:
        effect = residuals.effect
        if residuals.setting.startswith(WEIGHT_PREFIX):
            return effect.scope == "task" and residuals.setting == f"{WEIGHT_PREFIX}{effect.task}"
        is_by_task = len(task_names) <= (_MAX_TASKS_CHARTED_BY_RATE if residuals.setting == "lr" else 1)
        return effect.scope == ("task" if is_by_task else "all tasks")

    ranks = {setting.setting: rank for rank, setting in enumerate(study.effects.settings)}
    charted = sorted(
        filter(is_charted, study.effects.partial_residuals), key=lambda item: ranks[item.setting]
    )
    abbreviations = abbreviate_names(task_names, MAX_TASK_NAME_WIDTH)
    return [_build_chart(study, residuals, abbreviations) for residuals in charted[:_MAX_CHART_COUNT]]


def _build_chart(study: StudySummary, residuals: PartialResiduals, abbreviations: dict[str, str]) -> Chart:
    assert study.measurements is not None
    name, effect, trials_by_number = (
        residuals.setting,
        residuals.effect,
        {trial.number: trial for trial in study.trials},
    )
    trials = [trials_by_number[number] for number in study.measurements.numbers]
    grid, fitted_values = zip(*residuals.curve, strict=True)
    x_axis, coordinates = build_parameter_axis(name, [*(trial.params.get(name) for trial in trials), *grid])
    y_values = residuals.values.tolist()
    build_y_axis = build_percent_axis if effect.metric == "score" else build_linear_axis
    points = [TrialPoint(*point) for point in zip(trials, coordinates[: len(trials)], y_values, strict=True)]
    curve = [(x, y, "") for x, y in zip(coordinates[len(trials) :], fitted_values, strict=True)]
    outcome = capitalize_metric(format_outcome(effect, abbreviations.get(effect.task or "")))
    label = format_parameter_label(name, abbreviations)
    return Chart(
        f"{outcome}, by {'its weight' if name.startswith(WEIGHT_PREFIX) else label}",
        label,
        x_axis,
        build_y_axis([*y_values, *fitted_values]),
        [Series("fit", curve, line=True), *build_trial_series(study, points)],
    )
