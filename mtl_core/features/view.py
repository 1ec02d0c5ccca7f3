"""An image with the preprocessing that determines its features."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.images import ImageSize, load_pixels
from mtl_core.inference.intensity import EIGHT_BIT, IntensityMapping


@dataclass(frozen=True, slots=True)
class ImageView:
    """An image, optionally flipped horizontally, and its conversion to 8 bits."""

    image: ImageRef
    flipped: bool = False
    intensity: IntensityMapping = EIGHT_BIT

    @property
    def cache_key(self) -> bytes:
        """The 16-byte key of this view's records in the feature cache."""
        fields: list[object] = [self.image.digest, self.flipped]
        # Without a fitted range, an image is either rejected or has only one conversion.
        if fitted := self.intensity.fitted_range:
            fields += [
                fitted.black,
                fitted.white,
                fitted.min_magnitude,
                fitted.max_magnitude,
                fitted.min_spread,
            ]
        return hashlib.sha256("/".join(map(str, fields)).encode()).digest()[:16]

    def load_pixels(self, size: ImageSize) -> NDArray[np.uint8]:
        """Decode and resize the image to (height, width, 3)."""
        pixels = load_pixels(self.image.read_bytes(), size, self.intensity)
        return pixels[:, ::-1].copy() if self.flipped else pixels
