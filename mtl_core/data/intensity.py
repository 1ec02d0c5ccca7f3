"""Fitting of one intensity range to the training images, so that a pixel value means the same in all."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from mtl_core.data.records import Inventory
from mtl_core.inference.intensity import EIGHT_BIT, IntensityMapping, IntensityRange
from mtl_core.inference.levels import IntensityLevels

_MIN_BIT_DEPTH_FRACTION = 0.1  # of the training images, for a model to accept their bit depth
_OUTLIER_FRACTION = 0.02  # of the images, at each end, which don't widen the range
_RANGE_TOLERANCE = 0.05  # Outliers do widen the range if they add less than this fraction of it.
_MIN_SCALE_RATIO = 6  # 12 and 16 bits differ by a factor of 16, but an image needn't fill its scale.


def fit_intensity(image_levels: Sequence[IntensityLevels | None]) -> IntensityMapping:
    """Fit the intensity range to each training image's levels, which are None for an 8-bit image.

    The range covers the most frequent scale only, so images on another scale fall outside it.
    """
    high_depth_levels = [levels for levels in image_levels if levels and not levels.is_blank]
    high_depth_count, eight_bit_count = len(high_depth_levels), image_levels.count(None)
    min_high_depth_count = _MIN_BIT_DEPTH_FRACTION * (high_depth_count + eight_bit_count)
    if not high_depth_levels or high_depth_count < min_high_depth_count:
        return EIGHT_BIT
    intensity_range = _fit_range(max(_group_by_scale(high_depth_levels), key=len))
    has_eight_bit = eight_bit_count >= _MIN_BIT_DEPTH_FRACTION * len(image_levels)
    return IntensityMapping(has_eight_bit or _is_full_scale(intensity_range), intensity_range)


def reject_incompatible_images(inventory: Inventory, intensity: IntensityMapping) -> Inventory:
    """Return `inventory` with an error for each image whose bit depth or scale `intensity` rejects."""
    reasons = {
        index: intensity.get_rejection_reason(inventory.intensity_levels.get(index))
        for index in inventory.get_readable_indices()
    }
    errors = inventory.errors | {index: reason for index, reason in reasons.items() if reason}
    return replace(inventory, errors=dict(sorted(errors.items())))


def _fit_range(image_levels: Sequence[IntensityLevels]) -> IntensityRange:
    lows = [levels.low for levels in image_levels]
    highs = [levels.high for levels in image_levels]
    black = float(np.quantile(lows, _OUTLIER_FRACTION, method="higher"))
    white = float(np.quantile(highs, 1 - _OUTLIER_FRACTION, method="lower"))
    if white <= black:  # There are very few images, or constant ones.
        black, white = min(lows), max(highs)
    span = white - black
    # A small gain in contrast doesn't justify clipping, or moving the black point from 0.
    black = min(low for low in (*lows, 0.0) if low >= black - _RANGE_TOLERANCE * span)
    white = max(high for high in highs if high <= white + _RANGE_TOLERANCE * span)
    # An outlier within one span of the range, such as the hottest thermal image, must not be fully clipped.
    nearby_midpoints = [
        levels.median for levels in image_levels if black - span <= levels.low and levels.high <= white + span
    ]
    black, white = min([black, *nearby_midpoints]), max([white, *nearby_midpoints])
    if white == black:
        white += max(abs(black), 1)
    magnitudes = [levels.magnitude for levels in image_levels]
    min_spread = min(levels.spread for levels in image_levels)
    return IntensityRange(black, white, min(magnitudes), max(magnitudes), min_spread)


def _is_full_scale(intensity_range: IntensityRange) -> bool:
    """Return whether the range is about [0, 1] or [0, 65535], so that 8-bit versions give similar pixels."""
    return any(
        abs(intensity_range.black) + abs(full_scale - intensity_range.white) < 0.1 * full_scale
        for full_scale in (1, 65535)
    )


def _group_by_scale(image_levels: Sequence[IntensityLevels]) -> list[list[IntensityLevels]]:
    """Partition the images at large gaps in magnitude.

    Another bit depth also scales the background and the contrast, which a brighter subject doesn't.
    """
    sorted_levels = sorted(image_levels, key=lambda levels: levels.magnitude)
    midpoints = np.abs([levels.median for levels in sorted_levels])
    spreads = np.array([levels.spread for levels in sorted_levels])
    boundaries = [
        index
        for index, (lower, upper) in enumerate(pairwise(sorted_levels), 1)
        if upper.magnitude > _MIN_SCALE_RATIO * lower.magnitude
        and np.median(midpoints[index:]) > 2 * lower.magnitude
        and np.median(spreads[index:]) > _MIN_SCALE_RATIO * np.median(spreads[:index])
    ]
    return [sorted_levels[start:end] for start, end in pairwise([0, *boundaries, len(sorted_levels)])]
