"""The report's gallery: images with their predictions and targets, most confident errors first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mtl_core.attribution.saliency import Misprediction, encode_jpeg_base64, render_saliency_overlay
from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.task import Floats
from mtl_core.reports.drawing import load_thumbnails
from mtl_core.reports.schema import Report
from mtl_core.tasks import get_task_type

_MAX_IMAGES, _MAX_MISPREDICTED_IMAGES = 36, 30
_THUMBNAIL_SIZE = 200


@dataclass(frozen=True)
class PredictionCaption:
    task_name: str
    prediction_text: str
    confidence_text: str
    target_text: str | None  # None if the image has no target for this task
    is_incorrect: bool


@dataclass(frozen=True)
class SaliencyOverlay:
    task_name: str
    jpeg_base64: str


@dataclass(frozen=True)
class GalleryItem:
    display_name: str  # the file and its parent directory, without the rest of the local path
    jpeg_base64: str
    prediction_captions: list[PredictionCaption]
    overlay: SaliencyOverlay | None


def build_gallery(report: Report) -> list[GalleryItem]:
    """Build items for the worst mispredictions in the report's split, then for a sample of correct images."""
    dataset, rows = report.dataset, report.dataset.get_split_rows(report.split)
    severities = np.zeros((len(rows), len(dataset.tasks)))
    for labeled in report.outputs_by_split[report.split]:
        severities[labeled.rows, report.decoder.tasks.index(labeled.task)] = (
            labeled.task_type.compute_error_severity(labeled)
        )
    indices = _select_images(severities.max(axis=1))

    images: list[ImageRef] = [dataset.images[rows[index]] for index in indices]
    thumbnails = load_thumbnails(images, _THUMBNAIL_SIZE, dataset.intensity)
    captions = _build_captions(report, indices, severities)
    overlays = iter(_render_overlays(report, indices, severities, thumbnails))
    return [
        GalleryItem(image.short_name, encode_jpeg_base64(thumbnail), image_captions, next(overlays, None))
        for image, thumbnail, image_captions in zip(images, thumbnails, captions, strict=True)
    ]


def _select_images(severities: Floats) -> list[int]:
    """Return the indices within the split of the images to show. Severity 0 means correct."""
    mispredicted = np.argsort(-severities, kind="stable")[: np.count_nonzero(severities)]
    correct = np.random.default_rng(0).permutation(np.flatnonzero(severities == 0))
    return [*mispredicted[:_MAX_MISPREDICTED_IMAGES], *correct][:_MAX_IMAGES]


def _build_captions(report: Report, indices: list[int], severities: Floats) -> list[list[PredictionCaption]]:
    """Return a caption for each task, for each image in `indices`."""
    decoder, rows = report.decoder, report.dataset.get_split_rows(report.split)
    captions: list[list[PredictionCaption]] = [[] for _ in indices]
    for task_index, outputs in enumerate(decoder.split_logits(report.logits[report.split][indices])):
        task, cells = decoder.tasks[task_index], report.dataset.cells[task_index]
        task_type = get_task_type(task)
        texts = task_type.format_predictions(task, outputs, decoder.calibrations.get(task.name, {}))
        for index, (prediction, confidence), image_captions in zip(indices, texts, captions, strict=True):
            cell = cells[rows[index]]
            target = task_type.format_cell(cell) if cell else None
            is_incorrect = bool(severities[index, task_index])
            image_captions.append(PredictionCaption(task.name, prediction, confidence, target, is_incorrect))
    return captions


def _render_overlays(
    report: Report, indices: Sequence[int], severities: Floats, thumbnails: Sequence[Image.Image]
) -> list[SaliencyOverlay]:
    """Render the saliency of each image's worst misprediction, for a prefix of `indices`.

    `indices` must list the mispredicted images first. The saliency source may return fewer maps than that.
    """
    rows, logits = report.dataset.get_split_rows(report.split), report.logits[report.split]
    mispredictions = [
        Misprediction(rows[index], int(severities[index].argmax()), logits[index])
        for index in indices
        if severities[index].any()
    ]
    saliency_maps = (
        report.saliency_source(mispredictions) if report.saliency_source and mispredictions else []
    )
    return [
        SaliencyOverlay(
            report.decoder.tasks[misprediction.task_index].name,
            encode_jpeg_base64(render_saliency_overlay(thumbnail, saliency)),
        )
        for misprediction, thumbnail, saliency in zip(mispredictions, thumbnails, saliency_maps, strict=False)
    ]
