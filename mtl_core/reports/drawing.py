"""Text, thumbnails and PNG encoding with Pillow. A plotting library would cost more time than a trial."""

import io
import math
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import StoreError
from mtl_core.inference.images import ImageError, open_image
from mtl_core.inference.intensity import IntensityMapping

TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1c2430", "#66707e", "#e6e9ee"
BLUE, ORANGE = "#2166c4", "#d9730d"

_SYSTEM_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf")  # Linux, macOS, Windows
_NONCHARACTER = "\uffff"  # Every font renders it as its missing-glyph box.
_MAX_TEXT_LENGTH = 200


def draw_text(
    canvas: Image.Image,
    position: tuple[float, float],
    text: str,
    *,
    color: str = TEXT_COLOR,
    font_size: int = 12,
    alignment: float = 0,
    max_width: int = 1000,
) -> None:
    """Draw one line, vertically centered on `position`. `alignment` runs from 0 (left) to 1 (right)."""
    mask = render_text_mask(text, font_size, max_width)
    x, y = position
    canvas.paste(color, (round(x - alignment * mask.width), round(y - mask.height / 2)), mask)


@lru_cache(maxsize=1024)
def render_text_mask(text: str, font_size: int, max_width: int) -> Image.Image:
    """Render one line, truncated to `max_width` pixels, as an alpha mask. It is cached: don't mutate it."""
    font = _load_font(font_size)
    text = unicodedata.normalize("NFC", " ".join(text[:_MAX_TEXT_LENGTH].split()))
    text = "".join(map(_replace_missing_glyph, text))
    while len(text) > 1 and font.getlength(text) > max_width:
        text = text[:-2] + "…"
    mask = Image.new("L", (math.ceil(font.getlength(text)) + 1, font_size * 3 // 2))
    ImageDraw.Draw(mask).text((0, mask.height / 2), text, fill=255, font=font, anchor="lm")
    return mask


def load_thumbnails(sources: Sequence[ImageRef], size: int, intensity: IntensityMapping) -> list[Image.Image]:
    """Load each image with its longer edge scaled to `size` pixels.

    An unreadable image becomes a placeholder, so that a file deleted after scoring doesn't fail the run.
    """

    def load_thumbnail(source: ImageRef) -> Image.Image:
        try:
            image = open_image(source.read_bytes(), size, intensity)
        except ImageError, StoreError:
            image = Image.new("RGB", (size, size), GRID_COLOR)
            draw_text(image, (size / 2, size / 2), "can't be read", color=MUTED_COLOR, alignment=0.5)
        width, height = (max(1, length * size // max(image.size)) for length in image.size)
        return image.resize((width, height), reducing_gap=2)

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(load_thumbnail, sources))


def load_square_thumbnails(
    sources: Sequence[ImageRef], size: int, intensity: IntensityMapping
) -> list[Image.Image]:
    """Load thumbnails, each centered on a white square of `size` pixels."""
    squares = []
    for thumbnail in load_thumbnails(sources, size, intensity):
        square = Image.new("RGB", (size, size), "white")
        square.paste(thumbnail, ((size - thumbnail.width) // 2, (size - thumbnail.height) // 2))
        squares.append(square)
    return squares


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


@lru_cache(maxsize=1024)
def _replace_missing_glyph(character: str) -> str:
    """Return `character` if the font has it, else its unaccented form or its escape sequence."""
    if character.isascii() or _render_glyph(character) != _render_glyph(_NONCHARACTER):
        return character
    unaccented = unicodedata.normalize("NFKD", character).encode("ascii", "ignore").decode()
    return unaccented or character.encode("unicode_escape").decode()


def _render_glyph(character: str) -> bytes:
    return bytes(_load_font(12).getmask(character))


@lru_cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a system font if there is one, since Pillow's default font covers little beyond ASCII."""
    for name in _SYSTEM_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)
