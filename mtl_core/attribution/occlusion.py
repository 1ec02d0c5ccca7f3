"""Occlusion saliency, which needs only the ONNX model: mask each window, and measure the drop in support."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import product

import numpy as np

from mtl_core.attribution.item_session import ItemSession
from mtl_core.attribution.saliency import OCCLUSION_VALUE, Misprediction, Pixels
from mtl_core.data.dataset import Dataset
from mtl_core.errors import StoreError
from mtl_core.features.view import ImageView
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.images import ImageSize
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats
from mtl_core.tasks import get_evidence

_DEFAULT_GRID_SIZE, COARSE_GRID_SIZE = 7, 4  # windows along each edge
# Of the image's edge. Windows overlap, since a ViT easily infers the content of a small one.
_WINDOW_FRACTION = 2 / 7


def compute_occlusion_saliency(
    session: OnnxSession | ItemSession,
    decoder: Decoder,
    pixels: Pixels,
    grid_size: int = _DEFAULT_GRID_SIZE,
    reference_logits: Floats | None = None,
) -> list[Floats]:
    """Compute each task's (grid_size, grid_size) saliency map, with one forward pass for each window.

    The maps explain the predictions in `reference_logits`, by default those for the unoccluded image.
    """

    def occlude_window(window: tuple[slice, ...]) -> list[Pixels]:
        occluded = pixels.copy()
        occluded[window] = OCCLUSION_VALUE
        return [occluded[None]]

    empty_window = slice(0), slice(0)
    windows = [empty_window, *product(*(_compute_spans(length, grid_size) for length in pixels.shape[:2]))]
    logits = np.concatenate([outputs[0] for outputs in session.map(occlude_window, windows)])
    stacked_logits = np.vstack([logits[0] if reference_logits is None else reference_logits, logits])
    saliency_maps = []
    for task, outputs in zip(decoder.tasks, decoder.split_logits(stacked_logits), strict=True):
        calibration = decoder.calibrations.get(task.name, {})
        support = get_evidence(task).compute_support(task, calibration, outputs[0], outputs[1:])
        saliency_maps.append((support[0] - support[1:]).reshape(grid_size, grid_size))
    return saliency_maps


def compute_misprediction_saliency(
    session: OnnxSession,
    decoder: Decoder,
    dataset: Dataset,
    image_size: ImageSize,
    mispredictions: Sequence[Misprediction],
) -> list[Floats]:
    """Compute coarse maps, which are cheap enough for a report.

    It stops at the first unreadable image, so that a file deleted after scoring doesn't fail the run.
    """
    saliency_maps = []
    with suppress(StoreError):
        for row, task_index, logits in mispredictions:
            pixels = ImageView(dataset.images[row], intensity=dataset.intensity).load_pixels(image_size)
            saliency_maps.append(
                compute_occlusion_saliency(session, decoder, pixels, COARSE_GRID_SIZE, logits)[task_index]
            )
    return saliency_maps


def _compute_spans(length: int, grid_size: int) -> list[slice]:
    centers = (np.arange(grid_size) + 0.5) * length / grid_size
    radius = _WINDOW_FRACTION * length / 2
    return [slice(max(round(center - radius), 0), round(center + radius)) for center in centers]
