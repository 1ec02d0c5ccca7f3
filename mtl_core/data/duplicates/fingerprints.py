"""Perceptual fingerprints: the fixed-size record, about 3 KB, by which images are compared."""

import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from mtl_core.data.duplicates.keypoints import (
    KEYPOINT_DTYPE,
    MAX_KEYPOINT_COUNT,
    compute_detection_size,
    detect_keypoints,
)
from mtl_core.inference.images import load_pixels, open_header, read_levels
from mtl_core.inference.levels import IntensityLevels

FINGERPRINT_VERSION = 5  # Part of the cache key: increment it when any file's fingerprint would change.
LUMA_SIZE = 32
_CHROMA_SIZE = LUMA_SIZE // 2
_NOISE_SIZE = 16

# The cache stores the raw bytes, so the order and the types of the fields are a stored format.
FINGERPRINT_DTYPE = np.dtype(
    [
        ("size", "<u4", 2),  # the shorter and the longer dimension, in pixels
        ("encoding_hash", "<u4"),  # of the size, format and JPEG quality, which one camera's frames share
        ("timestamp_hash", "<u4"),  # of the EXIF capture time; 0 if there is none
        ("luma", "u1", (LUMA_SIZE, LUMA_SIZE)),
        ("chroma", "u1", (2, _CHROMA_SIZE, _CHROMA_SIZE)),
        ("unfiltered_luma", "u1", (_NOISE_SIZE, _NOISE_SIZE)),  # point samples, which retain sensor noise
        ("levels", "<f8", 4),  # the intensity statistics of a high-bit-depth image; NaN for an 8-bit one
        ("detection_size", "u1", 2),  # the width and the height at which the keypoints were detected
        ("keypoints", KEYPOINT_DTYPE, MAX_KEYPOINT_COUNT),
    ]
)

type Fingerprints = NDArray[Any]  # of FINGERPRINT_DTYPE


def compute_fingerprint(path: Path) -> bytes:
    """Decode the image at `path`, and return one `FINGERPRINT_DTYPE` record."""
    luma, *chroma = Image.fromarray(load_pixels(path, 4 * LUMA_SIZE)).convert("YCbCr").split()
    with open_header(path) as image:
        size, timestamp_hash = sorted(image.size), _hash_timestamp(image)
        jpeg_quality = [getattr(image, name, None) for name in ("quantization", "layer")]
        encoding_hash = _hash_repr([image.size, image.format, image.mode, jpeg_quality])
        detection_size = compute_detection_size(*_read_upright_size(image))
    levels = read_levels(path)
    # A wide kernel, because resizing and compression change the high frequencies.
    low_pass = Image.Resampling.BILINEAR
    record = (
        size,
        encoding_hash,
        timestamp_hash,
        np.asarray(luma.resize((LUMA_SIZE, LUMA_SIZE), low_pass)),
        [np.asarray(plane.resize((_CHROMA_SIZE, _CHROMA_SIZE), low_pass)) for plane in chroma],
        np.asarray(luma.resize((_NOISE_SIZE, _NOISE_SIZE), Image.Resampling.NEAREST)),
        (levels.low, levels.median, levels.high, levels.is_full_scale) if levels else np.nan,
        detection_size,
        detect_keypoints(np.asarray(luma.resize(detection_size, Image.Resampling.BICUBIC))),
    )
    return np.array(record, FINGERPRINT_DTYPE).tobytes()


def is_blank(fingerprint: bytes) -> bool:
    """Return whether the image is entirely black or entirely white."""
    luma = np.frombuffer(fingerprint, FINGERPRINT_DTYPE)["luma"]
    return bool(luma.max() <= 1 or luma.min() >= 254)


def unpack_levels(fingerprint: bytes) -> IntensityLevels | None:
    """Return the intensity statistics of a high-bit-depth image, or None for an 8-bit one."""
    low, median, high, is_full_scale = np.frombuffer(fingerprint, FINGERPRINT_DTYPE)["levels"][0].tolist()
    return None if np.isnan(low) else IntensityLevels(low, median, high, bool(is_full_scale))


def _read_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the width and the height after applying the EXIF orientation."""
    if "exif" in image.info:
        with suppress(Exception):  # as in `_hash_timestamp`
            if image.getexif()[ExifTags.Base.Orientation] in range(5, 9):
                return image.height, image.width
    return image.size


def _hash_timestamp(image: Image.Image) -> int:
    if "exif" in image.info:  # Otherwise `getexif` would decode a PNG again to search for it.
        with suppress(Exception):  # Corrupt EXIF data counts as absent, whatever Pillow raises for it.
            tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
            return _hash_repr(tags[ExifTags.Base.DateTimeOriginal])
    return 0


def _hash_repr(value: object) -> int:
    return zlib.crc32(repr(value).encode())
