"""Saliency maps: coarse grids over an image, of each region's support for one task's prediction."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from mtl_core.inference.task import Floats, Mask

type Pixels = NDArray[np.uint8]  # (height, width, 3)

OCCLUSION_VALUE = 128  # mid-gray
COLORMAP = [(0, 0, 0, 150), (120, 28, 109, 95), (237, 105, 37, 105), (252, 240, 90, 135)]  # RGBA

_COLORMAP_STOPS = [0, 0.35, 0.7, 1]
_SALIENT_QUANTILE = 0.8


class Misprediction(NamedTuple):
    row: int  # in the dataset
    task_index: int
    logits: Floats  # of the prediction to explain; for a validation row, they may predate the refit


# Given at least one misprediction, it returns the maps of as long a prefix as its time budget allows.
type SaliencySource = Callable[[Sequence[Misprediction]], list[Floats]]


def compute_salient_mask(saliency: Floats, height: int, width: int) -> Mask:
    """Return a (height, width) mask of the most salient 20% of the pixels."""
    upsampled = _upsample(saliency, height, width)
    return np.asarray(upsampled > np.quantile(upsampled, _SALIENT_QUANTILE))


def apply_occlusion(pixels: Pixels, mask: Mask) -> Pixels:
    """Return a copy of `pixels` that is gray where `mask` is true."""
    return np.where(mask[..., None], np.uint8(OCCLUSION_VALUE), pixels)


def render_saliency_overlay(image: Image.Image, saliency: Floats) -> Image.Image:
    """Composite the color-mapped saliency over `image`, and outline the most salient 20% in white."""
    normalized = _upsample(saliency, image.height, image.width).clip(0)
    normalized /= max(float(normalized.max()), 1e-9)
    channels = [np.interp(normalized, _COLORMAP_STOPS, channel) for channel in zip(*COLORMAP, strict=True)]
    color_layer = Image.fromarray(np.stack(channels, axis=2).astype(np.uint8))
    overlay = Image.alpha_composite(image.convert("RGBA"), color_layer).convert("RGB")

    mask = Image.fromarray(compute_salient_mask(saliency, image.height, image.width)).convert("L")
    blurred_mask = np.asarray(mask.filter(ImageFilter.BoxBlur(0.8)), np.float32) / 255
    outline = 4 * 255 * blurred_mask * (1 - blurred_mask)  # It peaks on the mask's boundary.
    overlay.paste("white", mask=Image.fromarray(outline.astype(np.uint8)))
    return overlay


def encode_jpeg_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


def _upsample(saliency: Floats, height: int, width: int) -> Floats:
    grid = Image.fromarray(saliency.astype(np.float32))
    return np.asarray(grid.resize((width, height), Image.Resampling.BICUBIC))
