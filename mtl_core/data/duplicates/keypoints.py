"""SIFT keypoints with 128-bit binary descriptors, which survive cropping, rotation and rescaling.

A descriptor is two 64-bit words. Mirroring the image keeps the first word and inverts the second, so one
search finds both mirrored and unmirrored matches.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.inference.task import Floats

MAX_KEYPOINT_COUNT = 64
WORD_BITS = 64

# Part of the stored fingerprint format.
KEYPOINT_DTYPE = np.dtype(
    [
        ("descriptor", "<u8", 2),
        ("position", "u1", 2),  # x and y, in 256ths of the width and the height
        ("diameter", "u1"),  # in quarters of a detection pixel; 0 marks an unused entry
        ("angle", "u1"),  # in 256ths of a turn
    ]
)

# The detection time is proportional to the area. With the default sigma of 1.6, keypoints of the same sizes
# would need 96 × 96 pixels.
_DETECTION_AREA, _BASE_SIGMA = 72**2, 1.2
_DESCRIBED_KEYPOINT_COUNT = 80
_MAX_ASPECT_RATIO = 4
_CONTRAST_THRESHOLD = 0.004  # a tenth of OpenCV's default, for low-contrast images such as fundus photos

type Keypoints = NDArray[Any]  # of KEYPOINT_DTYPE


def compute_detection_size(width: int, height: int) -> tuple[int, int]:
    """Return the width and the height at which the keypoints of an image of this size are detected."""
    aspect_ratio = min(max(width / height, 1 / _MAX_ASPECT_RATIO), _MAX_ASPECT_RATIO)
    return round((_DETECTION_AREA * aspect_ratio) ** 0.5), round((_DETECTION_AREA / aspect_ratio) ** 0.5)


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Keep OpenCV in the calling threads. On images this small, its own threads only spin."""
    import cv2

    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)


def detect_keypoints(luma: NDArray[np.uint8]) -> Keypoints:
    """Return `MAX_KEYPOINT_COUNT` entries, strongest first, for `luma` at its detection size."""
    attributes, descriptors = _run_sift(luma)
    x, y, diameters, angles, responses = attributes.T
    # Large keypoints are more repeatable. The other keys make the order deterministic.
    order = np.lexsort((angles, y, x, -responses * diameters))[:MAX_KEYPOINT_COUNT]
    keypoints = np.zeros(MAX_KEYPOINT_COUNT, KEYPOINT_DTYPE)
    detected = keypoints[: len(order)]
    detected["descriptor"] = _binarize_descriptors(descriptors[order])
    detected["position"] = (256 * (attributes[order, :2] + 0.5) / luma.shape[::-1]).clip(0, 255)
    detected["diameter"] = (4 * diameters[order]).round().clip(1, 255)
    detected["angle"] = (angles[order] * 256 / 360).round() % 256
    return keypoints


def _run_sift(luma: NDArray[np.uint8]) -> tuple[Floats, Floats]:
    """Return each keypoint's x, y, diameter, angle and response, and its RootSIFT descriptor."""
    import cv2

    sift = cv2.SIFT.create(
        _DESCRIBED_KEYPOINT_COUNT,
        contrastThreshold=_CONTRAST_THRESHOLD,
        sigma=_BASE_SIGMA,
        enable_precise_upscale=True,
    )
    points, descriptors = sift.detectAndCompute(luma, None)
    attributes = np.array([(*point.pt, point.size, point.angle, point.response) for point in points])
    histograms = np.asarray(descriptors if points else [], np.float32).reshape(-1, 128)
    return attributes.reshape(-1, 5), np.sqrt(histograms / histograms.sum(1, keepdims=True).clip(1))


def _binarize_descriptors(descriptors: Floats) -> NDArray[np.uint64]:
    """Return the signs of random projections of the mirror-symmetric and the antisymmetric part."""
    mean, projection = _build_projection()
    # A descriptor is a 4 × 4 grid of 8 orientation bins. Mirroring reverses the rows and negates the angles.
    centered = (descriptors - mean).reshape(-1, 4, 4, 8)
    mirrored = centered[:, ::-1, :, -np.arange(8)]
    parts = np.stack([centered + mirrored, centered - mirrored], 1)[:, :, :2].reshape(-1, 2, WORD_BITS)
    return np.ascontiguousarray(np.packbits(parts @ projection > 0, axis=2)).view("<u8")[..., 0]


@cache
def _build_projection() -> tuple[Floats, Floats]:
    """Return the mean descriptor of smooth noise, made mirror-symmetric, and an orthogonal projection."""
    import cv2

    # Descriptors are stored, and NumPy's random streams may change between versions.
    noise = np.frombuffer(hashlib.shake_128(b"keypoints").digest(32 * 32), np.uint8).reshape(32, 32)
    texture = np.asarray(cv2.resize(noise, (128, 128), interpolation=cv2.INTER_CUBIC), np.uint8)
    mean = _run_sift(texture)[1].mean(0).reshape(4, 4, 8)
    indices = np.arange(WORD_BITS)
    hadamard = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    signs = (-1.0) ** (noise.ravel()[:WORD_BITS, None] & 1)
    return (mean + mean[::-1, :, -np.arange(8)]).ravel() / 2, signs * hadamard
