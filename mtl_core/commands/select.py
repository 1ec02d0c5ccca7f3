"""`mtl select`: choose the unlabelled images to label next, and write them as a batch."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mtl_core.artifacts.disclosure import should_store_images
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.intensity import fit_intensity, reject_incompatible_images
from mtl_core.data.readers.listing import SELECTED_AT_RANDOM
from mtl_core.data.records import Inventory
from mtl_core.data.staging.origins import get_source_name, replace_staged_paths
from mtl_core.errors import MtlError
from mtl_core.experiment.embeddings import load_probe_features
from mtl_core.features.view import ImageView
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.inference.task import Task
from mtl_core.labelling.batch import find_batch_columns
from mtl_core.labelling.batch_files import BatchWriter, LabelStudioFiles
from mtl_core.labelling.label_studio import build_controls
from mtl_core.labelling.pool import find_candidates, load_pool_inventory
from mtl_core.labelling.quick_model import collect_examples
from mtl_core.labelling.sampling import Pick, select_batch
from mtl_core.labelling.source_tables import read_headers
from mtl_core.models.devices import select_device
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_count, format_percent
from mtl_core.runtime.result import Result
from mtl_core.settings.selection import SelectSettings
from mtl_core.tasks import get_task_type
from mtl_core.tasks.scoring import get_importance_weights
from mtl_core.tracking import store
from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.labelling_runs import log_learning_curve
from mtl_core.tracking.runs import Run
from mtl_core.tracking.ui_links import build_links
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.training.defaults import validate_importance


@dataclass(frozen=True, kw_only=True)
class SelectedImage:
    path: str
    selected_by: str  # "margin", "diversity" if there is no model yet, or "random"
    suggestions: dict[str, str | float | list[str]]  # by task


@dataclass(frozen=True, kw_only=True)
class CrossValidatedScore:
    metric: str
    value: float  # on the labelled images that no model selected


@dataclass(frozen=True, kw_only=True)
class SelectResult(Result):
    batch: str
    contact_sheet: str
    label_studio: LabelStudioFiles | None
    images: list[SelectedImage]  # in the batch's order
    labelled: int  # how many images the round's model trained on
    pool: int  # how many it chose from
    scores: dict[str, CrossValidatedScore]  # by task
    run_id: str | None  # None if there is no score to log
    run_url: str | None
    notes: list[str]

    def format_summary(self) -> list[str]:
        counts = Counter(image.selected_by for image in self.images)
        methods = " and ".join(
            f"{count:,} {'at' if method == SELECTED_AT_RANDOM else 'by'} {method}"
            for method, count in counts.items()
        )
        lines = [
            "",
            f"Selected {len(self.images):,} of {format_count(self.pool, 'unlabelled image')}: {methods}.",
        ]
        if self.scores:
            lines.append(f"A quick model of {format_count(self.labelled, 'image')}, cross-validated:")
            lines += [
                f"  {task}: {score.metric} {format_percent(score.value)}"
                for task, score in self.scores.items()
            ]
            lines += ["The learning curve, under Model metrics in `mlflow ui`:", f"  {self.run_url}"]
        lines += ["", f"Fill in the empty columns of {self.batch}", f"The images are in {self.contact_sheet}"]
        if files := self.label_studio:
            lines += [
                f"Or import {files.tasks} into Label Studio, with the config {files.config} and",
                f"  LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(files.document_root)}",
            ]
        return [*lines, f"Then add it to any command: --data {shlex.quote(self.batch)}"]


@silence_mlflow()
def run_select(settings: SelectSettings) -> SelectResult:
    """Fit a quick model to the labels so far, select a batch from the pool, and log the model's scores."""
    if not (settings.data or settings.pool):
        raise MtlError(
            "There are no images to select from. Pass --pool with a directory of unlabelled images."
        )
    writer, device, headers = BatchWriter(settings), select_device(settings.device), read_headers(settings)
    inventory = load_pool_inventory(settings, headers)
    validate_importance(settings.importance, inventory.task_names)
    if settings.label_studio:
        build_controls(inventory, find_batch_columns(inventory, headers, []), settings)  # It may raise.
    intensity = fit_intensity(
        [inventory.intensity_levels.get(row) for row in inventory.get_readable_indices()]
    )
    inventory = reject_incompatible_images(inventory, intensity)
    notes = list(inventory.notes)
    candidates, examples = find_candidates(inventory, notes), collect_examples(inventory)
    notes = list(map(replace_staged_paths, notes))
    for note in notes:
        progress.log_info(note)
    if not len(candidates):
        raise MtlError(
            f"None of the {format_count(len(inventory.rows), 'image')} is both unlabelled and new. "
            "Pass --pool with a directory of unlabelled images."
        )
    if examples.tasks:
        store.prepare_store()

    views = _list_views(inventory, [*examples.inventory_indices, *candidates], intensity)
    features = load_probe_features(views, settings, settings.seed, device)
    picks, model = select_batch(inventory, examples, candidates, features, settings)
    label_studio_files = writer.write_files(inventory, headers, picks, intensity)
    result = SelectResult(
        batch=str(writer.table_path),
        contact_sheet=str(writer.contact_sheet_path),
        label_studio=label_studio_files,
        images=[_describe_pick(inventory, examples.tasks, pick) for pick in picks],
        labelled=len(examples.splits),
        pool=len(candidates),
        scores={
            task.name: CrossValidatedScore(metric=get_task_type(task).headline_metric[1], value=value)
            for task, value in model.cv_scores.items()
        },
        run_id=None,
        run_url=None,
        notes=notes,
    )
    if not model.cv_scores:
        return result
    run = _log_round(result, model.cv_scores, settings, settings.name or inventory.name)
    return replace(result, run_id=run.id, run_url=build_links(run).run)


def _list_views(inventory: Inventory, rows: Sequence[int], intensity: IntensityMapping) -> list[ImageView]:
    images = (ImageRef(str(inventory.rows[row].path), inventory.digests[row]) for row in rows)
    return [ImageView(image, intensity=intensity) for image in images]


def _describe_pick(inventory: Inventory, tasks: Sequence[Task], pick: Pick) -> SelectedImage:
    return SelectedImage(
        path=get_source_name(inventory.rows[pick.index].path),
        selected_by=pick.selected_by,
        suggestions={
            task.name: get_task_type(task).parse_cell(pick.suggestions[task.name]) for task in tasks
        },
    )


def _log_round(
    result: SelectResult, cv_scores: Mapping[Task, float], settings: SelectSettings, model_name: str
) -> Run:
    metrics = {
        f"cv_{get_task_type(task).headline_metric[0]}/{task.name}": value for task, value in cv_scores.items()
    }
    task_weights = get_importance_weights(list(cv_scores), settings.importance)
    metrics["cv_score"] = float(np.average(list(cv_scores.values()), weights=task_weights))
    parameters = settings.model_dump(
        mode="json", include={"count", "backbone", "image_size", "importance", "seed"}
    )
    curve_name = repr([model_name, settings.backbone, settings.image_size, sorted(metrics)])
    run = start_command_run("select", settings.experiment, model_name, settings.run_name, settings.tag)
    with run.terminate_on_exit():
        run.log(params=parameters | {"labelled": result.labelled, "pool": result.pool})
        log_learning_curve(run, curve_name, metrics, result.labelled)
        if should_store_images(settings):
            run.write_artifact("batch.png", Path(result.contact_sheet).read_bytes())
    return run
