"""Geometric verification: aligning two images by their keypoints. All pairs of a batch are fitted at once.

A point is the complex number x + iy, in detection pixels. An affine transform maps the point z to
a·z + b·conj(z) + c, and is a similarity transform if b is 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.duplicates.fingerprints import Fingerprints
from mtl_core.data.duplicates.keypoints import WORD_BITS
from mtl_core.inference.task import Indices, Mask

REGISTRATION_DTYPE = np.dtype(
    [
        ("pair_index", np.intp),
        ("transform", "f8", (3, 3)),  # from the first image to the second
        ("inlier_count", "i4"),  # distinct keypoint positions
        ("inlier_ratio", "f4"),  # of the keypoints in the overlap
        ("descriptor_distance", "f4"),  # the inliers' mean, in bits
        ("is_reoriented", "?"),  # mirrored, or rotated by more than 45°
        ("is_static", "?"),  # the transform is about the identity
    ]
)

_MAX_HAMMING_DISTANCE = 32
_HYPOTHESIS_COUNT = 24  # the nearest matches, each of which proposes a similarity transform
_MIN_CONSENSUS_SIZE = 4
_MIN_INLIER_COUNT = 4
_MAX_REPROJECTION_ERROR = 1.5  # detection pixels
_ERROR_SCHEDULE = (
    3.75,
    2.25,
    _MAX_REPROJECTION_ERROR,
    _MAX_REPROJECTION_ERROR,
)  # for the inliers of each fit
_ANISOTROPY_PENALTY = 56  # the ridge on b, in squared pixels: a few close points determine only a similarity
_MAX_STATIC_DISPLACEMENT = 1.5  # detection pixels
_MAX_SCALE = 3
_MAX_ANISOTROPY = 1.8

type Points = NDArray[np.complexfloating[Any, Any]]


def register_pairs(first: Fingerprints, second: Fingerprints) -> NDArray[Any]:
    """Return a `REGISTRATION_DTYPE` record for each transform that fits a pair, mirrored or not."""
    first_words, second_words = first["keypoints"]["descriptor"], second["keypoints"]["descriptor"]
    even, odd = (
        np.bitwise_count(first_words[:, :, None, word] ^ second_words[:, None, :, word]) for word in (0, 1)
    )
    is_unused = (first["keypoints"]["diameter"] == 0)[:, :, None] | (second["keypoints"]["diameter"] == 0)[
        :, None
    ]
    even[is_unused] = WORD_BITS
    return np.concatenate(
        [
            _register_orientation(first, second, even + odd, is_mirrored=False),
            _register_orientation(first, second, even + (WORD_BITS - odd), is_mirrored=True),
        ]
    )


def _register_orientation(
    first: Fingerprints, second: Fingerprints, distances: NDArray[np.uint8], *, is_mirrored: bool
) -> NDArray[Any]:
    """Register each pair by matching each keypoint to its nearest in the (pairs, 64, 64) `distances`."""
    (points, axes), (second_points, second_axes) = map(_decode_geometry, (first, second))
    sources, source_axes = (points.conj(), axes.conj()) if is_mirrored else (points, axes)
    nearest = distances.argmin(2)
    match_distances = np.take_along_axis(distances, nearest[..., None], 2)[..., 0]
    targets, target_axes = (np.take_along_axis(values, nearest, 1) for values in (second_points, second_axes))
    is_consensus = _find_consensus(match_distances, sources, source_axes, targets, target_axes)
    coefficients, is_inlier = _fit_affine(
        sources, targets, is_consensus, match_distances <= _MAX_HAMMING_DISTANCE
    )
    inlier_counts = np.minimum(_count_positions(sources, is_inlier), _count_positions(targets, is_inlier))
    a, b, c = coefficients.T
    max_scales, min_scales = abs(a) + abs(b), abs(a) - abs(b)
    pairs = np.flatnonzero(
        (is_consensus.sum(1) >= _MIN_CONSENSUS_SIZE)
        & (inlier_counts >= _MIN_INLIER_COUNT)
        & (max_scales <= np.minimum(_MAX_SCALE, _MAX_ANISOTROPY * min_scales))
        & (min_scales >= 1 / _MAX_SCALE)
    )
    columns = np.stack([a + b, (-1j if is_mirrored else 1j) * (a - b), c], 1)[pairs]
    transforms = np.stack([columns.real, columns.imag, np.broadcast_to([0, 0, 1], columns.shape)], 1)
    visible_counts = np.minimum(
        _count_visible(first[pairs], transforms, second[pairs]),
        _count_visible(second[pairs], np.linalg.inv(transforms), first[pairs]),
    )
    inlier_counts, weights = inlier_counts[pairs], is_inlier[pairs] / is_inlier[pairs].sum(1, keepdims=True)
    registrations = np.zeros(len(pairs), REGISTRATION_DTYPE)
    registrations["pair_index"], registrations["transform"] = pairs, transforms
    registrations["inlier_count"] = inlier_counts
    registrations["inlier_ratio"] = inlier_counts / np.maximum(visible_counts, inlier_counts)
    registrations["descriptor_distance"] = (weights * match_distances[pairs]).sum(1)
    registrations["is_reoriented"] = is_mirrored | (transforms[:, 0, 0] < abs(transforms[:, 1, 0]))
    registrations["is_static"] = (weights * abs(targets - points)[pairs]).sum(1) < _MAX_STATIC_DISPLACEMENT
    return registrations


def _decode_geometry(fingerprints: Fingerprints) -> tuple[Points, Points]:
    """Return each keypoint's position, and its axis: a vector with its diameter and angle, or 0 if unused."""
    keypoints = fingerprints["keypoints"]
    positions = (keypoints["position"] + np.float32(0.5)) / 256 * fingerprints["detection_size"][:, None]
    axes = keypoints["diameter"] * np.exp(keypoints["angle"] * np.complex64(2j * np.pi / 256))
    return positions[..., 0] + 1j * positions[..., 1], axes


