"""`mtl evaluate`: score a model on labeled images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from mtl_core.artifacts.disclosure import should_store_images, validate_slice_disclosure
from mtl_core.attribution.occlusion import compute_misprediction_saliency
from mtl_core.data.dataset import Dataset
from mtl_core.data.items import describe_item_scores
from mtl_core.data.loading import load_evaluation_dataset
from mtl_core.data.readers.sources import read_for_scoring
from mtl_core.data.readers.task_specs import parse_task_spec
from mtl_core.data.slices import load_slice_column, score_split_slices
from mtl_core.errors import MtlError, redact_credentials
from mtl_core.evaluation.coverage import Unreviewed, predict_with_coverage
from mtl_core.evaluation.overlap import (
    DataOverlap,
    find_overlap,
    require_fingerprints,
    require_known_subjects,
)
from mtl_core.inference.classifier import Logits
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Mask, Task
from mtl_core.publishing.report import log_report
from mtl_core.reports.predictions import build_prediction_table, serialize_prediction_table
from mtl_core.reports.schema import Report
from mtl_core.reports.slices import format_slice_lines
from mtl_core.reports.tables import format_group_suffix, format_score_tables
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_count
from mtl_core.runtime.result import UNSET, PythonOnly, Result
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.data import NO_GROUP
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.serving import EvaluateSettings
from mtl_core.tasks import Scores
from mtl_core.tasks.scoring import build_score_metrics, score_tasks
from mtl_core.tasks.slices import Slices, build_slice_metrics
from mtl_core.tracking import store
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.models import LoadedModel, load_model
from mtl_core.tracking.ui_links import Links, build_links, format_ui_lines
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.tracking.versions import parse_model_name

_MAX_SALIENCY_MAPS = 4


@silence_mlflow()
def run_evaluate(model_uri: str, settings: EvaluateSettings) -> EvaluateResult:
    """Score the model on the images that it has seen least, and log the scores and a report to a new run."""
    if settings.data is None:
        raise MtlError("--data is required: a table or directory of labelled images to score the model on.")
    model, display_uri = load_model(model_uri, settings.device), redact_credentials(model_uri)
    _validate_tasks(settings.tasks, model.tasks, display_uri)
    store.prepare_store()
    settings = replace_settings(settings, label_names=settings.label_names or model.provenance.label_names)
    dataset = load_evaluation_dataset(
        settings,
        model.tasks,
        settings.split,
        model.provenance.group_columns,
        model.intensity,
        model.item_schema,
    )
    validate_slice_disclosure(settings.slice_by, settings, dataset, model.provenance.group_columns)

    overlap = find_overlap(model, dataset)
    require_known_subjects(model, overlap, settings.group)
    require_fingerprints(model, overlap, dataset, settings.group)
    split, is_selected, split_notes = _select_rows(overlap)
    overlap_notes = [
        *overlap.notes,
        *split_notes,
        *_describe_related_rows(overlap),
        *describe_item_scores(model.item_schema),
    ]
    dataset = replace(dataset, splits=np.where(is_selected, split, ""), intensity=model.intensity)
    for note in (*dataset.notes, *overlap_notes):
        progress.log_info(note)

    slice_column = load_slice_column(
        settings,
        partial(read_for_scoring, tasks=model.tasks, split=settings.split, model_group=NO_GROUP),
        dataset,
        split,
    )
    logits, coverage_by_task, coverage_notes = _predict_split(model, dataset, split, settings.target_accuracy)
    for note in coverage_notes:
        progress.log_info(note)
    report = Report(
        title=display_uri,
        dataset=dataset,
        decoder=model.decoder,
        logits={split: logits},
        notes=overlap_notes,
        include_gallery=should_store_images(settings),
        saliency_source=lambda errors: compute_misprediction_saliency(
            OnnxSession(model.graph_file),
            model.decoder,
            dataset,
            model.image_size,
            errors[:_MAX_SALIENCY_MAPS],
        ),
    )
    scores = score_tasks(report.outputs_by_split.get(split, []), dataset.groups[is_selected])
    slices = score_split_slices(slice_column, dataset, split, model.decoder, logits)
    predictions = build_prediction_table(report)

    evaluation_run = start_command_run(
        "evaluate",
        settings.experiment,
        parse_model_name(model_uri) or dataset.name,
        settings.run_name,
        settings.tag,
    )
    with evaluation_run.terminate_on_exit():
        source = str(settings.data)
        evaluation_run.log_dataset(
            dataset.name, dataset.digest, source, dataset.get_split_sizes(), "evaluation"
        )
        evaluation_run.log(
            params={"model": display_uri, "data": source},
            metrics=build_score_metrics(split, scores) | build_slice_metrics(split, slices),
        )
        log_report(evaluation_run, replace(report, run_id=evaluation_run.id), slices)
        evaluation_run.write_artifact("answers.csv", serialize_prediction_table(predictions, report))
    return EvaluateResult(
        run_id=evaluation_run.id,
        model_uri=model_uri,
        images=int(is_selected.sum()),
        scores=scores,
        slices=slices,
        answers=predictions,
        split=split,
        trained_on=int(overlap.related_to_training.sum()),
        unreviewed=coverage_by_task,
        notes=[*dataset.notes, *overlap_notes, *coverage_notes],
        links=build_links(evaluation_run),
    )


def _validate_tasks(requested: Sequence[str], model_tasks: Sequence[Task], display_uri: str) -> None:
    """Raise unless `--tasks` is empty, or names exactly the model's tasks, with their types or without."""
    task_names = [task.name for task in model_tasks]
    expected_types = {normalize_name(task.name): task.type_name for task in model_tasks}
    requested_types = {}
    for text in requested:
        declaration = parse_task_spec(text, task_names)
        name = normalize_name(declaration.name)
        requested_types[name] = declaration.task_type or expected_types.get(name)
    if requested_types and requested_types != expected_types:
        raise MtlError(
            f"--tasks is {','.join(requested)}; expected the tasks of {display_uri}: "
            f"{', '.join(task_names)}. Omit --tasks."
        )


