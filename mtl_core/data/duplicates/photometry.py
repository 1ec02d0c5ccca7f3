"""Photometric verification: comparing the thumbnails of two images after aligning them."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprints import LUMA_SIZE, Fingerprints
from mtl_core.inference.task import Floats, Mask

PHOTOMETRY_DTYPE = np.dtype(
    [
        ("correlation", "f4"),  # of the overlap's luma
        ("agreement", "f4"),  # the fraction of the overlap's texture that correlates
        ("chroma_difference", "f4"),  # the root mean square in the overlap
        # The background is where the two differ by little: all but a moving subject.
        ("background_agreement", "f4"),
        ("background_area", "f4"),  # the pixels of its texture that correlate
    ]
)

_MAX_PADDING_LUMA = 3  # Rotation fills the corners with black.
_MIN_OVERLAP_AREA = 100  # thumbnail pixels
_MIN_LOCAL_CORRELATION = 0.8
_NOISE_ENERGY = 0.3  # the band-pass energy at which a pixel gets half weight
_MAX_BACKGROUND_DIFFERENCE = 8
_REFINED_CORRELATIONS = (
    0.93,
    0.995,
)  # Below this range a refinement can't help, and above it none is needed.
_REFINEMENT_ITERATIONS = 3
_MIN_PLAIN_FRACTION = 0.3
_PLAIN_LUMA_RANGE = 3


def measure_photometry(first: np.void, second: np.void, transform: Floats) -> tuple[float, ...]:
    """Return the fields of `PHOTOMETRY_DTYPE` for two fingerprints.

    `transform` has shape (3, 3), and maps the detection pixels of `first` to those of `second`.
    """
    import cv2

    if (area_ratio := abs(np.linalg.det(transform))) < 1:
        first, second, transform, area_ratio = second, first, np.linalg.inv(transform), 1 / area_ratio
    # `second` is the magnified image. It is blurred to the resolution of `first`, and resampled onto it.
    luma = first["luma"].astype(np.float32)
    blurred = cv2.GaussianBlur(
        second["luma"].astype(np.float32), (0, 0), 0.45 * (area_ratio - 1) ** 0.5 + 0.01
    )
    transform = np.linalg.solve(_get_thumbnail_transform(second), transform @ _get_thumbnail_transform(first))
    warp: Floats = transform[:2].astype(np.float32)
    correlation, warped, mask = _warp_and_correlate(luma, blurred, warp)
    if _REFINED_CORRELATIONS[0] < correlation < _REFINED_CORRELATIONS[1]:
        refined_warp = _refine_warp(luma, blurred, warp)
        if (refined := _warp_and_correlate(luma, blurred, refined_warp))[0] > correlation:
            (correlation, warped, mask), warp = refined, refined_warp
    if not correlation:
        return 0, 0, 0, 0, 0

    chroma_differences = abs(_upsample_chroma(first) - _warp_image(_upsample_chroma(second), warp))
    chroma_difference = np.maximum(chroma_differences[..., 0], chroma_differences[..., 1])
    difference = np.maximum(cv2.blur(abs(luma - warped), (3, 3)), chroma_difference)
    is_background = cv2.dilate(mask * difference, np.ones((3, 3), np.uint8)) <= _MAX_BACKGROUND_DIFFERENCE
    details = _apply_band_pass(luma), _apply_band_pass(warped)
    return (
        correlation,
        _measure_agreement(*details, mask)[0],
        float(np.linalg.norm(mask * chroma_difference) / mask.sum() ** 0.5),
        *_measure_agreement(*details, mask * is_background),
    )


def has_plain_background(fingerprints: Fingerprints) -> Mask:
    """Return whether much of each image has one luma, as in a product shot or a drawing."""
    values = np.sort(fingerprints["luma"].reshape(len(fingerprints), -1), kind="stable")
    count = int(_MIN_PLAIN_FRACTION * values.shape[1])
    return np.asarray((values[:, count:] - values[:, :-count]).min(1) <= _PLAIN_LUMA_RANGE)


def _warp_and_correlate(fixed: Floats, moving: NDArray[Any], warp: Floats) -> tuple[float, Floats, Floats]:
    """Return the overlap's correlation (0 if the overlap is small), `moving` warped, and the overlap."""
    import cv2

    warped = _warp_image(moving, warp)
    overlap = cv2.warpAffine(
        np.ones_like(fixed), warp, fixed.shape, flags=cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
    )
    is_content = np.minimum(fixed, warped) > _MAX_PADDING_LUMA
    mask = np.asarray(cv2.erode(overlap * is_content, np.ones((5, 5), np.uint8)), np.float32)
    if (area := mask.sum()) < _MIN_OVERLAP_AREA:
        return 0, warped, mask
    first, second = (mask * (plane - np.vdot(plane, mask) / area) for plane in (fixed, warped))
    norm = (np.vdot(first, first) * np.vdot(second, second)) ** 0.5
    return float(np.vdot(first, second) / (norm + 1e-6)), warped, mask


def _refine_warp(fixed: Floats, moving: NDArray[Any], warp: Floats) -> Floats:
    """Maximize the enhanced correlation coefficient (ECC). A few keypoints align two images only roughly."""
    import cv2

    criteria = cv2.TERM_CRITERIA_COUNT, _REFINEMENT_ITERATIONS, 0
    is_content = (moving > _MAX_PADDING_LUMA).astype(np.uint8)
    with suppress(cv2.error):  # It diverged.
        return np.asarray(
            cv2.findTransformECC(fixed, moving, warp.copy(), cv2.MOTION_AFFINE, criteria, is_content, 1)[1]
        )
    return warp


def _measure_agreement(first_detail: Floats, second_detail: Floats, mask: Floats) -> tuple[float, float]:
    """Return the fraction and the area of the texture in `mask` in which two band-pass images correlate."""
    import cv2

    first_detail, second_detail = mask * first_detail, mask * second_detail
    second_detail *= np.linalg.norm(first_detail) / (np.linalg.norm(second_detail) + 1e-6)  # equal contrast
    cross_energy = cv2.blur(2 * first_detail * second_detail, (3, 3))
    energy = cv2.blur(first_detail**2 + second_detail**2, (3, 3))
    weights = mask * energy / (energy + _NOISE_ENERGY)
    area = float(np.vdot(weights, cross_energy > _MIN_LOCAL_CORRELATION * energy))
    return area / float(weights.sum() + 1e-6), area


def _warp_image(image: NDArray[Any], warp: Floats) -> Floats:
    import cv2

    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC
    return np.asarray(
        cv2.warpAffine(image, warp, (LUMA_SIZE, LUMA_SIZE), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    )


def _upsample_chroma(fingerprint: np.void) -> Floats:
    import cv2

    return np.asarray(
        cv2.resize(fingerprint["chroma"].transpose(1, 2, 0).astype(np.float32, "C"), (LUMA_SIZE, LUMA_SIZE))
    )


def _apply_band_pass(luma: Floats) -> Floats:
    import cv2

    smoothed = cv2.GaussianBlur(luma, (3, 3), 0.6)
    return np.asarray(smoothed - cv2.blur(smoothed, (3, 3)), np.float32)


def _get_thumbnail_transform(fingerprint: np.void) -> Floats:
    """Return the transform from a thumbnail's pixel indices to detection pixels."""
    x_scale, y_scale = fingerprint["detection_size"] / LUMA_SIZE
    return np.array([[x_scale, 0, x_scale / 2], [0, y_scale, y_scale / 2], [0, 0, 1]])
