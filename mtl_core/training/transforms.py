"""Users' own image transforms: seeded, and either cached as views or applied in every epoch."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.features.view import ImageView
from mtl_core.inference.images import open_image
from mtl_core.training.reproducibility import use_host_seed

_RANGE_TOLERANCE = 0.01


class CustomTransform:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self.cache_key = json.dumps(extension.record.to_dict(), sort_keys=True).encode()

    def __reduce__(self) -> tuple[type, tuple[Extension]]:
        return type(self), (self._extension,)

    @cached_property
    def _function(self) -> Any:
        """Created on first use, so that cached views need no user code."""
        return self._extension.create()

    def apply(self, image: Image.Image, size: tuple[int, int], seed: int) -> NDArray[np.uint8]:
        """Transform `image` with the global generators seeded, and resize it to (height, width, 3)."""
        with use_host_seed(seed), self._extension.translate_errors():
            output = self._convert_to_image(self._function(image))
        return np.array(output.convert("RGB").resize(size[::-1], Image.Resampling.BICUBIC))

    def _convert_to_image(self, output: object) -> Image.Image:
        if isinstance(output, Image.Image):
            return output
        pixels = (
            output.permute(1, 2, 0).numpy() if isinstance(output, Tensor) and output.dim() == 3 else output
        )
        if not (isinstance(pixels, np.ndarray) and pixels.ndim == 3 and pixels.shape[2] in (1, 3)):
            shape = list(getattr(output, "shape", ())) or ""
            raise ExtensionError(
                f"{self._extension} returned {type(output).__name__}{shape}; "
                "expected a PIL image, a (3, H, W) tensor or an (H, W, 3) array."
            )
        if pixels.dtype != np.uint8:
            if not -_RANGE_TOLERANCE <= pixels.min() <= pixels.max() <= 1 + _RANGE_TOLERANCE:
                raise ExtensionError(
                    f"{self._extension} returned values from {pixels.min():.3g} to {pixels.max():.3g}; "
                    "expected uint8, or 0 to 1. Remove any Normalize: the model normalizes its input."
                )
            pixels = (pixels.clip(0, 1) * 255).round().astype(np.uint8)
        return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


@dataclass(frozen=True, slots=True, kw_only=True)
class TransformedView(ImageView):
    """One draw of a transform. Its seed follows from its key, so every run can reuse its features."""

    transform: CustomTransform
    draw_index: int

    @property
    @override
    def cache_key(self) -> bytes:
        original_key = ImageView(self.image, intensity=self.intensity).cache_key
        return hashlib.sha256(
            b"%b/%d/%b" % (original_key, self.draw_index, self.transform.cache_key)
        ).digest()[:16]

    @override
    def load_pixels(self, size: Any) -> NDArray[np.uint8]:
        # Not from `cache_key`: a transform whose source alone has changed then draws the same values.
        seed = int(self.image.digest[:8], 16) ^ self.draw_index
        return self.transform.apply(open_for_augmentation(self, size), size, seed)


def open_for_augmentation(view: ImageView, size: tuple[int, int]) -> Image.Image:
    """Decode an image with enough resolution for a crop of it to be resized to `size`."""
    return open_image(view.image.read_bytes(), max(size) * 3 // 2, view.intensity)


def list_transformed_views(
    views: Sequence[ImageView], transform: CustomTransform, draw_count: int
) -> list[ImageView]:
    """Return the first draw of every view, then the second, and so on."""
    return [
        TransformedView(view.image, intensity=view.intensity, transform=transform, draw_index=draw_index)
        for draw_index in range(draw_count)
        for view in views
    ]
