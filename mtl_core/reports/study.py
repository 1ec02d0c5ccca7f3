"""The sections of a report that describe a study: its verdict, leaderboard, effects and trade-offs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from mtl_core.inference.task import Task
from mtl_core.reports.ablation import (
    ABLATION_CAPTION,
    build_ablation_charts,
    build_ablation_table,
    summarize_combinations,
)
from mtl_core.reports.charts import (
    build_optimization_history_chart,
    build_parameter_charts,
    build_pareto_chart,
    get_scored_trials,
)
from mtl_core.reports.effect_charts import build_effect_charts
from mtl_core.reports.effects import (
    EFFECTS_CAPTION,
    build_effect_table,
    describe_settings,
    describe_trade_offs,
    find_trade_offs,
)
from mtl_core.reports.schema import Report, StudySummary, TrialSummary
from mtl_core.reports.tables import Table, build_member_table, build_stage_table, format_parameter_column
from mtl_core.reports.verdict import describe_mean_score, format_definitions, format_study_verdict
from mtl_core.runtime.chart_layout import Chart
from mtl_core.runtime.formatting import format_parameter_name, format_percent
from mtl_core.statistics.effects import METRICS
from mtl_core.statistics.factors import WEIGHT_PREFIX
from mtl_core.tasks import get_task_type
from mtl_core.tasks.scoring import get_score_name

_LEADERBOARD_SIZE = 10
_MAX_PARETO_CHARTS = 6


@dataclass(frozen=True, kw_only=True)
class StudySection:
    """The template context for a study."""

    trial_counts: list[tuple[str, int]]  # by state
    verdict_sentences: tuple[str, str]
    best_trial_number: int
    is_objective_mixed: bool
    stage_table: Table | None
    score_note: str  # on what a stage's score averages
    member_rows: Table | None  # None unless the model is an ensemble
    objective_terms: list[str]  # the metric that each task contributes to the objective
    definitions: str
    measured_trial_count: int
    findings: list[tuple[str, list[str]]]  # by setting, largest effect first
    effect_tables: dict[str, Table]  # by metric
    effect_charts: list[Chart]
    ablation_table: Table | None  # None with one seed
    ablation_charts: list[Chart]
    trade_off_sentences: list[str]
    pareto_numbers: list[int]
    pareto_charts: list[Chart]
    leaderboard: Table
    best_row_number: int  # in the leaderboard, counted from 1
    trial_charts: list[Chart]

    effects_caption = EFFECTS_CAPTION
    ablation_caption = ABLATION_CAPTION


def build_study_section(report: Report, study: StudySummary) -> StudySection:
    tasks, measurements, settings = report.decoder.tasks, study.measurements, study.effects.settings
    complete_trials = [trial for trial, _ in get_scored_trials(study) if trial.is_complete]
    top_trials = _select_leaderboard_trials(study, complete_trials)
    history_chart = build_optimization_history_chart(study)
    score_note, ablation = describe_mean_score(tasks), summarize_combinations(measurements)
    score_names = (
        dict(zip(measurements.task_names, measurements.score_names, strict=True)) if measurements else {}
    )
    return StudySection(
        trial_counts=sorted(Counter(trial.state for trial in study.trials).items()),
        verdict_sentences=format_study_verdict(study),
        best_trial_number=study.best_trial_number,
        is_objective_mixed=study.is_objective_mixed,
        stage_table=build_stage_table(study.stages, include_tasks=bool(score_note)),
        score_note=score_note,
        member_rows=build_member_table(study.members) if study.members else None,
        objective_terms=[_describe_objective_term(report, task) for task in tasks],
        definitions=format_definitions(
            {name for trial in top_trials for name in trial.params}, study.members
        ),
        measured_trial_count=len(measurements.numbers) if measurements else 0,
        findings=describe_settings(settings),
        effect_tables={
            metric: table for metric in METRICS if (table := build_effect_table(settings, metric))
        },
        effect_charts=build_effect_charts(study, [task.name for task in tasks]),
        ablation_table=build_ablation_table(ablation) if ablation else None,
        ablation_charts=build_ablation_charts(ablation, score_names),
        trade_off_sentences=describe_trade_offs(settings) if len(tasks) > 1 else [],
        pareto_numbers=[trial.number for trial in complete_trials if trial.is_pareto_optimal],
        pareto_charts=_build_pareto_charts(study, tasks),
        leaderboard=_build_leaderboard(study, top_trials, tasks),
        best_row_number=next(
            (row for row, trial in enumerate(top_trials, 1) if trial.number == study.best_trial_number), 0
        ),
        trial_charts=build_parameter_charts(study) + ([history_chart] if history_chart else []),
    )


def _build_pareto_charts(study: StudySummary, tasks: Sequence[Task]) -> list[Chart]:
    """Chart the pairs of tasks in a trade-off. With an objective for each task, chart the others next."""
    names = [task.name for task in tasks]
    pairs: list[tuple[str, ...]] = [
        tuple(name for name in names if name in (first.task, second.task))
        for _, first, second in find_trade_offs(study.effects.settings)
        if first.task != second.task
    ]
    if any(trial.is_pareto_optimal for trial in study.trials):
        pairs += islice(combinations(names, 2), _MAX_PARETO_CHARTS)
    charts = (build_pareto_chart(study, first, second, tasks) for first, second in dict.fromkeys(pairs))
    return list(islice(filter(None, charts), _MAX_PARETO_CHARTS))


def _describe_objective_term(report: Report, task: Task) -> str:
    metric_name = get_score_name([task], {task.name: report.objective_metrics.get(task.name, "accuracy")})
    importance = report.importance.get(task.name, 1)
    return f"{metric_name} of {task.name}" + (f" (importance {importance:g})" if importance != 1 else "")


def _select_leaderboard_trials(study: StudySummary, trials: Sequence[TrialSummary]) -> list[TrialSummary]:
    """Return the top trials in rank order, plus trial 0, ensemble members and Pareto-optimal trials."""
    pinned_numbers = {0, study.best_trial_number, *(member.trial for member in study.members)}
    return [
        trial
        for index, trial in enumerate(sorted(trials, key=lambda trial: trial.rank))
        if index < _LEADERBOARD_SIZE or trial.number in pinned_numbers or trial.is_pareto_optimal
    ]


def _build_leaderboard(study: StudySummary, trials: Sequence[TrialSummary], tasks: Sequence[Task]) -> Table:
    def format_column(name: str) -> list[str]:
        return format_parameter_column(name, [trial.params.get(name) for trial in trials])

    columns = [
        ["trial", *(_format_trial_name(study, trial) for trial in trials)],
        ["score", *(format_percent(trial.score) for trial in trials)],
    ]
    for task in tasks:
        heading = f"{get_task_type(task).headline_metric[1]} of {task.name}"
        columns.append([heading, *(format_percent(trial.task_scores.get(task.name)) for trial in trials)])
    for name in dict.fromkeys(name for trial in trials for name in trial.params):
        if not name.startswith(WEIGHT_PREFIX):
            columns.append([format_parameter_name(name), *format_column(name)])
    if len(tasks) > 1:
        weights = zip(*(format_column(WEIGHT_PREFIX + task.name) for task in tasks), strict=True)
        columns.append(["loss weights", *map(" : ".join, weights)])
    return list(map(list, zip(*columns, strict=True)))


def _format_trial_name(study: StudySummary, trial: TrialSummary) -> str:
    roles = {
        "best": trial.number == study.best_trial_number,
        "in the ensemble": any(member.trial == trial.number for member in study.members),
        "Pareto-optimal": trial.is_pareto_optimal,
    }
    return ", ".join([str(trial.number), *(role for role, has_role in roles.items() if has_role)])
