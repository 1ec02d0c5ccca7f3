"""The bit depths that a model accepts, and the mapping of high-bit-depth values to its 8-bit input."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .levels import IntensityLevels, PixelValues


@dataclass(frozen=True, slots=True)
class IntensityRange:
    """The intensity window fitted on the high-bit-depth training images.

    The field order is part of the feature cache's keys.
    """

    black: float  # maps to 0
    white: float  # maps to 255
    min_magnitude: float  # the minimum `IntensityLevels.magnitude` of those images
    max_magnitude: float  # the maximum
    min_spread: float  # the minimum `IntensityLevels.spread`

    def matches(self, levels: IntensityLevels) -> bool:
        """Return whether an image is on this scale.

        A dim scene or a hot object matches; an image with two bits more or fewer doesn't.
        """
        span = self.white - self.black
        is_mostly_clipped = not self.black - span / 4 <= levels.median <= self.white + span / 4
        exceeds_both_ends = levels.low < self.black - span and levels.high > self.white + span
        is_similar = (
            self.min_magnitude / 2 <= levels.magnitude <= 3 * self.max_magnitude
            and levels.spread >= self.min_spread / 5
        )
        return levels.is_blank or (is_similar and not is_mostly_clipped and not exceeds_both_ends)

    def to_dict(self) -> dict[str, float]:
        return {
            "black": self.black,
            "white": self.white,
            "least": self.min_magnitude,
            "most": self.max_magnitude,
            "flattest": self.min_spread,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, float]) -> Self:
        return cls(stored["black"], stored["white"], stored["least"], stored["most"], stored["flattest"])


@dataclass(frozen=True, slots=True)
class IntensityMapping:
    """How a model maps pixel values to 8 bits, and which images it rejects."""

    accepts_eight_bit: bool = True  # also covers high-bit-depth images that use their full scale
    fitted_range: IntensityRange | None = None
    checks_bit_depth: bool = True

    def get_rejection_reason(self, levels: IntensityLevels | None) -> str | None:
        """Return why the model rejects an image, or None. `levels` is None for an 8-bit image."""
        if not self.checks_bit_depth or self.get_matching_range(levels):
            return None
        if self.accepts_eight_bit and (levels is None or levels.is_full_scale or levels.is_blank):
            return None
        expected = ["8-bit images"] if self.accepts_eight_bit else []
        if self.fitted_range:
            expected.append(
                f"deep images with values from {self.fitted_range.black:g} to {self.fitted_range.white:g}"
            )
        actual = f"its values run from {levels.low:g} to {levels.high:g}" if levels else "it has 8 bits"
        return f"{actual}, and the model is for {' and '.join(expected)}"

    def get_matching_range(self, levels: IntensityLevels | None) -> IntensityRange | None:
        """Return the fitted range if an image with these levels is on its scale."""
        return (
            self.fitted_range if self.fitted_range and levels and self.fitted_range.matches(levels) else None
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "eight_bit": self.accepts_eight_bit,
            "deep": self.fitted_range.to_dict() if self.fitted_range else None,
            "checked": self.checks_bit_depth,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        fitted_range = IntensityRange.from_dict(stored["deep"]) if stored["deep"] else None
        return cls(stored["eight_bit"], fitted_range, stored["checked"])


EIGHT_BIT = IntensityMapping()
UNCHECKED = IntensityMapping(
    checks_bit_depth=False
)  # Maps every image as a viewer does. 0.1.0 trained this way.


def map_to_eight_bits(
    values: PixelValues, levels: IntensityLevels, intensity: IntensityMapping | None
) -> NDArray[np.uint8]:
    """Map high-bit-depth values to uint8.

    Without `intensity`, an image that doesn't use its full scale is stretched between its own levels.
    """
    if intensity is None and not levels.is_full_scale and levels.spread > 0:
        return _stretch_contrast(values, levels.low, levels.high)
    if intensity and (fitted_range := intensity.get_matching_range(levels)):
        return _stretch_contrast(values, fitted_range.black, fitted_range.white)
    return _map_full_scale(values)


def _stretch_contrast(values: PixelValues, black: float, white: float) -> NDArray[np.uint8]:
    """Map [black, white] linearly to [0, 255], with clipping. NaN maps to 0."""
    normalized = (values.astype(np.float32).clip(black, white) - black) / (white - black)
    return np.asarray((255 * np.nan_to_num(normalized, copy=False)).round(), np.uint8)


def _map_full_scale(values: PixelValues) -> NDArray[np.uint8]:
    """Map as an image viewer does: the high byte of uint16, or floats from a range that includes [0, 1]."""
    if values.dtype == np.uint16:
        return (values >> 8).astype(np.uint8)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    low, high = min(values.min(), 0), max(values.max(), 1)
    return np.asarray(((values - low) * (255 / (high - low))).round(), np.uint8)
