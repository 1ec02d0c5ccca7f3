"""`mtl compare`: score two models on the same labeled images, which neither has seen."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

import numpy as np

from mtl_core.artifacts.disclosure import should_store_images
from mtl_core.artifacts.predictions import load_or_compute_logits
from mtl_core.data.dataset import Dataset
from mtl_core.data.items import describe_item_scores
from mtl_core.data.loading import load_evaluation_dataset
from mtl_core.data.readers.item_columns import merge_item_schemas
from mtl_core.data.readers.task_specs import parse_task_spec
from mtl_core.data.spreadsheet import write_csv
from mtl_core.errors import MtlError, redact_credentials
from mtl_core.evaluation.label_mapping import infer_label_mapping, translate_cells
from mtl_core.evaluation.overlap import (
    find_overlap,
    read_model_dataset,
    require_fingerprints,
    require_known_subjects,
)
from mtl_core.inference.task import Indices, Task
from mtl_core.reports.changed_predictions import Change, find_changed_predictions
from mtl_core.reports.comparison import (
    Comparison,
    build_gain_table,
    format_comparison_verdict,
    render_comparison,
)
from mtl_core.reports.tables import format_table
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.result import Result
from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.settings.data import NO_GROUP
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.serving import CompareSettings
from mtl_core.tasks import Scores
from mtl_core.tasks.comparison import Paired, PairedComparison, align_outputs_with_cells, compare_outputs
from mtl_core.tasks.scoring import score_tasks
from mtl_core.tracking import store
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.models import LoadedModel, load_model
from mtl_core.tracking.ui_links import Links, build_links, format_ui_lines
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.tracking.versions import parse_model_name

_MAX_SUMMARY_CHANGES = 5
_MAX_LISTED_TASKS = 20

type _CellsByTask = dict[str, list[str]]


@dataclass(frozen=True, kw_only=True)
class CompareResult(Result):
    run_id: str
    models: list[str]  # the URIs of the first and the second model
    images: int
    left_out: int  # images that trained or selected either model, with their duplicates and groups
    verdict: str
    mean: Paired  # over the tasks
    tasks: dict[str, Paired]
    scores: list[Scores]  # of each model, as `mtl evaluate` reports them
    changed: list[Change]  # the largest changes first
    notes: list[str]
    links: Links

    def format_summary(self) -> list[str]:
        examples = [
            f"  {change.path}: {change.task} is {change.label}; first {change.first}, second {change.second}"
            for change in self.changed[:_MAX_SUMMARY_CHANGES]
        ]
        return [
            "",
            f"First: {self.models[0]}",
            f"Second: {self.models[1]}",
            f"On {format_count(self.images, 'image')} that neither trained on or was chosen by:",
            *format_table(build_gain_table(self.mean, self.tasks)),
            self.verdict,
            "",
            f"{format_count(len(self.changed), 'answer')} changed{', such as:' if examples else '.'}",
            *examples,
            "",
            *format_ui_lines(self.links),
        ]


@silence_mlflow()
def run_compare(model_a: str, model_b: str, settings: CompareSettings) -> CompareResult:
    """Compare the second model with the first, and log the gain, the changes and a report to a new run."""
    if settings.data is None:
        raise MtlError("--data is required: a table or directory of labelled images to score both models on.")
    uris = [redact_credentials(model_a), redact_credentials(model_b)]
    models = [load_model(model_a), load_model(model_b)]
    task_pairs, task_notes = _match_tasks(models, uris, settings.tasks)
    store.prepare_store()
    dataset = _load_comparison_data(settings, models, list(starmap(_merge_labels, task_pairs.items())))
    rows, overlap_notes = _select_unseen_rows(dataset, models, settings.group)
    first_cells, second_cells, label_notes = _get_comparable_cells(dataset, rows, models, task_pairs)
    notes = [*task_notes, *overlap_notes, *label_notes, *describe_item_scores(dataset.items.schema)]
    for note in (*dataset.notes, *notes):
        progress.log_info(note)

    images, groups = [dataset.images[row] for row in rows], dataset.groups[rows]
    first, second = (
        align_outputs_with_cells(
            model.decoder, load_or_compute_logits(model, images, f"Scoring {uri}", dataset.items[rows]), cells
        )
        for model, uri, cells in zip(models, uris, (first_cells, second_cells), strict=True)
    )
    imbalanced_tasks = [
        labeled.task.name for labeled in second if labeled.task_type.is_imbalanced(labeled.targets)
    ]
    if imbalanced_tasks:
        notes.append(
            f"One label has 90% or more of {format_list(imbalanced_tasks)}, so its rare labels count as much."
        )
    comparison = compare_outputs(first, second, groups, balanced_tasks=imbalanced_tasks)
    scores = [score_tasks(first, groups), score_tasks(second, groups)]
    changes = find_changed_predictions(first, second, images, second_cells)

    # Without the gallery, the store gets neither images nor file names, which the dataset's notes contain.
    has_gallery = should_store_images(settings)
    report_html = render_comparison(
        Comparison(
            models=uris,
            pairing=comparison,
            scores=scores,
            changes=changes,
            notes=[*dataset.notes, *notes] if has_gallery else notes,
            images_by_path={image.name: image for image in images} if has_gallery else {},
            intensity=models[1].intensity,
        )
    )
    model_name = parse_model_name(model_b) or parse_model_name(model_a) or dataset.name
    comparison_run = start_command_run(
        "compare", settings.experiment, model_name, settings.run_name, settings.tag
    )
    with comparison_run.terminate_on_exit():
        source = str(settings.data)
        comparison_run.log_dataset(dataset.name, dataset.digest, source, {"test": len(rows)}, "evaluation")
        comparison_run.log(
            params={"model_a": uris[0], "model_b": uris[1], "data": source},
            metrics=_get_gain_metrics(comparison),
        )
        comparison_run.write_artifact("changed.csv", _format_changes_csv(changes, include_paths=has_gallery))
        comparison_run.write_artifact("report.html", report_html)
    return CompareResult(
        run_id=comparison_run.id,
        models=uris,
        images=comparison.image_count,
        left_out=len(dataset.images) - len(rows),
        verdict=format_comparison_verdict(comparison),
        mean=comparison.mean,
        tasks=comparison.tasks,
        scores=scores,
        changed=changes,
        notes=[*dataset.notes, *notes],
        links=build_links(comparison_run),
    )


def _match_tasks(
    models: Sequence[LoadedModel], uris: Sequence[str], requested: Sequence[str]
) -> tuple[dict[Task, Task], list[str]]:
    """Map each of the second model's tasks to compare to the first model's, and return notes.

    Tasks match by normalized name and type. `requested` restricts them, unless it is empty.
    """
    first_tasks = {(normalize_name(task.name), task.type_name): task for task in models[0].tasks}
    task_pairs = {
        task: first_tasks[key]
        for task in models[1].tasks
        if (key := (normalize_name(task.name), task.type_name)) in first_tasks
    }
    if not task_pairs:
        descriptions = (
            f"{uri} has "
            + format_list((f"{task.name}:{task.type_name}" for task in model.tasks), _MAX_LISTED_TASKS)
            for uri, model in zip(uris, models, strict=True)
        )
        raise MtlError(
            f"The models share no task: {', and '.join(descriptions)}. Pass two models with a task of the "
            "same name and type."
        )
    shared_tasks = {normalize_name(task.name): task for task in task_pairs}
    if requested:
        selected_tasks = [_find_requested_task(text, shared_tasks) for text in requested]
        return {task: task_pairs[task] for task in selected_tasks}, []
    unshared_names = dict.fromkeys(
        task.name for model in models for task in model.tasks if normalize_name(task.name) not in shared_tasks
    )
    note = f"Left out {format_list(unshared_names, _MAX_LISTED_TASKS)}, which the models don't share."
    return task_pairs, [note] if unshared_names else []


def _find_requested_task(text: str, shared_tasks: Mapping[str, Task]) -> Task:
    """Return the task that one item of `--tasks` names. `shared_tasks` is keyed by normalized name."""
    task_names = [task.name for task in shared_tasks.values()]
    declaration = parse_task_spec(text, task_names)
    task = shared_tasks.get(normalize_name(declaration.name))
    if task is None or declaration.task_type not in ("", task.type_name):
        raise MtlError(
            f"--tasks names {text!r}, which is not a task of both models. "
            f"Choose from: {format_list(task_names, _MAX_LISTED_TASKS)}."
        )
    return task


def _merge_labels(task: Task, other: Task) -> Task:
    """Return `task` with the labels appended that only `other` has."""
    spellings = set(map(normalize_text, task.labels))
    extra_labels = [label for label in other.labels if normalize_text(label) not in spellings]
    return replace(task, labels=(*task.labels, *extra_labels))


def _load_comparison_data(
    settings: CompareSettings, models: Sequence[LoadedModel], tasks: Sequence[Task]
) -> Dataset:
    """Load the data as `mtl evaluate` would for the second model, with the group columns of both models."""
    task_keys = {normalize_name(task.name) for task in tasks}
    label_names = {  # Later sources take precedence.
        normalize_name(task_name): names
        for source in (*(model.provenance.label_names for model in models), settings.label_names)
        for task_name, names in source.items()
        if normalize_name(task_name) in task_keys
    }
    groupings = [tuple(model.provenance.group_columns) for model in models]
    group_by = tuple(
        dict.fromkeys(name for grouping in groupings if grouping != NO_GROUP for name in grouping)
    )
    if not group_by and NO_GROUP in groupings:
        group_by = NO_GROUP
    settings = replace_settings(settings, label_names=label_names)
    schema = merge_item_schemas(models[0].item_schema, models[1].item_schema)
    return load_evaluation_dataset(settings, tasks, settings.split, group_by, models[1].intensity, schema)


def _select_unseen_rows(
    dataset: Dataset, models: Sequence[LoadedModel], group_setting: Sequence[str]
) -> tuple[Indices, list[str]]:
    """Return the rows that are unrelated to both models' training and validation data, and notes."""
    overlaps = [find_overlap(model, dataset) for model in models]
    for model, overlap in zip(models, overlaps, strict=True):
        require_known_subjects(model, overlap, group_setting)
        require_fingerprints(model, overlap, dataset, group_setting)
    is_excluded = np.any([overlap.related_to_either for overlap in overlaps], axis=0)
    is_seen = np.any([overlap.in_either for overlap in overlaps], axis=0)
    notes = list(dict.fromkeys(note for overlap in overlaps for note in overlap.notes))
    group_hint = ""
    if related_count := int((is_excluded & ~is_seen).sum()):
        group_hint = (
            f" {related_count:,} of them only share a subject or a frame with such an image. "
            "If the same codes stand for other subjects here, pass --group none."
        )
    if is_excluded.all():
        raise MtlError(
            f"Every image in --data ({format_count(len(is_excluded), 'image')}) was used to train or select "
            f"one of the models, so a comparison would be biased.{group_hint} Pass --data with labelled "
            "images that are new to both."
        )
    if is_excluded.any():
        notes.append(
            f"Left out {is_excluded.sum():,} of {len(is_excluded):,} images: they trained or chose a "
            f"model.{group_hint}"
        )
    return np.flatnonzero(~is_excluded), notes