def _find_consensus(
    distances: NDArray[np.uint8], sources: Points, source_axes: Points, targets: Points, target_axes: Points
) -> Mask:
    """Mask the most of each pair's nearest matches that agree on a similarity transform."""
    pairs, nearest = (
        np.arange(len(distances))[:, None],
        distances.argsort(kind="stable")[:, :_HYPOTHESIS_COUNT],
    )
    is_valid = distances[pairs, nearest] <= _MAX_HAMMING_DISTANCE
    sources, targets = sources[pairs, nearest], targets[pairs, nearest]
    factors = np.where(is_valid, target_axes[pairs, nearest], 1) / np.where(
        is_valid, source_axes[pairs, nearest], 1
    )
    # Axis 1 is the hypothesis, and axis 2 the match that it is tested on.
    predicted_offsets = factors[:, :, None] * (sources[:, None] - sources[:, :, None])
    errors = abs(targets[:, None] - targets[:, :, None] - predicted_offsets)
    is_consistent = (
        (errors < _MAX_REPROJECTION_ERROR + 0.2 * abs(predicted_offsets))
        & (abs(factors[:, None] - factors[:, :, None]) < 0.35 * abs(factors[:, :, None]))
        & is_valid[:, None]
        & is_valid[:, :, None]
    )
    is_consensus = np.zeros(distances.shape, bool)
    is_consensus[pairs, nearest] = is_consistent[pairs[:, 0], is_consistent.sum(2).argmax(1)]
    return is_consensus


def _fit_affine(sources: Points, targets: Points, is_inlier: Mask, is_valid: Mask) -> tuple[Points, Mask]:
    """Return each pair's (a, b, c) and its inliers, by trimmed least squares that starts from `is_inlier`."""
    design = np.stack([sources, sources.conj(), np.ones_like(sources)], 2).astype(np.complex128)
    ridge = np.diag([1e-6, _ANISOTROPY_PENALTY, 1e-6])
    for max_error in _ERROR_SCHEDULE:
        weighted = (design.conj() * is_inlier[..., None]).mT
        coefficients = np.linalg.solve(weighted @ design + ridge, weighted @ targets[..., None])
        is_inlier = is_valid & (abs((design @ coefficients)[..., 0] - targets) < max_error)
    return coefficients[..., 0], is_inlier


def _count_positions(points: Points, mask: Mask) -> Indices:
    """Count the distinct `points[mask]` of each row. SIFT repeats a keypoint for each of its orientations."""
    keys = np.sort(np.where(mask, points.real + 256 * abs(points.imag), -1))
    return np.asarray((np.diff(keys, prepend=-1) > 0).sum(1))


def _count_visible(sources: Fingerprints, transforms: NDArray[np.float64], targets: Fingerprints) -> Indices:
    """Count the distinct keypoints of each of `sources` that its transform maps into its target image."""
    points, axes = _decode_geometry(sources)
    mapped = transforms[:, :2, :2] @ np.stack([points.real, points.imag], 1) + transforms[:, :2, 2:]
    is_inside = ((mapped > 0) & (mapped < targets["detection_size"][..., None])).all(1)
    return _count_positions(points, is_inside & (axes != 0))
