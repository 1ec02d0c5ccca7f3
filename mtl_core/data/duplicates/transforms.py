"""Matching images under flips, 90° rotations and grayscale conversion."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.comparison import (
    PAIR_BATCH_SIZE,
    TEXTURELESS_GAP_RATIO,
    compute_laplacian,
    compute_match_radii,
    compute_thumbnails,
    is_near_duplicate,
    is_resampled,
    is_textureless,
)
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader, iter_batch_slices
from mtl_core.data.duplicates.fingerprints import Fingerprints
from mtl_core.data.duplicates.neighbors import compute_gap_radii, find_nearest_neighbors
from mtl_core.inference.task import Floats, Indices, Mask

_ORIENTATION_COUNT = 8  # four rotations, each with and without a flip; 0 is the identity
# Every orientation of an image, in color and in grayscale, and then unrelated images.
_NEIGHBOR_COUNT = 2 * _ORIENTATION_COUNT + 1
# How many times nearer than unrelated images a pair must be: if its pixels roughly agree, and regardless.
_WEAK_GAP_RATIO, _STRONG_GAP_RATIO = 2, 4
# The multiples of Cb and Cr that each formula adds to JPEG's luma: Rec. 601, Rec. 709 and the RGB mean.
_GRAYSCALE_FORMULAS = np.array([(0, 0), (-0.118, -0.213), (0.476, 0.229)], np.float32)


@dataclass(frozen=True)
class TransformedMatches:
    """Pairs of fingerprints that match after a change of orientation, a conversion to grayscale, or both."""

    pairs: Indices  # (matches, 2)
    is_reoriented: Mask  # the other pairs differ only in color
    is_exact: Mask  # the other pairs are only near-duplicates


def find_transformed_matches(fingerprints: FingerprintReader) -> TransformedMatches:
    """Find the pairs in which one image is the other flipped, rotated or converted to grayscale."""
    # Descriptors and thumbnails each take 1 KB an image, so they are never in memory together.
    neighbors = find_nearest_neighbors(fingerprints.map(compute_invariant_descriptors), _NEIGHBOR_COUNT)[0]
    orientations, distances, radii = _find_best_orientations(fingerprints.map(compute_thumbnails), neighbors)
    is_desaturated = _mask_desaturated_pairs(fingerprints, neighbors)
    # Grayscale formulas differ, so such pairs get twice the radius.
    is_near = np.where(is_desaturated, distances <= 2 * radii[:, None], distances <= radii[:, None])
    candidates = np.nonzero(((orientations > 0) | is_desaturated) & is_near)
    pairs = np.column_stack([candidates[0], neighbors[candidates]])
    orientations, is_desaturated = orientations[candidates], is_desaturated[candidates]
    pair_distances = distances[candidates]

    distances.sort()
    has_weak_gap, has_strong_gap, has_textureless_gap = (
        pair_distances < compute_gap_radii(distances, gap_ratio)[pairs].min(1)
        for gap_ratio in (_WEAK_GAP_RATIO, _STRONG_GAP_RATIO, TEXTURELESS_GAP_RATIO)
    )
    if len(fingerprints) <= _NEIGHBOR_COUNT:  # All may be duplicates, with no unrelated image to form a gap.
        has_textureless_gap[:] = has_weak_gap[:] = True
    is_exact, is_similar = np.zeros((2, len(pairs)), bool)
    for batch in iter_batch_slices(len(pairs), PAIR_BATCH_SIZE):
        first, second = fingerprints[pairs[batch, 0]], fingerprints[pairs[batch, 1]]
        _align_in_place(first, second, orientations[batch], is_desaturated[batch])
        is_exact[batch] = (
            is_resampled(first, second)
            & _has_compatible_timestamps(first, second)
            & (has_textureless_gap[batch] | ~is_textureless(first))
        )
        residuals = np.linalg.norm(compute_thumbnails(first) - compute_thumbnails(second), axis=(1, 2))
        is_explained_by_formula = _STRONG_GAP_RATIO * residuals < pair_distances[batch]
        is_similar[batch] = is_near_duplicate(first, second) & (has_weak_gap[batch] | is_explained_by_formula)
    is_match = is_exact | is_similar | has_strong_gap
    return TransformedMatches(pairs[is_match], orientations[is_match] > 0, is_exact[is_match])


def compute_invariant_descriptors(fingerprints: Fingerprints) -> Floats:
    """Compute vectors that are equal in all eight orientations, so that one search covers them all.

    A flip changes only the signs of the DCT coefficients, and a 90° rotation also transposes them.
    """
    from scipy.fft import dctn

    magnitudes = abs(dctn(compute_thumbnails(fingerprints), axes=(1, 2), norm="ortho"))
    for row, column in combinations(range(magnitudes.shape[1]), 2):
        upper, lower = magnitudes[:, row, column], magnitudes[:, column, row]
        upper[:], lower[:] = np.minimum(upper, lower), np.maximum(upper, lower)
    return np.asarray(magnitudes.reshape(len(fingerprints), -1))


def _mask_desaturated_pairs(fingerprints: FingerprintReader, neighbors: Indices) -> Mask:
    """Mask the entries of `neighbors` where one image is in grayscale and the other in color."""
    min_chroma, max_chroma = fingerprints.map(_compute_chroma_range).T
    is_gray, is_color = (min_chroma >= 127) & (max_chroma <= 129), (min_chroma < 126) | (max_chroma > 130)
    return np.asarray((is_gray[:, None] & is_color[neighbors]) | (is_color[:, None] & is_gray[neighbors]))


def _compute_chroma_range(fingerprints: Fingerprints) -> NDArray[np.uint8]:
    chroma = fingerprints["chroma"]
    return np.column_stack([chroma.min((1, 2, 3)), chroma.max((1, 2, 3))])


def _has_compatible_timestamps(first: Fingerprints, second: Fingerprints) -> Mask:
    first_hash, second_hash = first["timestamp_hash"], second["timestamp_hash"]
    return np.asarray((first_hash == second_hash) | (first_hash == 0) | (second_hash == 0))


def _find_best_orientations(
    thumbnails: Floats, neighbors: Indices
) -> tuple[NDArray[np.int8], Floats, Floats]:
    """Find the orientation that best aligns each thumbnail to each of its neighbors.

    Return the orientations and the remaining distances, shaped like `neighbors`, and each match radius.
    """
    vectors = thumbnails.reshape(len(thumbnails), -1)
    squared_norms = np.concatenate(
        [(vectors[batch] ** 2).sum(1) for batch in iter_batch_slices(len(vectors))]
    )
    best_orientations = np.zeros(neighbors.shape, np.int8)
    best_distances = np.zeros(neighbors.shape, np.float32)
    for batch in iter_batch_slices(len(thumbnails), PAIR_BATCH_SIZE):
        reoriented = np.stack(
            [
                _reorient(thumbnails[batch], orientation).reshape(vectors[batch].shape)
                for orientation in range(_ORIENTATION_COUNT)
            ],
            axis=2,
        )
        norm_sums = squared_norms[batch, None] + squared_norms[neighbors[batch]]
        distances = np.sqrt((norm_sums[..., None] - 2 * vectors[neighbors[batch]] @ reoriented).clip(0))
        # Two frames of a symmetric scene match about equally well when flipped, and aren't duplicates.
        is_reoriented = 2 * distances.min(2) + 1 < distances[..., 0]
        best_orientations[batch] = np.where(is_reoriented, distances.argmin(2), 0)
        best_distances[batch] = np.where(is_reoriented, distances.min(2), distances[..., 0])
    return best_orientations, best_distances, compute_match_radii(thumbnails)


def _reorient(planes: Floats, orientation: int) -> Floats:
    return np.rot90(planes[..., ::-1] if orientation >= 4 else planes, orientation, axes=(-2, -1))


def _align_in_place(
    first: Fingerprints, second: Fingerprints, orientations: NDArray[np.int8], is_desaturated: Mask
) -> None:
    """Reorient `first` to match `second`, and convert both to grayscale where `is_desaturated`."""
    for orientation in range(1, _ORIENTATION_COUNT):
        mask = orientations == orientation
        for plane in ("luma", "chroma"):
            first[plane][mask] = _reorient(first[plane][mask], orientation)
    if is_desaturated.any():
        first_subset, second_subset = first[is_desaturated], second[is_desaturated]
        first[is_desaturated] = _convert_to_grayscale(first_subset, reference=second_subset)
        second[is_desaturated] = _convert_to_grayscale(second_subset, reference=first_subset)


def _convert_to_grayscale(fingerprints: Fingerprints, reference: Fingerprints) -> Fingerprints:
    """Convert each fingerprint with the formula that best fits `reference`, since programs use several."""
    from scipy.ndimage import zoom

    chroma = zoom(
        fingerprints["chroma"] - np.float32(128), (1, 1, 2, 2), order=1, mode="nearest", grid_mode=True
    )
    offsets = np.einsum("fc,ncyx->nfyx", _GRAYSCALE_FORMULAS, chroma)
    # Chroma is stored at half resolution, so the offset is uncertain wherever the color changes.
    tolerance = np.hypot(*np.gradient(offsets, axis=(2, 3))) + 2 * abs(compute_laplacian(offsets))
    candidates, target = fingerprints["luma"][:, None] + offsets, reference["luma"][:, None]
    best_formulas = abs(candidates - target).sum((2, 3)).argmin(1)
    fitted_luma = np.clip(target, candidates - tolerance, candidates + tolerance)
    grayscale = fingerprints.copy()
    grayscale["luma"] = fitted_luma[np.arange(len(best_formulas)), best_formulas].round().clip(0, 255)
    grayscale["chroma"] = 128
    return grayscale