def _get_comparable_cells(
    dataset: Dataset, rows: Indices, models: Sequence[LoadedModel], task_pairs: Mapping[Task, Task]
) -> tuple[_CellsByTask, _CellsByTask, list[str]]:
    """Return the cells of `rows` in the first model's labels and in the second's, and notes."""
    first_cells: _CellsByTask = {}
    second_cells: _CellsByTask = {}
    notes = []
    labels_differ = any(second.labels != first.labels for second, first in task_pairs.items())
    first_dataset, second_dataset = (read_model_dataset(model) if labels_differ else None for model in models)
    for (second, first), cells in zip(task_pairs.items(), dataset.get_scored_cells(rows), strict=True):
        mapping = infer_label_mapping(second, first, second_dataset, first_dataset)
        second_cells[second.name], first_cells[first.name] = translate_cells(cells, second, first, mapping)
        if mapping:
            renames = format_list(f"{old_label} is {new_label}" for new_label, old_label in mapping.items())
            notes.append(f"Took labels of {second.name} for renamed: {renames}.")
        if ambiguous_count := second_cells[second.name].count("") - cells.count(""):
            notes.append(
                f"Left out {format_count(ambiguous_count, 'answer')} of {second.name}: each model has "
                "labels that the other lacks, and these may only be called otherwise."
            )
    if not any(map(any, second_cells.values())):
        raise MtlError(
            f"0 of {format_count(len(rows), 'image')} have a label that both models predict. Pass models "
            "that use the same label names."
        )
    return first_cells, second_cells, notes


def _get_gain_metrics(comparison: PairedComparison) -> dict[str, float]:
    mean_gain = comparison.mean.gain
    return {
        "gain": mean_gain.value,
        "gain_low": mean_gain.interval[0],
        "gain_high": mean_gain.interval[1],
        **{f"gain/{task_name}": result.gain.value for task_name, result in comparison.tasks.items()},
    }


def _format_changes_csv(changes: Sequence[Change], *, include_paths: bool) -> str:
    header = ["path", "task", "label", "first", "second", "better", "sha256"]
    records = (
        [change.path, change.task, change.label, change.first, change.second, change.better, change.sha256]
        for change in changes
    )
    start = 0 if include_paths else 1
    buffer = io.StringIO(newline="")
    write_csv(buffer, header[start:], (record[start:] for record in records))
    return buffer.getvalue()
