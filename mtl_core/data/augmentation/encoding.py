"""Encoding of augmented images. A high-bit-depth image keeps its scale, so one intensity range fits both."""

import io

import cv2
import numpy as np
from PIL import Image

from mtl_core.data.augmentation.transforms import Pixels
from mtl_core.inference.intensity import IntensityRange


def encode_jpeg(pixels: Pixels) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=95)
    return stream.getvalue()


def encode_high_depth_tiff(pixels: Pixels, source_pixels: Pixels, intensity_range: IntensityRange) -> bytes:
    """Map 8-bit `pixels` back to `intensity_range`, and encode them as TIFF.

    If `source_pixels` is grayscale the result is floating point, which fits any scale; otherwise 16-bit RGB.
    """
    black, white = intensity_range.black, intensity_range.white
    values = black + (white - black) / 255 * pixels.astype(np.float32)
    if (source_pixels == source_pixels[..., :1]).all():
        return cv2.imencode(".tiff", values.mean(axis=2))[1].tobytes()
    return cv2.imencode(".tiff", values[..., ::-1].round().clip(0, 65535).astype(np.uint16))[1].tobytes()
