"""The input forms that a model accepts, and the rule for reading files.

A request to a server can contain strings and numbers, but never a `Path`. A `Path` is therefore trusted,
while a string is treated as a path only under the `image_root` with which the model was loaded.
"""

import base64
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from .images import BitDepthError, ImageError, ImageSize, ImageSource, load_pixels
from .intensity import EIGHT_BIT, IntensityMapping

IMAGE_COLUMN = "image"

_DATA_URI_PREFIX = re.compile(rb"\Adata:[^,]{0,200};base64,")
_MAX_PATH_LENGTH = 4096
_MAX_QUOTED_LENGTH = 60
_MAX_PADDING_BYTES = 2**28


def split_images(images: object) -> Iterable[object]:
    """Split a model input into images: a single image, an iterable, or a table's `image` or only column."""
    if isinstance(images, pd.DataFrame | Mapping):
        images = _get_image_column(images)
    if isinstance(images, np.ndarray):
        _check_padding(images)
        is_batch = images.ndim > 0 if _has_text_dtype(images) else images.ndim == 4 or images.shape == (0,)
        is_batch |= images.dtype == np.int64 and images.ndim == 3 and images.shape[2] > 4  # as nested lists
        return images if is_batch else [images]
    if isinstance(images, list) and _is_pixel_list(images):
        return [images]
    if isinstance(images, Iterable) and not isinstance(images, str | bytes | bytearray | memoryview):
        return images
    return [images]


def read_input_pixels(
    image: object, size: ImageSize, image_root: Path | None = None, intensity: IntensityMapping = EIGHT_BIT
) -> NDArray[np.uint8]:
    """Return the (height, width, 3) pixels of one image in any input form.

    A string is a path if it names a file under `image_root`, and base64 otherwise.
    """
    if isinstance(image, Mapping):
        image = _get_image_column(image)
    if isinstance(image, np.ndarray) and _has_text_dtype(image) and image.size == 1:
        image = image.item()
    if isinstance(image, list) and len(image) == 1 and isinstance(image[0], str):
        image = image[0]
    # MLflow's server converts the nested lists of `inputs` and `instances` to int64 arrays.
    if isinstance(image, list) or (isinstance(image, np.ndarray) and image.dtype == np.int64):
        image = _parse_pixel_list(image, intensity)
    if not isinstance(image, str):
        return load_pixels(_to_image_source(image), size, intensity)
    if image_root and (path := _resolve_under_root(image_root, image)):
        return load_pixels(path, size, intensity)
    try:
        return load_pixels(_decode_base64(image.encode()), size, intensity)
    except BitDepthError:
        raise
    except ValueError as error:
        raise ImageError(_describe_invalid_text(image, error, image_root)) from None


def _check_padding(images: NDArray[Any]) -> None:
    """Reject an array of strings that is mostly padding, which MLflow's server builds from some requests."""
    if images.dtype.kind != "U" or images.nbytes <= _MAX_PADDING_BYTES:
        return
    padding_bytes = images.nbytes - np.dtype("U1").itemsize * int(np.char.str_len(images).sum())
    if padding_bytes > _MAX_PADDING_BYTES:
        raise ImageError(
            f"The {images.size:,} strings are padded to the longest with {padding_bytes >> 20:,} MiB; "
            f"the limit is {_MAX_PADDING_BYTES >> 20} MiB. Send dataframe_records instead of inputs or "
            "instances, or in Python a list instead of an array."
        )


def _describe_invalid_text(text: str, error: ValueError, image_root: Path | None) -> str:
    """Return a message that doesn't depend on whether the file exists, so it leaks nothing to a client."""
    cause = f" ({error})" if isinstance(error, ImageError) else ""
    advice = (
        "It names no file under the model's image_root either."
        if image_root
        else "To read a file, pass a pathlib.Path, or load the model with "
        "model_config={'image_root': DIRECTORY}."
    )
    excerpt = text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}..."
    return f"the string {excerpt!r} isn't a base64 image{cause}. {advice} URLs are never fetched"


def _get_image_column(table: pd.DataFrame | Mapping[Any, object]) -> object:
    names = list(table)
    if len(names) == 1:  # Any name is accepted, because Spark names its column `0`.
        return table[names[0]]
    if IMAGE_COLUMN not in names:
        listing = ", ".join(repr(name)[:40] for name in names[:20]) or "none"
        raise ImageError(
            f"The input's columns are: {listing}. Expected a single column, or one named {IMAGE_COLUMN!r}."
        )
    if (count := names.count(IMAGE_COLUMN)) > 1:
        raise ImageError(f"The input has {count} columns named {IMAGE_COLUMN!r}; expected one.")
    return table[IMAGE_COLUMN]


def _is_pixel_list(values: list[Any]) -> bool:
    """Return whether nested lists are one image and not a batch. A third axis up to 4 long is channels."""
    element: object = values
    shape = []
    while isinstance(element, list) and element:
        shape.append(len(element))
        element = element[0]
    return isinstance(element, int | float) and (len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4))


def _parse_pixel_list(rows: list[Any] | NDArray[Any], intensity: IntensityMapping) -> NDArray[Any]:
    """Convert to an array. JSON has no dtypes, so integers up to 255 are uint8 if the model accepts that."""
    with suppress(ValueError, TypeError, OverflowError):  # ragged or not numeric
        values = np.array(rows, np.float32)
        if values.ndim in (2, 3) and values.size:
            fits_uint8 = values.min() >= 0 and values.max() <= 255 and not (values % 1).any()
            if fits_uint8 and (intensity.accepts_eight_bit or values.shape[2:] > (1,)):
                return values.astype(np.uint8)
            if (intensity.fitted_range or values.max() > 255) and values.shape[2:] <= (1,):
                return values
    raise ImageError(
        "pixels in nested lists must be integers from 0 to 255, with shape (height, width, 3) or "
        "(height, width). The image file as a base64 string is smaller, and always accepted"
    )


def _has_text_dtype(array: NDArray[Any]) -> bool:
    """Return whether the elements are strings, as a server wraps them, or objects such as paths."""
    return array.dtype.kind in "OSU"


def _to_image_source(image: object) -> ImageSource:
    if isinstance(image, os.PathLike):
        return Path(image)
    if isinstance(image, bytes | bytearray | memoryview):
        try:
            return _decode_base64(bytes(image))  # `base64.b64encode` returns bytes.
        except ValueError:
            return bytes(image)
    if image is None or image is pd.NA or (isinstance(image, float) and np.isnan(image)):
        raise ImageError(f"the value is {image!r}; expected an image")
    return image  # type: ignore[return-value]  # `load_pixels` rejects other types.


def _decode_base64(encoded: bytes) -> bytes:
    payload = _DATA_URI_PREFIX.sub(b"", encoded.strip()).translate(None, b"\r\n")
    return base64.b64decode(payload, validate=True)


def _resolve_under_root(root: Path, text: str) -> Path | None:
    """Return the file that `text` names, if it is under `root` after resolving symlinks and `..`."""
    if len(text) > _MAX_PATH_LENGTH:
        return None
    try:
        path, resolved_root = root / text, root.resolve()
        # Checked lexically first: on Windows, resolving \\host\share already contacts the host.
        normalized = Path(os.path.normpath(path))
        if not (normalized.is_relative_to(root) or normalized.is_relative_to(resolved_root)):
            return None
        path = path.resolve(strict=True)
        return path if path.is_relative_to(resolved_root) and path.is_file() else None
    except (OSError, ValueError, RuntimeError):  # missing or too long; a null character; a symlink loop
        return None
