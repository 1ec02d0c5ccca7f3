"""Deciding whether two images overlap, from their keypoints and their aligned thumbnails."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader, iter_batch_slices
from mtl_core.data.duplicates.fingerprints import Fingerprints
from mtl_core.data.duplicates.photometry import PHOTOMETRY_DTYPE, has_plain_background, measure_photometry
from mtl_core.data.duplicates.registration import register_pairs
from mtl_core.inference.task import Indices, Mask

OVERLAP_DTYPE = np.dtype(
    [
        ("pair", np.intp, 2),  # fingerprint indices
        ("is_reoriented", "?"),  # mirrored, or rotated by more than 45°
        ("is_strong", "?"),  # unlikely between two different objects
        ("is_backdrop", "?"),  # the background matches, and a part of the scene changed
    ]
)

# A pair's score is the fraction of its keypoints that match, plus the fraction of its texture that agrees.
_MIN_SCORE, _MIN_CORRELATION, _MIN_INLIER_COUNT, _MIN_INLIER_RATIO = 1.15, 0.93, 6, 0.25
# Few keypoints of a small or smooth image survive an edit, so thumbnails that align closely need fewer.
_MIN_CLOSE_SCORE, _MIN_CLOSE_CORRELATION = 1.0, 0.98
# Parallax lowers the agreement, and a moving subject hides a part of the background.
_MIN_PARTIAL_AGREEMENT, _MIN_BACKGROUND_AREA = 0.6, 200
_MIN_PARALLAX_INLIER_COUNT, _MIN_PARALLAX_BACKGROUND_AREA = 12, 50
# Two products in one pose, or two drawings of one shape, align almost as well as copies do.
_MIN_PLAIN_SCORE, _MIN_PLAIN_CORRELATION, _MAX_PLAIN_CHROMA_DIFFERENCE = 1.2, 0.99, 3.5
_MIN_STRONG_PLAIN_SCORE, _MIN_STRONG_PLAIN_INLIER_COUNT = 1.5, 20
_MIN_TILT = np.radians(8)
_MAX_BACKDROP_AGREEMENT = 0.95
_BATCH_SIZE = 128  # pairs

type Overlaps = NDArray[Any]  # of OVERLAP_DTYPE


def verify_pairs(fingerprints: FingerprintReader, pairs: Indices) -> Overlaps:
    """Return the overlaps among the candidate `pairs`."""
    batches = (pairs[batch] for batch in iter_batch_slices(len(pairs), _BATCH_SIZE))
    overlaps = (_verify_batch(batch, *fingerprints[batch.T]) for batch in batches)
    return np.concatenate([np.empty(0, OVERLAP_DTYPE), *overlaps])


def _verify_batch(pairs: Indices, first: Fingerprints, second: Fingerprints) -> Overlaps:
    is_plain_pair = has_plain_background(first) & has_plain_background(second)
    fits = register_pairs(first, second)
    first, second, is_plain = (values[fits["pair_index"]] for values in (first, second, is_plain_pair))
    has_thumbnails = first["luma"].any((1, 2)) & second["luma"].any((1, 2))
    photometry = np.zeros(len(fits), PHOTOMETRY_DTYPE)
    # Without thumbnails, the inliers' descriptors estimate the agreement, and the other tests pass.
    photometry["agreement"] = np.minimum(np.where(is_plain, 1.4, 1.5) - fits["descriptor_distance"] / 25, 0.9)
    for index in np.flatnonzero(has_thumbnails):
        photometry[index] = measure_photometry(first[index], second[index], fits["transform"][index])

    photometry["correlation"][~has_thumbnails] = _MIN_CORRELATION
    photometry["background_area"][~has_thumbnails] = _MIN_PARALLAX_BACKGROUND_AREA
    return _classify_fits(pairs[fits["pair_index"]], fits, photometry, is_plain, has_thumbnails)


def _classify_fits(
    pairs: Indices, fits: NDArray[Any], photometry: NDArray[Any], is_plain: Mask, has_thumbnails: Mask
) -> Overlaps:
    """Return the `fits` that show a copy, or two frames of one scene. The arguments have equal lengths."""
    scores, inlier_counts = fits["inlier_ratio"] + photometry["agreement"], fits["inlier_count"]
    correlations, background_areas = photometry["correlation"], photometry["background_area"]
    has_inliers = (inlier_counts >= _MIN_INLIER_COUNT) & (fits["inlier_ratio"] >= _MIN_INLIER_RATIO)
    is_match = has_inliers & (scores >= _MIN_SCORE) & (correlations >= _MIN_CORRELATION)
    is_match |= (scores >= _MIN_CLOSE_SCORE) & (correlations >= _MIN_CLOSE_CORRELATION)
    # A catalog's products are upright, and differ in color or detail.
    is_tilted = abs(np.arctan2(fits["transform"][:, 1, 0], abs(fits["transform"][:, 0, 0]))) > _MIN_TILT
    is_exact = has_inliers & (scores >= _MIN_PLAIN_SCORE) & (correlations >= _MIN_PLAIN_CORRELATION)
    is_exact &= photometry["chroma_difference"] <= _MAX_PLAIN_CHROMA_DIFFERENCE
    is_match &= ~(is_plain & has_thumbnails) | is_tilted | is_exact

    is_scene = ~is_plain & ~fits["is_reoriented"]
    has_parallax = is_scene & has_inliers & (photometry["agreement"] >= _MIN_PARTIAL_AGREEMENT)
    has_parallax &= (inlier_counts >= _MIN_PARALLAX_INLIER_COUNT) & (
        background_areas >= _MIN_PARALLAX_BACKGROUND_AREA
    )
    has_same_background = is_scene & (background_areas >= _MIN_BACKGROUND_AREA)
    has_same_background &= photometry["background_agreement"] >= _MIN_PARTIAL_AGREEMENT

    is_strong_plain = (scores >= _MIN_STRONG_PLAIN_SCORE) & (inlier_counts >= _MIN_STRONG_PLAIN_INLIER_COUNT)
    overlaps = np.zeros(len(fits), OVERLAP_DTYPE)
    overlaps["pair"], overlaps["is_reoriented"] = pairs, fits["is_reoriented"]
    overlaps["is_strong"] = np.where(is_plain, is_strong_plain, is_match | has_same_background)
    overlaps["is_backdrop"] = ~is_match | (
        fits["is_static"] & (photometry["agreement"] < _MAX_BACKDROP_AGREEMENT)
    )
    return np.asarray(overlaps[is_match | has_parallax | has_same_background])
