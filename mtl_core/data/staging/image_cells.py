"""Table cells that contain an image: bytes, a PIL image, or Hugging Face's dict of `bytes` and `path`."""

import io
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile

from mtl_core.data.staging.archive_formats import FORMAT_ERRORS
from mtl_core.errors import MtlError
from mtl_core.inference.images import ImageError, open_header

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_SUFFIX_OVERRIDES = {"JPEG": ".jpg", "JPEG2000": ".jp2", "": ".jpg"}  # by Pillow's format name
_ZIP_MEMBER_URL = re.compile(r"zip://(?P<member>.+?)::(?:file://|local://|(?!.*://))(?P<archive>.+)")
_MAX_OPEN_ZIPS = 64
_MAX_MEMBER_BYTES = 10**9


def is_image_cell(cell: object) -> bool:
    """Return whether `cell` is an image. Bytes are checked, since audio and other files use them too."""
    if isinstance(cell, Image.Image):
        return True
    if isinstance(cell, dict) and cell.keys() >= {"bytes", "path"} and cell["bytes"] is None:
        return bool(cell["path"])
    content = get_image_bytes(cell)
    return content is not None and bool(_detect_format(content))


def get_image_name(cell: object) -> str:
    """Return the file name or path in `cell`, or ""."""
    if isinstance(cell, dict):
        cell = cell.get("path")
    elif isinstance(cell, Image.Image):
        # The directories are specific to this machine, and could be mistaken for subjects or splits.
        return Path(os.fsdecode(getattr(cell, "filename", None) or "")).name
    return cell if isinstance(cell, str) else ""


def get_image_bytes(cell: object) -> bytes | None:
    """Return the encoded image in `cell`, or None if the cell is empty or has only a path."""
    if isinstance(cell, dict):
        cell = cell.get("bytes")
    if isinstance(cell, Image.Image):
        return read_source_bytes(cell) or _encode_losslessly(cell)
    return bytes(cell) if isinstance(cell, bytes | bytearray | memoryview) else None


def load_zipped_images(
    batches: Iterable[dict[str, list[Any]]], image_columns: Sequence[str]
) -> Iterator[dict[str, list[Any]]]:
    """Give bytes to each cell with a path like zip://cats/1.jpg::/photos.zip, as `load_dataset` writes."""
    open_zip = lru_cache(_MAX_OPEN_ZIPS)(zipfile.ZipFile)  # A ZipFile closes when it is collected.

    def load_cell(cell: object) -> object:
        has_only_path = isinstance(cell, dict) and cell.get("bytes") is None
        if not (has_only_path and (match := _ZIP_MEMBER_URL.fullmatch(get_image_name(cell)))):
            return cell
        try:
            archive = open_zip(match["archive"])
            if (size := archive.getinfo(match["member"]).file_size) > _MAX_MEMBER_BYTES:
                raise ValueError(f"it has {size:,} bytes, and the limit is {_MAX_MEMBER_BYTES:,}")
            return {"bytes": archive.read(match["member"]), "path": match["member"]}
        except (*FORMAT_ERRORS, KeyError, OSError, RuntimeError, ValueError) as error:
            raise MtlError(
                f"{match['member']} in {match['archive']} can't be read ({error}). Load the dataset again."
            ) from None

    for batch in batches:
        yield batch | {name: list(map(load_cell, batch[name])) for name in image_columns}


def infer_suffix(content: bytes) -> str:
    """Return the file suffix for an encoded image, or ".jpg" if its format is unknown."""
    image_format = _detect_format(content)
    return _SUFFIX_OVERRIDES.get(image_format, f".{image_format.lower()}")


def read_source_bytes(image: Image.Image) -> bytes | None:
    """Return the file that `image` was opened from, or None if there is none or the image was modified.

    Splits depend on file digests, so this gives a PIL image the same split as its path.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.tell():
        return None
    with suppress(OSError, ValueError):
        if image.tile and image.fp:  # The image has not been decoded yet.
            position = image.fp.tell()
            image.fp.seek(0)
            content = image.fp.read()
            image.fp.seek(position)
            return content
        content = Path(os.fsdecode(image.filename)).read_bytes()
        with open_header(content) as stored_image:
            if image.tile or get_pixel_state(stored_image) == get_pixel_state(image):
                return content
    return None


def get_pixel_state(image: Image.Image) -> tuple[object, ...]:
    """Return the pixels and metadata that determine how `image` renders, or () if it can't be decoded."""
    try:
        metadata = [image.info.get(key) for key in ("exif", "icc_profile", "transparency")]
        return image.tobytes(), image.mode, image.size, image.getpalette(), metadata
    except OSError, ValueError, AssertionError, AttributeError:  # Pillow's errors for a closed file
        return ()


def _encode_losslessly(image: Image.Image) -> bytes:
    """Return `image` as PNG or TIFF. On failure return b"", which is later reported with its row."""
    if not get_pixel_state(image):
        return b""
    stream = io.BytesIO()
    metadata = {"exif": image.getexif(), "icc_profile": image.info.get("icc_profile")}
    try:
        image.save(stream, "PNG" if image.mode in _PNG_MODES else "TIFF", compress_level=1, **metadata)
    except OSError, ValueError, SystemError:
        return b""
    return stream.getvalue()


def _detect_format(content: bytes) -> str:
    try:
        with open_header(content) as image:
            return image.format or ""
    except ImageError:
        return ""
