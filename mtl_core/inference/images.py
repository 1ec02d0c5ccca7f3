"""Image decoding. Training and serving both use this module, so they see the same pixels."""

import io
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps, JpegImagePlugin, UnidentifiedImageError

from .heic import HEIC_HEADER_SIZE, MISSING_HEIC_DECODER_MESSAGE, is_heic, open_heic
from .intensity import IntensityMapping, map_to_eight_bits
from .levels import IntensityLevels, is_high_bit_depth, measure_levels, read_high_bit_depth_values
from .pixel_limits import MAX_PIXELS, PillowLimitOverride, PixelSemaphore, get_max_concurrent_pixels

type ImageSource = Path | bytes | Image.Image | NDArray[Any]
type ImageSize = int | tuple[int, int]  # a square's edge length, or (height, width)

PREPROCESSING_VERSION = (
    1  # Part of every cache key: increment it when the same file would decode to other pixels.
)
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".gif", ".webp", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"}
)
_PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
# Pillow has no exception type for truncation.
_TRUNCATION_MESSAGES = ("truncated", "end of file", "not enough")

_pixel_semaphore = PixelSemaphore(get_max_concurrent_pixels())
_pillow_limit_override = PillowLimitOverride()
_snapshot_lock = threading.Lock()  # A caller may pass one lazily loaded PIL image to several threads.


class ImageError(ValueError):
    """An image can't be read. The message is only the reason; the caller adds the image's name."""


class BitDepthError(ImageError):
    """A valid image has a bit depth or an intensity range that the model wasn't trained on."""


