"""Publication of a study: its model, its trials' ranks and roles, and its saved views in the MLflow UI."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mtl_core.ensemble.builder import Blend
from mtl_core.errors import StoreError
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.run_logging import BEST_RUN_TAG
from mtl_core.exporters.ensemble import ExportedModel
from mtl_core.inference.task import Task
from mtl_core.publishing import run_summary
from mtl_core.publishing.publish import publish_model
from mtl_core.publishing.results import BestTrial, ModelResult, TuneResult
from mtl_core.reports.ablation import summarize_combinations
from mtl_core.reports.schema import StudySummary, TrialSummary
from mtl_core.reports.verdict import describe_mean_score, format_definitions, format_study_verdict
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list, format_percent
from mtl_core.statistics.pareto import find_pareto_front
from mtl_core.tasks import get_task_type
from mtl_core.tasks.scoring import get_score_name
from mtl_core.tracking import saved_views, ui_links
from mtl_core.tracking.command_runs import RUN_NAME_TAG
from mtl_core.tracking.runs import Run
from mtl_core.tracking.saved_views import PARETO_TAG, RANK_METRIC, ROLE_TAG
from mtl_core.tracking.ui_links import Links, build_links
from mtl_core.tuning.effects import load_measurements
from mtl_core.tuning.model_selection import ModelSelection
from mtl_core.tuning.stages import StageComparison
from mtl_core.tuning.study import Study
from mtl_core.tuning.trial_result import TRIAL_NUMBER_TAG, TRIAL_STATES, TrialResult, rank_trials

_TRIAL_NAME_PATTERN = re.compile(r"(trial \d+)(: #\d+.*)?")  # A run that the user renamed keeps its name.


def publish_study(
    plan: Plan,
    run: Run,
    study: Study,
    selection: ModelSelection,
    model: ExportedModel,
    comparison: StageComparison,
) -> TuneResult:
    results, best, stages = selection.results, selection.best_result, comparison.stages
    ranks = {result.number: rank for rank, result in enumerate(rank_trials(results), 1)}
    blend: Blend | None = None
    if selection.ensemble:
        description = selection.ensemble.description
        blend = replace(
            description, members=sorted(description.members, key=lambda member: ranks[member.trial])
        )
    # With a sample, the last stage only adds rows, which is no gain of the search. And trial 0's scores
    # beside the model's would pass for a run on the same rows.
    gain = stages[-2 if plan.sample_size else -1].gain if stages else None
    baseline = comparison.baseline.scores if comparison.baseline and not plan.sample_size else None
    children = run.list_children()
    pareto_numbers = find_pareto_trials(results) if study.space.search.objectives == "tasks" else []
    summary = StudySummary(
        trials=[
            _summarize_trial(result, ranks[result.number], result.number in pareto_numbers)
            for result in results
        ],
        best_trial_number=best.number,
        objective_name=get_score_name(plan.dataset.tasks, plan.config.ranking_metrics),
        gain_metric="accuracy"
        if all(get_task_type(task).is_single_label for task in plan.dataset.tasks)
        else "score",
        baseline=baseline.test if baseline else None,
        gain=gain,
        stages=stages,
        members=blend.members if blend else (),
        is_sampled=bool(plan.sample_size),
        measurements=load_measurements(plan, children, results),
    )
    # Logged before the model's scores, since the UI lists metrics in order of arrival.
    run.log(metrics=_collect_best_metrics(best) | ({"test_gain": gain.value} if gain else {}))
    notes = _list_notes(plan, comparison, len(results), study.space.search.trial_count)
    result = publish_model(plan, model, run, study=summary, notes=notes, featured_run=selection.best_run)
    log_trial_ranks(children, summary)
    result = replace(result, links=_update_ui(plan, run, summary, selection, model, result))
    state_counts = Counter(trial.state for trial in results)
    score_note = describe_mean_score(plan.dataset.tasks) if gain else ""
    return TuneResult(
        **vars(result),
        trials={state: state_counts[state] for state in TRIAL_STATES},
        best=BestTrial(number=best.number, run_id=selection.best_run.run.id, params=best.params),
        equal_weights=baseline,
        blend=blend,
        gain=gain,
        stages=stages,
        effects=summary.effects.settings,
        combinations=summarize_combinations(summary.measurements),
        pareto_trials=pareto_numbers,
        verdict=" ".join([*format_study_verdict(summary), score_note]).rstrip(),
        study=study.copy_to_memory(),
    )


def find_pareto_trials(results: Sequence[TrialResult]) -> list[int]:
    """Return the numbers of the complete trials that no other dominates in the tasks' validation scores."""
    complete = [result for result in results if result.state == "complete"]
    objectives = [result.task_objectives or result.task_scores for result in complete]
    scores = np.array([[by_task[task] for task in objectives[0]] for by_task in objectives])
    return sorted(complete[index].number for index in find_pareto_front(scores))


