"""Reading images with more than 8 bits per channel, and robust statistics of their values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image, ImageFile

type PixelValues = NDArray[Any]  # (height, width) or (height, width, 3); uint16 or float32

_NODATA_VALUES = (0, 65535, -9999)
_MAX_VALID_MAGNITUDE = 1e30  # Larger values are nodata markers or infinite.
_SAMPLES_PER_AXIS = 96
_SIXTEEN_BIT_COLOR_FORMATS = ("PNG", "TIFF")
# Pillow keeps the high byte of each 16-bit channel. With the opposite byte order, it keeps the low byte.
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}


@dataclass(frozen=True, slots=True)
class IntensityLevels:
    """Quantiles of one high-bit-depth image, excluding hot pixels and nodata.

    The field order is part of the cached fingerprints' layout.
    """

    low: float
    median: float
    high: float
    is_full_scale: bool  # whether it evidently uses 0 to 65,535 or 0 to 1, so a viewer displays it correctly

    @property
    def magnitude(self) -> float:
        """The largest absolute level, which doubles with each bit of depth."""
        return max(abs(self.low), abs(self.high))

    @property
    def spread(self) -> float:
        return self.high - self.low

    @property
    def is_blank(self) -> bool:
        """Whether the image contains only a nodata value."""
        return self.low == self.high and self.low in _NODATA_VALUES


def is_high_bit_depth(image: Image.Image) -> bool:
    """Return whether channels exceed 8 bits. For color, this is detectable only before the image loads."""
    return image.mode.startswith(("I", "F")) or bool(_get_low_byte_tiles(image))


def read_high_bit_depth_values(image: Image.Image) -> PixelValues:
    """Decode at full precision. A 16-bit color image is decoded twice, once for each byte."""
    if isinstance(image, ImageFile.ImageFile) and image.fp and (tiles := _get_low_byte_tiles(image)):
        low_bytes = Image.open(image.fp, formats=_SIXTEEN_BIT_COLOR_FORMATS)
        low_bytes.tile = tiles
        values: PixelValues = np.asarray(low_bytes) | np.asarray(image, np.uint16) << 8
        return values[..., :3]
    is_sixteen_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")
    return np.asarray(image, np.uint16 if is_sixteen_bit else np.float32)


def measure_levels(values: PixelValues) -> IntensityLevels:
    """Estimate the 0.2%, 50% and 99.8% quantiles from 3 × 3 patches on a regular grid."""
    grid = np.atleast_3d(values)
    strides = [slice(None, None, max(length // _SAMPLES_PER_AXIS, 1)) for length in grid.shape[:2]]
    window = min(3, *grid.shape[:2])
    patches = sliding_window_view(grid, (window, window), (0, 1))[*strides].reshape(-1, window**2)
    # Patch medians, which ignore hot pixels, define the inlier range. Every sampled pixel near it counts.
    medians = _drop_invalid(np.sort(patches, axis=1)[:, window**2 // 2])
    if not len(medians):
        return IntensityLevels(0, 0, 0, False)
    low, high = _estimate_inlier_range(medians)
    spread = high - low
    samples = _drop_invalid(patches)
    inliers = samples[(samples >= low - spread) & (samples <= high + spread)]
    low, median, high = np.quantile(inliers, [0.002, 0.5, 0.998], method="nearest").tolist()
    return IntensityLevels(low, median, high, _is_full_scale(values, high - low))


def _drop_invalid(values: PixelValues) -> NDArray[np.float64]:
    return np.asarray(values[abs(values) < _MAX_VALID_MAGNITUDE], np.float64)


def _estimate_inlier_range(values: PixelValues) -> tuple[float, float]:
    """Exclude nodata, which is a conventional value or an extreme, unless nothing else remains (a mask)."""
    data = values[~np.isin(values, _NODATA_VALUES)]
    if not len(data):
        return values.min(), values.max()
    for candidates in (data[(data > data.min()) & (data < data.max())], data, values):
        if len(candidates):
            low, high = np.quantile(candidates, [0.005, 0.995], method="nearest")
            if low < high:
                return low, high
    return values.min(), values.max()


def _is_full_scale(values: PixelValues, spread: float) -> bool:
    if values.dtype == np.uint16:  # It spans more than 14 bits, or is an 8-bit image multiplied by 257.
        return spread > 2**14 or not (values % 257).any()
    return spread > 0.25 and not ((values < 0) | (values > 1)).any()


def _get_low_byte_tiles(image: Image.Image) -> list[Any]:
    """Return Pillow tiles that decode the low bytes of a 16-bit color image; for other images, none."""
    if not isinstance(image, ImageFile.ImageFile) or image.format not in _SIXTEEN_BIT_COLOR_FORMATS:
        return []
    tiles = []
    for tile in image.tile:
        raw_mode, *other_args = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        channels, _, byte_order = str(raw_mode).partition(";")
        if channels not in ("RGB", "RGBA", "RGBX") or byte_order not in _OPPOSITE_BYTE_ORDER:
            return []
        swapped_mode = f"{channels};{_OPPOSITE_BYTE_ORDER[byte_order]}"
        tiles.append(tile._replace(args=(swapped_mode, *other_args) if other_args else swapped_mode))
    return tiles
