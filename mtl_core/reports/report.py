"""The HTML report of a run: a single page without scripts, network requests or other files."""

from collections.abc import Sequence

import numpy as np

from mtl_core.data.dataset import SPLITS
from mtl_core.data.hierarchy import describe_hierarchy
from mtl_core.reports.charts import build_epoch_charts
from mtl_core.reports.gallery import build_gallery
from mtl_core.reports.schema import Report
from mtl_core.reports.slices import build_slice_tables
from mtl_core.reports.sources import SOURCES_NOTE, build_source_tables
from mtl_core.reports.study import build_study_section
from mtl_core.reports.tables import Table, build_score_tables, describe_missing_intervals
from mtl_core.reports.templating import render_template
from mtl_core.runtime.redaction import redact_file_names
from mtl_core.tasks import Scores
from mtl_core.tasks.risk_coverage import compute_accuracy_bounds, select_usable_rows
from mtl_core.tasks.scoring import get_headline_metrics, score_tasks
from mtl_core.tasks.slices import Slices
from mtl_core.version import VERSION


def render_report(report: Report, slices: Slices | None = None) -> str:
    decoder, study = report.decoder, report.study
    params = dict(report.params)
    if study:
        params |= next(trial.params for trial in study.trials if trial.number == study.best_trial_number)
    task_names = [task.name for task in decoder.tasks]
    chart_columns = build_epoch_charts(
        report.history, task_names, report.best_epoch, get_headline_metrics(decoder.tasks)
    )
    loss_charts = [column[0] for column in chart_columns]
    metric_charts = [column[-1] for column in chart_columns if len(column) > 1]
    dataset = report.dataset
    groups_by_split = {split: dataset.groups[dataset.get_split_rows(split)] for split in SPLITS}
    scores_by_split = {
        split: score_tasks(outputs, groups_by_split[split])
        for split, outputs in report.outputs_by_split.items()
    }
    return render_template(
        "report.html",
        title=report.title,
        created_at=report.created_at,
        version=VERSION,
        model_uri=report.model_uri,
        run_id=report.run_id,
        image_counts=dataset.get_split_sizes(),
        group_counts={split: len(np.unique(groups)) for split, groups in groups_by_split.items()},
        is_synthetic=report.synthetic,
        params=params,
        primary_split=report.split,
        score_tables={
            split: _build_split_tables(report, split, scores) for split, scores in scores_by_split.items()
        },
        missing_intervals={
            split: describe_missing_intervals(scores) for split, scores in scores_by_split.items()
        },
        unrelated_row_tables=build_score_tables(report.without_relatives or {}),
        metric_table=report.metric_table,
        source_tables=build_source_tables(report.sources),
        sources_note=SOURCES_NOTE,
        slice_tables=build_slice_tables(slices) if slices else {},
        unlabeled_tasks={split: _find_unlabeled_tasks(report, split) for split in report.outputs_by_split},
        notes=_collect_notes(report),
        study=build_study_section(report, study) if study else None,
        has_history=bool(report.history),
        best_epoch=report.best_epoch,
        epoch_charts=loss_charts + metric_charts,
        details_by_type=_build_task_details(report),
        accuracy_bounds=_compute_task_accuracy_bounds(report),
        gallery=build_gallery(report) if report.outputs_by_split and report.include_gallery else [],
    )


def _build_split_tables(report: Report, split: str, scores: Scores) -> list[Table]:
    """Build the score tables of `split`. Test scores get a column for trial 0, unless that is the model."""
    study = report.study
    baselines: dict[str, Scores] = {}
    if split == "test" and study and study.baseline and (study.best_trial_number != 0 or study.is_ensemble):
        baselines["trial 0"] = study.baseline
    return build_score_tables(scores, baselines)


def _find_unlabeled_tasks(report: Report, split: str) -> list[str]:
    labeled_tasks = [labeled.task for labeled in report.outputs_by_split[split]]
    return [task.name for task in report.decoder.tasks if task not in labeled_tasks]


def _build_task_details(report: Report) -> dict[str, dict[str, object]]:
    """Return the context of each task type's template, by stored type name and then by task name."""
    decoder = report.decoder
    parents_by_task = {
        decoder.tasks[edge.child]: edge.parent_labels for edge in reversed(decoder.hierarchy_edges)
    }
    details_by_type: dict[str, dict[str, object]] = {}
    for labeled in report.outputs_by_split.get(report.split, []):
        details = labeled.task_type.build_report_details(labeled, parents_by_task.get(labeled.task, ()))
        details_by_type.setdefault(labeled.task.type_name, {})[labeled.task.name] = details
    return details_by_type


def _compute_task_accuracy_bounds(report: Report) -> dict[str, dict[float, float | None]]:
    """Compute each task's accuracy bounds. Training images and images related to them would inflate these."""
    dataset, split = report.dataset, report.split
    rows = dataset.get_split_rows(split)
    is_independent = ~np.isin(rows, dataset.train_related_rows) & (split != "train")
    return {
        labeled.task.name: compute_accuracy_bounds(
            *select_usable_rows(labeled, dataset.groups[rows], is_independent), split == "val"
        )
        for labeled in report.outputs_by_split.get(split, [])
    }


def _collect_notes(report: Report) -> list[str]:
    dataset_notes = (
        report.dataset.notes if report.include_gallery else _redact_file_names(report.dataset.notes)
    )
    hierarchy_notes = describe_hierarchy(report.decoder.hierarchy_edges, report.decoder.tasks)
    return list(dict.fromkeys([*report.notes, *dataset_notes, *hierarchy_notes]))


def _redact_file_names(notes: Sequence[str]) -> list[str]:
    """Redact `notes`, and say so if that changed any."""
    redacted = redact_file_names(notes)
    if redacted != list(notes):
        redacted.append("This page names no file. `mtl check` prints the notes on the data in full.")
    return redacted