def _select_rows(overlap: DataOverlap) -> tuple[str, Mask, list[str]]:
    """Select the rows that are new to the model, or else its validation rows, or else all rows.

    Returns the split that those rows are to the model, their mask, and notes.
    """
    is_train, is_val = overlap.related_to_training, overlap.related_to_validation_only
    if is_train.all():
        note = "The model trained on all of these images, so the scores say nothing of new ones."
        return "train", is_train, [note]
    notes = []
    if is_train.any():
        notes.append(f"Left out {is_train.sum():,} of {len(is_train):,} images: the model trained on them.")
    if overlap.related_to_either.all():
        notes.append("These images chose the model, as its validation split, so the scores run high.")
        return "val", is_val, notes
    if is_val.any():
        notes.append(
            f"Left out {format_count(int(is_val.sum()), 'image')} that chose the model, as its validation "
            "split."
        )
    return "test", ~overlap.related_to_either, notes


def _describe_related_rows(overlap: DataOverlap) -> list[str]:
    related_count = int((overlap.related_to_training & ~overlap.in_training).sum())
    if not related_count:
        return []
    return [
        f"Counted {format_count(related_count, 'new image')} as trained on, for a subject or frame that the "
        "model knows. If the same codes stand for other subjects here, pass --group none."
    ]


def _predict_split(
    model: LoadedModel, dataset: Dataset, split: str, target_accuracy: float | None
) -> tuple[Logits, dict[str, Unreviewed] | None, list[str]]:
    """Return the logits of `split` and, with a `target_accuracy`, each task's coverage and notes on it."""
    rows = dataset.get_split_rows(split)
    images = progress.track_progress((dataset.images[row] for row in rows), "Scoring", len(rows))
    if target_accuracy is None:
        return model.compute_logits(images, dataset.items[rows]), None, []
    return predict_with_coverage(model, dataset, rows, images, target_accuracy)


@dataclass(frozen=True, kw_only=True)
class EvaluateResult(Result):
    run_id: str
    model_uri: str
    images: int  # how many were scored
    scores: Scores  # on the images that are new to the model, if there are any
    slices: Slices | None  # the same for each value of `slice_by`
    split: str  # what those images are to the model: "test" if they are new, else "val" or "train"
    trained_on: int  # how many of the data's images it did train on, their copies and groups included
    unreviewed: dict[str, Unreviewed] | None  # by task, with `target_accuracy`
    notes: list[str]
    links: Links
    answers: PythonOnly[pd.DataFrame] = UNSET  # a row for each image that was scored

    def format_summary(self) -> list[str]:
        title = f"{self.model_uri} on {self.images:,} images{format_group_suffix(self.scores, self.images)}:"
        unreviewed = [result.format_summary(task) for task, result in (self.unreviewed or {}).items()]
        return [
            "",
            title,
            *format_score_tables(self.scores),
            *format_slice_lines(self.slices),
            *unreviewed,
            "",
            *format_ui_lines(self.links),
        ]