def _summarize_trial(result: TrialResult, rank: int, is_pareto_optimal: bool) -> TrialSummary:
    return TrialSummary(
        number=result.number,
        rank=rank,
        is_pareto_optimal=is_pareto_optimal,
        state=result.state,
        params=result.params,
        score=None if result.error else result.score,
        task_scores=result.task_scores,
        epoch_count=result.epoch_count,
    )


def _collect_best_metrics(best: TrialResult) -> dict[str, float]:
    # Its settings are metrics too: an extended study may find another winner, and a parameter is immutable.
    values = {"trial": best.number, "val_score": best.score, **best.params}
    return {f"best_{key}": float(value) for key, value in values.items() if isinstance(value, int | float)}


def _list_notes(plan: Plan, comparison: StageComparison, finished_count: int, trial_count: int) -> list[str]:
    notes = []
    if comparison.baseline is None:
        notes.append("Trial 0 didn't complete, so there is no baseline for a gain.")
    if plan.sample_size:
        notes.append(
            f"The trials, and the gain, come from {plan.sample_size:,} training rows. "
            "The model was then refitted on all of them."
        )
    if finished_count < trial_count:
        notes.append(f"The timeout ended the search after {finished_count} of {trial_count} trials.")
    return notes


def _update_ui(
    plan: Plan,
    run: Run,
    summary: StudySummary,
    selection: ModelSelection,
    model: ExportedModel,
    result: ModelResult,
) -> Links:
    """Put the result on the pages of the study and of its children, and return the links to them."""
    title = f"{result.name} {run_summary.format_run_label(run, result)}"
    table_page, charts_page = save_study_views(run, title, summary, plan.dataset.tasks)
    model.fitted.run.log(tags=run_summary.build_source_run_tags(run, result))
    findings = list(format_study_verdict(summary))
    if summary.members:
        numbers = format_list((member.trial for member in summary.members), 6)
        findings.insert(0, f"The model is an ensemble of trial{'s' * (len(summary.members) > 1)} {numbers}.")
    findings.append(format_definitions(selection.best_result.params, ()))
    linked_pages = {
        "Trials": table_page,
        "Charts": charts_page,
        "Best trial": ui_links.get_run_route(run, selection.best_run.run.id),
    }
    score, best = model.scored.compute_mean_score(plan.config.importance), selection.best_result
    tags = run_summary.build_result_tags(
        run,
        result,
        score,
        f"Trial {best.number} is the best on validation data,",
        best.params,
        findings,
        linked_pages,
        summary.effects.settings,
    )
    run.log(tags=tags | {BEST_RUN_TAG: model.fitted.run.id})
    return build_links(run, table_page, charts_page)


def log_trial_ranks(children: Sequence[Run], summary: StudySummary) -> None:
    """Log each trial's rank and role. The UI sorts by the rank, since it would break a tied score by age."""
    trials = {str(trial.number): trial for trial in summary.trials}
    member_numbers = {member.trial for member in summary.members}
    for child in children:
        if trial := trials.get(child.tags.get(TRIAL_NUMBER_TAG, "")):
            roles = {
                "winner": trial.number == summary.best_trial_number,
                "blend": trial.number in member_numbers,
            }
            tags = {
                ROLE_TAG: ", ".join(name for name, has_role in roles.items() if has_role),
                PARETO_TAG: "true" if trial.is_pareto_optimal else "",
            }
            if name := _TRIAL_NAME_PATTERN.fullmatch(child.tags.get(RUN_NAME_TAG, "")):
                tags[RUN_NAME_TAG] = f"{name[1]}: {_format_trial_status(trial)}"
            changed_tags = {key: value for key, value in tags.items() if value != child.tags.get(key, "")}
            child.log(metrics={RANK_METRIC: trial.rank}, tags=changed_tags)


def _format_trial_status(trial: TrialSummary) -> str:
    """Format the rank, state and score for a run's name, which survives when the UI resets its columns."""
    state = [] if trial.is_complete else [trial.state]
    score = [] if trial.score is None else [format_percent(trial.score)]
    return ", ".join([f"#{trial.rank}", *state, *score])


def save_study_views(
    run: Run, title: str, summary: StudySummary, tasks: Sequence[Task]
) -> tuple[str, str] | tuple[None, None]:
    """Save the table and the charts of the study's trials, and return their pages."""
    searched_keys = dict.fromkeys(["lr", *(key for trial in summary.trials for key in trial.params)])
    contents = saved_views.ViewColumns(
        param_keys=[key for key in searched_keys if len(tasks) > 1 or not key.startswith("weight.")],
        metric_keys=[f"val_{get_task_type(task).headline_metric[0]}/{task.name}" for task in tasks],
        tag_keys=[PARETO_TAG] if any(trial.is_pareto_optimal for trial in summary.trials) else [],
    )
    try:
        saved_views.save_views(run, title, contents)
    except StoreError:  # The model is already registered, and the report lists the trials too.
        progress.log_info(
            "The store refused this study's saved views. Sort its trials by the metric `place`."
        )
        return None, None
    return ui_links.get_view_route(run, saved_views.get_table_view_key(run)), ui_links.get_view_route(
        run, saved_views.get_charts_view_key(run), charts=True
    )
