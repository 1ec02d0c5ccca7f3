"""The explanation of one image: each task's prediction and saliency map, and its nearest neighbors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from mtl_core.attribution.item_session import ItemSession
from mtl_core.attribution.nearest_neighbors import NearestNeighborIndex
from mtl_core.attribution.occlusion import compute_occlusion_saliency
from mtl_core.attribution.saliency import (
    Pixels,
    apply_occlusion,
    compute_salient_mask,
    encode_jpeg_base64,
    render_saliency_overlay,
)
from mtl_core.data.staging.origins import get_source_name
from mtl_core.errors import StoreError
from mtl_core.inference.classifier import ModelOutput
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.images import ImageError, ImageSize, load_pixels, open_image
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats
from mtl_core.tasks import get_task_type

_PREVIEW_SIZE, _NEIGHBOR_PREVIEW_SIZE = 448, 224  # pixels along the longer edge


@dataclass(frozen=True)
class Answer:
    answer: str
    sureness: str  # a confidence, or a number's interval


@dataclass(frozen=True)
class TaskExplanation(Answer):
    heat: list[list[float]]  # rows from the top, over the whole image
    when_hidden: Answer  # with the hottest fifth of the image hidden


@dataclass(frozen=True)
class Neighbour:
    path: str
    similarity: float
    labels: dict[str, str]  # by task, of those that it has


@dataclass(frozen=True)
class Explanation:
    path: str
    tasks: dict[str, TaskExplanation] = field(default_factory=dict)
    neighbours: list[Neighbour] = field(default_factory=list)
    unfamiliar: bool | None = None  # A model of format 1 can't tell.
    unfamiliarity: float | None = None
    error: str = ""  # why the file can't be read, if it can't


@dataclass(frozen=True)
class ExplanationFigures:
    """Base64 JPEGs for the HTML page, in the order of an explanation's tasks and neighbors."""

    input_jpeg: str = ""
    saliency_jpegs: list[str] = field(default_factory=list)
    neighbor_jpegs: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Explainer:
    session: OnnxSession | ItemSession
    decoder: Decoder
    image_size: ImageSize
    intensity: IntensityMapping
    neighbor_index: NearestNeighborIndex | None
    neighbor_count: int
    cells_by_digest: Mapping[str, tuple[str, ...]]  # each training image's raw target for each task

    def explain(self, path: Path) -> tuple[Explanation, ExplanationFigures]:
        """Explain the predictions for one file. If it is unreadable, only `path` and `error` are set."""
        try:
            pixels = load_pixels(path, self.image_size, self.intensity)
            preview = _resize_longer_edge(open_image(path, _PREVIEW_SIZE, self.intensity), _PREVIEW_SIZE)
        except ImageError as error:
            return Explanation(get_source_name(path), error=str(error)), ExplanationFigures()
        saliency_maps = compute_occlusion_saliency(self.session, self.decoder, pixels)
        outputs = self.session.run(pixels[None])
        tasks = self._explain_tasks(pixels, outputs[0], saliency_maps)
        neighbors = list(islice(self._iter_neighbors(pixels), self.neighbor_count))

        explanation = Explanation(get_source_name(path), tasks, [neighbor for neighbor, _ in neighbors])
        if len(outputs) > 1:  # A format 1 model outputs only logits.
            model_output = ModelOutput.from_arrays([batch[0] for batch in outputs])
            explanation = replace(
                explanation, unfamiliar=model_output.unfamiliar, unfamiliarity=model_output.unfamiliarity
            )
        figures = ExplanationFigures(
            encode_jpeg_base64(preview),
            [encode_jpeg_base64(render_saliency_overlay(preview, saliency)) for saliency in saliency_maps],
            [jpeg for _, jpeg in neighbors],
        )
        return explanation, figures

    def _explain_tasks(
        self, pixels: Pixels, logits: Floats, saliency_maps: list[Floats]
    ) -> dict[str, TaskExplanation]:
        predictions = self._format_predictions(logits)
        explanations = {}
        for task_index, (task, saliency) in enumerate(zip(self.decoder.tasks, saliency_maps, strict=True)):
            occluded = apply_occlusion(pixels, compute_salient_mask(saliency, *pixels.shape[:2]))
            explanations[task.name] = TaskExplanation(
                answer=predictions[task_index].answer,
                sureness=predictions[task_index].sureness,
                heat=saliency.astype(np.float64).round(4).tolist(),
                when_hidden=self._format_predictions(self.session.run(occluded[None])[0])[task_index],
            )
        return explanations

    def _format_predictions(self, logits: Floats) -> list[Answer]:
        """Return each task's prediction as text, from the (1, outputs) logits of one image."""
        decoder, predictions = self.decoder, []
        for task, outputs in zip(decoder.tasks, decoder.split_logits(logits), strict=True):
            (caption,) = get_task_type(task).format_predictions(
                task, outputs, decoder.calibrations.get(task.name, {})
            )
            predictions.append(Answer(*caption))
        return predictions

    def _iter_neighbors(self, pixels: Pixels) -> Iterator[tuple[Neighbour, str]]:
        """Yield the readable neighbors, nearest first, each with a base64 JPEG."""
        if self.neighbor_index is None:
            return
        for view, similarity in self.neighbor_index.find_candidates(pixels, self.neighbor_count):
            try:
                image = open_image(view.image.read_bytes(), _NEIGHBOR_PREVIEW_SIZE, self.intensity)
            except StoreError, ImageError:  # The cache can hold features of a deleted or modified file.
                continue
            cells = zip(self.decoder.tasks, self.cells_by_digest[view.image.digest], strict=True)
            labels = {task.name: get_task_type(task).format_cell(cell) for task, cell in cells if cell}
            neighbor = Neighbour(view.image.name, round(similarity, 4), labels)
            yield neighbor, encode_jpeg_base64(_resize_longer_edge(image, _NEIGHBOR_PREVIEW_SIZE))


def _resize_longer_edge(image: Image.Image, size: int) -> Image.Image:
    width, height = (max(1, length * size // max(image.size)) for length in image.size)
    return image.resize((width, height))