def get_height_and_width(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def load_pixels(
    source: ImageSource, size: ImageSize, intensity: IntensityMapping | None = None
) -> NDArray[np.uint8]:
    """Decode an image and resize it to (height, width, 3), without preserving its aspect ratio."""
    shape = get_height_and_width(size)
    return np.array(_decode(source, max(shape) * 3 // 2, shape, intensity))


def open_image(
    source: ImageSource, min_size: int | None = None, intensity: IntensityMapping | None = None
) -> Image.Image:
    """Decode to a new RGB image, as a model with this `intensity` mapping sees it.

    Without `intensity`, every bit depth is accepted, and a low-contrast high-bit-depth image is stretched.
    With `min_size`, a large image may be downscaled, but neither dimension below `min_size` pixels.
    """
    return _decode(source, min_size, None, intensity)


def read_levels(source: ImageSource) -> IntensityLevels | None:
    """Measure a high-bit-depth image's levels. For an 8-bit image, read only the header and return None."""
    with open_header(source) as image:
        if not is_high_bit_depth(image):
            return None
        with _pixel_semaphore.acquire(image.width * image.height):
            return measure_levels(read_high_bit_depth_values(image))


@contextmanager
def open_header(source: ImageSource) -> Iterator[Image.Image]:
    """Open an image without decoding it. Any error in the block but `MemoryError` becomes `ImageError`."""
    try:
        if isinstance(source, Image.Image):
            source = _copy_pil_source(source)
        with _pillow_limit_override.apply():
            if isinstance(source, Path | bytes):
                with open_file(source) if isinstance(source, Path) else io.BytesIO(source) as stream:
                    yield _check_pixel_count(_open_stream(stream))
            else:
                yield _check_pixel_count(source if isinstance(source, Image.Image) else _from_array(source))
    except (ImageError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageError(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # The decoders raise many exception types on corrupt input.
        is_truncated = any(message in str(error).lower() for message in _TRUNCATION_MESSAGES)
        detail = " ".join(str(error).split())
        raise ImageError("truncated" if is_truncated else f"damaged or truncated ({detail})") from error


def open_file(path: Path) -> io.BufferedReader:
    """Open a regular file for reading, or raise `ImageError`."""
    try:
        if path.is_file():  # Opening a named pipe would block indefinitely.
            return path.open("rb")
        reason = "not a file" if path.exists() else "no such file"
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
    raise ImageError(reason)


def _open_stream(stream: IO[bytes]) -> Image.Image:
    if not (header := stream.read(HEIC_HEADER_SIZE)):
        raise ImageError("empty file")
    with suppress(UnidentifiedImageError):
        return Image.open(stream, formats=_PILLOW_FORMATS)
    if is_heic(header):
        stream.seek(0)
        try:
            return open_heic(stream)
        except ImportError:
            raise ImageError(MISSING_HEIC_DECODER_MESSAGE) from None
    if any(accepts and accepts(header) for _, accepts in (Image.OPEN[name] for name in _PILLOW_FORMATS)):
        raise ImageError("damaged, truncated, or in a mode that Pillow lacks, such as floating-point colour")
    raise ImageError("not a JPEG, PNG, GIF, WebP, BMP, TIFF, AVIF, HEIC, JPEG 2000 or PNM image")


def _copy_pil_source(image: Image.Image) -> bytes | Image.Image:
    """Return a copy, or the file content if the image is not loaded yet, to decode it like that file."""
    with _snapshot_lock:
        if isinstance(image, ImageFile.ImageFile) and image.tile and image.tell() == 0:
            if image.fp is None or image.fp.closed:
                raise ImageError("its file was closed before it was loaded")
            position = image.fp.tell()
            image.fp.seek(0)
            content = image.fp.read()
            image.fp.seek(position)
            return content
        return _check_pixel_count(image).copy()


def _from_array(array: NDArray[Any]) -> Image.Image:
    if not isinstance(array, np.ndarray):
        raise ImageError(f"it has type {type(array).__name__}; expected Path, bytes, a PIL image or an array")
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim == 2 and array.dtype.kind in "iuf" and array.dtype not in (np.uint8, np.uint16):
        return Image.fromarray(array.astype(np.float32))
    is_grayscale = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    if not is_grayscale and (array.dtype != np.uint8 or array.shape[2:] not in ((3,), (4,))):
        raise ImageError(
            f"the array has dtype {array.dtype} and shape {array.shape}; expected uint8 with shape "
            "(height, width, 3), or a numeric dtype with shape (height, width)"
        )
    return Image.fromarray(array)


def _check_pixel_count(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ImageError(f"{image.width:,} × {image.height:,} pixels, where the limit is 1 to {MAX_PIXELS:,}")
    return image


def _decode(
    source: ImageSource,
    min_size: int | None,
    shape: tuple[int, int] | None,
    intensity: IntensityMapping | None,
) -> Image.Image:
    with open_header(source) as encoded:
        full_pixel_count, draft = encoded.width * encoded.height, None
        if min_size and isinstance(encoded, JpegImagePlugin.JpegImageFile):
            draft = encoded.draft(None, (min_size, min_size))
        # Decoding a progressive JPEG buffers the full resolution, whatever the draft scale.
        pixel_count = full_pixel_count if encoded.info.get("progressive") else encoded.width * encoded.height
        with _pixel_semaphore.acquire(pixel_count), closing(encoded):
            image, orientation = _load_as_eight_bits(encoded, intensity), _read_orientation(encoded)
            # Downscaling rounds the size up. Resizing from the exact, fractional size avoids a shift.
            width, height = draft[1][2:] if draft else image.size
            factor = max(min(image.size) // (2 * min_size), 1) if min_size else 1
            image = image.reduce(factor) if factor > 1 else image
            image = _convert_to_srgb(image, encoded.info.get("icc_profile"))
    if shape:
        size = shape if orientation in _TRANSPOSING_ORIENTATIONS else shape[::-1]
        image = image.resize(size, Image.Resampling.BICUBIC, (0, 0, width / factor, height / factor))
    image.info = {}  # Otherwise decoding the result would apply the orientation and ICC profile again.
    image.getexif()[ExifTags.Base.Orientation] = orientation  # applied last, to the smallest image
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Viewers ignore corrupt EXIF data, on which Pillow raises many types.
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def _load_as_eight_bits(image: Image.Image, intensity: IntensityMapping | None) -> Image.Image:
    """Load the image in mode L, LA, RGB, RGBA or CMYK."""
    if is_high_bit_depth(image):
        values = read_high_bit_depth_values(image)
        levels = measure_levels(values)
        _check_bit_depth(levels, intensity)
        converted = Image.fromarray(map_to_eight_bits(values, levels, intensity))
        if image.mode == "RGBA":
            converted.putalpha(image.getchannel("A"))
        return converted
    image.load()
    _check_bit_depth(None, intensity)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def _check_bit_depth(levels: IntensityLevels | None, intensity: IntensityMapping | None) -> None:
    if intensity and (reason := intensity.get_rejection_reason(levels)):
        raise BitDepthError(reason)


def _convert_to_srgb(image: Image.Image, icc_profile: object) -> Image.Image:
    """Return a new sRGB image, composited over white."""
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if alpha:
        image = image.convert(image.mode[:-1])
    transform = _build_srgb_transform(icc_profile, image.mode) if isinstance(icc_profile, bytes) else None
    image = transform.apply(image) if transform else image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


@lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform, or None if the profile is already sRGB, is corrupt, or is for another mode."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if ImageCms.getProfileDescription(profile).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
