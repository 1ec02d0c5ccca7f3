"""Descriptors of fingerprints, and the pairwise tests that decide whether two are duplicates.

Pixel values range from 0 to 255. The tests bound the maximum difference over a fingerprint's pixels, not
the mean, because two products or two video frames often differ only in a small region.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprints import LUMA_SIZE, Fingerprints
from mtl_core.inference.task import Floats, Mask

THUMBNAIL_PIXEL_COUNT = (LUMA_SIZE // 2) ** 2
# Duplicates of a textureless image are this many times nearer to each other than to any other image.
TEXTURELESS_GAP_RATIO = 8
PAIR_BATCH_SIZE = 256  # pairs to pass to a test in one call

_ALIGNMENT_ITERATIONS = 15


def compute_thumbnails(fingerprints: Fingerprints) -> Floats:
    """Compute the luma at half resolution, with shape (n, 16, 16)."""
    luma = _downsample(fingerprints["luma"])
    luma -= 0.8 * luma.mean((1, 2), keepdims=True)  # Exposure gets less weight than structure.
    return luma


def compute_descriptors(fingerprints: Fingerprints) -> Floats:
    """Compute vectors that are close for any pair that could pass one of the tests in this module.

    The first `THUMBNAIL_PIXEL_COUNT` columns are the thumbnail, and the others are chroma.
    """
    thumbnails = compute_thumbnails(fingerprints).reshape(len(fingerprints), -1)
    chroma = _downsample(fingerprints["chroma"], times=2).reshape(len(fingerprints), -1)
    return np.hstack([thumbnails, 2 * chroma])


def compute_match_radii(thumbnails: Floats) -> Floats:
    """Compute, for each thumbnail, flattened or not, the distance beyond which no test can pass."""
    contrasts = (np.linalg.norm(thumbnail - thumbnail.mean()) for thumbnail in thumbnails)
    return 0.5 * np.fromiter(contrasts, thumbnails.dtype) + 16


def compute_laplacian(planes: Floats) -> Floats:
    """Subtract from each pixel the mean of its four neighbors, over the last two axes."""
    padded = np.pad(planes, [(0, 0)] * (planes.ndim - 2) + [(1, 1)] * 2, "edge")
    neighbor_sum = (
        padded[..., :-2, 1:-1] + padded[..., 2:, 1:-1] + padded[..., 1:-1, :-2] + padded[..., 1:-1, 2:]
    )
    return planes - neighbor_sum / 4


def is_textureless(fingerprints: Fingerprints) -> Mask:
    """Return whether most of each image has no texture, as in a drawing or a rendered glyph."""
    laplacian = compute_laplacian(fingerprints["unfiltered_luma"].astype(np.float32))
    return np.asarray((abs(laplacian) <= 2).mean((1, 2)) > 0.5)


def is_resampled(first: Fingerprints, second: Fingerprints) -> Mask:
    """Return whether each pair differs by no more than compression and resizing explain."""
    source_pixel_size = LUMA_SIZE / np.minimum(first["size"][:, 0], second["size"][:, 0])
    max_shift = 0.05 + np.minimum(source_pixel_size, 1)
    return _is_within_tolerance(first, second, max_difference=4, max_shift=max_shift, max_relative_rmse=0.25)


def is_reencoded(first: Fingerprints, second: Fingerprints) -> Mask:
    """Return whether each pair is one image resampled, and not two frames from one camera."""
    is_match = is_resampled(first, second)
    # Files of equal size and quality were not resized, and re-encoding at that quality is almost lossless.
    # Any larger difference is sensor noise or a change in the scene.
    same_encoding = np.flatnonzero(is_match & (first["encoding_hash"] == second["encoding_hash"]))
    first, second = first[same_encoding], second[same_encoding]
    noise = abs(first["unfiltered_luma"].astype(np.float32) - second["unfiltered_luma"]).mean((1, 2))
    is_match[same_encoding] = (noise < 0.45) & _is_within_tolerance(
        first, second, max_difference=2, max_shift=0, max_relative_rmse=0.25
    )
    return is_match


def is_near_duplicate(first: Fingerprints, second: Fingerprints) -> Mask:
    """Return whether each pair differs by no more than noise, flicker and slight camera shake explain."""
    return _is_within_tolerance(first, second, max_difference=12, max_shift=0.5, max_relative_rmse=0.3)


def is_edited(first: np.void, second: np.void) -> bool:
    """Return whether one of two fingerprints is an edited version of the other.

    An edit is a resize followed by a crop, a tone adjustment, or a crop and an off-center overlay.
    """
    if (first["size"] == second["size"]).all():  # Typical of one camera's frames, or of a product catalog.
        return False
    first_luma = first["luma"].astype(np.float32)
    transform = _estimate_alignment(first_luma, second["luma"].astype(np.float32))
    # Each image is warped halfway, so that interpolation blurs both equally.
    first_luma, is_first_valid = _warp(first_luma, -transform / 2)
    second_luma, is_second_valid = _warp(second["luma"], transform / 2)
    first_chroma, _ = _warp(first["chroma"], -transform / 2)
    second_chroma, _ = _warp(second["chroma"], transform / 2)
    overlap = is_first_valid & is_second_valid
    if overlap.mean() < 0.7:
        return False

    # Two photos of one object don't share their high frequencies. They are compared on an 8 × 8 grid.
    luma_difference = _downsample(abs(first_luma - second_luma) * overlap, times=2)
    chroma_difference = _downsample(abs(first_chroma - second_chroma).max(0))
    first_detail = compute_laplacian(first_luma) * overlap
    second_detail = compute_laplacian(second_luma) * overlap
    energy = _downsample(first_detail * first_detail + second_detail * second_detail, times=2)
    cross_energy = _downsample(2 * first_detail * second_detail, times=2)
    has_detail = energy > 2
    is_changed = (
        (has_detail & (cross_energy < 0.85 * energy)) | (luma_difference > 20) | (chroma_difference > 8)
    )
    # A caption looks like an object that enters the scene, but a camera never changes its aspect ratio.
    is_cropped = abs(np.diff(np.log(first["size"] / second["size"])).item()) > 0.02
    return bool(
        (has_detail & ~is_changed).mean() >= 0.5
        and is_changed.sum() <= (0.3 * has_detail.sum() if is_cropped else 0)
        and not is_changed[2:-2, 3:-3].any()
    )


def _is_within_tolerance(
    first: Fingerprints,
    second: Fingerprints,
    *,
    max_difference: float,
    max_shift: float | Floats,
    max_relative_rmse: float,
) -> Mask:
    """Return whether each pair agrees both locally and globally.

    Each pixel may differ by `max_difference`, plus what a shift or blur of `max_shift` pixels would change
    there. The luma's RMSE may be at most `max_relative_rmse` times its standard deviation.
    """
    is_match = np.ones(len(first), bool)
    for plane, base_tolerance in (("luma", max_difference), ("chroma", min(max_difference, 5))):
        first_plane, second_plane = first[plane].astype(np.float32), second[plane].astype(np.float32)
        pixel_axes = tuple(range(1, first_plane.ndim))
        difference, mean = first_plane - second_plane, (first_plane + second_plane) / 2
        sensitivity = np.hypot(*np.gradient(mean, axis=(-2, -1))) + 2 * abs(compute_laplacian(mean))
        tolerance = base_tolerance + np.expand_dims(np.atleast_1d(max_shift), pixel_axes) * sensitivity
        is_match &= (abs(difference) <= tolerance).all(pixel_axes)
        if plane == "luma":
            contrast = np.minimum(first_plane.std(pixel_axes), second_plane.std(pixel_axes))
            is_match &= np.sqrt((difference**2).mean(pixel_axes)) <= max_relative_rmse * contrast
    return is_match


def _estimate_alignment(fixed: Floats, moving: Floats) -> Floats:
    """Estimate the (zoom_y, shift_y, zoom_x, shift_x) that aligns `moving` to `fixed`.

    The method is Gauss-Newton with iteratively reweighted least squares.
    """
    transform = np.zeros(4, np.float32)
    y, x = np.meshgrid(*[(np.arange(LUMA_SIZE) + 0.5) / LUMA_SIZE - 0.5] * 2, indexing="ij")
    robust_weights = np.ones_like(fixed)
    for _ in range(_ALIGNMENT_ITERATIONS):
        warped, is_valid = _warp(moving, transform)
        dy, dx = np.gradient(LUMA_SIZE * warped)
        # The last two columns absorb a change of contrast and brightness.
        jacobian = np.stack([dy * y, dy, dx * x, dx, warped, np.ones_like(warped)], -1)
        residuals, weights = fixed - warped, robust_weights * is_valid
        step = np.linalg.lstsq((jacobian * weights[..., None]).reshape(-1, 6), (residuals * weights).ravel())[
            0
        ]
        robust_weights = 1 / np.hypot(1, (residuals - jacobian @ step) / 6)
        transform += step[:4]
    return transform


def _warp(planes: NDArray[Any], transform: Floats) -> tuple[Floats, Mask]:
    """Resample square `planes` bilinearly, and mask the pixels whose source is inside the image."""
    size = planes.shape[-1]
    grid, center = np.arange(size), (size - 1) / 2
    source_y, source_x = (
        center + (grid - center) * (1 + zoom) + shift * size for zoom, shift in transform.reshape(2, 2)
    )
    row_weights, column_weights = (
        (1 - abs(source.clip(0, size - 1)[:, None] - grid)).clip(0) for source in (source_y, source_x)
    )
    is_valid = np.outer(abs(source_y - center) < size / 2, abs(source_x - center) < size / 2)
    return row_weights @ planes @ column_weights.T, is_valid


def _downsample(planes: NDArray[Any], times: int = 1) -> Floats:
    """Apply 2 × 2 average pooling to the last two axes, `times` times."""
    for _ in range(times):
        pooled = np.zeros((*planes.shape[:-2], planes.shape[-2] // 2, planes.shape[-1] // 2), np.float32)
        for y, x in np.ndindex(2, 2):
            pooled += planes[..., y::2, x::2]
        pooled /= 4
        planes = pooled
    return planes
