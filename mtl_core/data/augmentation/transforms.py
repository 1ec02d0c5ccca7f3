"""The four random transforms of `mtl augment`. Each preserves the shape and dtype of an RGB image."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

type Pixels = NDArray[Any]  # (height, width, 3), uint8

# 60 px of a 500 px image. A fixed 60 px would fold a thumbnail over itself and barely change a large photo.
_MAX_CORNER_SHIFT = 0.12
_DEFAULT_ANGLE_RANGE = (-15, 15)  # degrees; small enough to preserve digits, and left and right
_HALF_TURN_ANGLE_RANGE = (0, 180)


def augment_pixels(
    pixels: Pixels,
    transform_names: Collection[str],
    rng: np.random.Generator,
    *,
    half_turns: bool = False,
    preserve_content: bool = False,
) -> Pixels:
    """Apply the named transforms, in the order of `TRANSFORMS`.

    Each transform has an independent random stream, so disabling one doesn't change the others. With
    `preserve_content`, rotation and perspective move nothing out of the frame and reflect nothing into it.
    """
    angle_range = _HALF_TURN_ANGLE_RANGE if half_turns else _DEFAULT_ANGLE_RANGE
    transforms = dict(TRANSFORMS)
    transforms["rotate"] = partial(_rotate, angle_range=angle_range, preserve_content=preserve_content)
    transforms["perspective"] = partial(_warp_perspective, preserve_content=preserve_content)
    for (name, transform), child_rng in zip(transforms.items(), rng.spawn(len(transforms)), strict=True):
        if name in transform_names:
            pixels = transform(pixels, child_rng)
    return pixels


def _crop(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    height, width = pixels.shape[:2]
    crop_height, crop_width = np.ceil(rng.uniform(0.8, 0.95) * np.array([height, width])).astype(int)
    top, left = rng.integers([height - crop_height, width - crop_width], endpoint=True)
    return cv2.resize(pixels[top : top + crop_height, left : left + crop_width], (width, height))


def _shift_channels(pixels: Pixels, rng: np.random.Generator) -> Pixels:
    lookup_table = np.arange(256)[:, None, None] + rng.integers(-50, 50, 3, endpoint=True)
    return cv2.LUT(pixels, lookup_table.clip(0, 255).astype(np.uint8))


def _rotate(
    pixels: Pixels,
    rng: np.random.Generator,
    angle_range: tuple[int, int] = _DEFAULT_ANGLE_RANGE,
    preserve_content: bool = False,
) -> Pixels:
    height, width = pixels.shape[:2]
    center = (width - 1) / 2, (height - 1) / 2
    angle, scale = rng.uniform(*angle_range), rng.uniform(0.75, 1.25)
    if preserve_content:
        cosine, sine = np.abs([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
        scale = 1 / (cosine + sine * max(width / height, height / width))
    matrix = cv2.getRotationMatrix2D(center, angle, scale)
    return cv2.warpAffine(pixels, matrix, (width, height), borderMode=_get_border_mode(preserve_content))


def _warp_perspective(pixels: Pixels, rng: np.random.Generator, preserve_content: bool = False) -> Pixels:
    height, width = pixels.shape[:2]
    corners = np.array([(0, 0), (width, 0), (width, height), (0, height)], np.float32)
    shifted_corners = corners + rng.uniform(-_MAX_CORNER_SHIFT, _MAX_CORNER_SHIFT, (4, 2)) * (width, height)
    if preserve_content:
        shifted_corners = shifted_corners.clip(0, (width, height))
    matrix = cv2.getPerspectiveTransform(corners, shifted_corners.astype(np.float32))
    return cv2.warpPerspective(pixels, matrix, (width, height), borderMode=_get_border_mode(preserve_content))


def _get_border_mode(preserve_content: bool) -> int:
    # Black corners would identify augmented images, and never occur at inference time.
    return cv2.BORDER_REPLICATE if preserve_content else cv2.BORDER_REFLECT


# Keyed by the `AugmentSettings` field that enables each.
TRANSFORMS: dict[str, Callable[[Pixels, np.random.Generator], Pixels]] = {
    "crop": _crop,
    "colour": _shift_channels,
    "rotate": _rotate,
    "perspective": _warp_perspective,
}
