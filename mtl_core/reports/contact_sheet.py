"""A contact sheet: a PNG grid of numbered, captioned thumbnails."""

import math
from collections.abc import Sequence

from PIL import Image

from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.drawing import MUTED_COLOR, draw_text, encode_png, load_square_thumbnails

MAX_TILES = 240

_COLUMN_COUNT = 6
_THUMBNAIL_SIZE, _MARGIN, _HEADER_HEIGHT, _LINE_HEIGHT = 190, 14, 46, 17  # in pixels
_TILE_WIDTH = _THUMBNAIL_SIZE + _MARGIN

type Caption = Sequence[tuple[str, str]]  # the text and the color of each line


def render_contact_sheet(
    title: str, images: Sequence[ImageRef], captions: Sequence[Caption], intensity: IntensityMapping
) -> bytes:
    """Render the first `MAX_TILES` of `images`. Each has its number, from 1, and its file name."""
    if len(images) > MAX_TILES:
        title = f"{title} (the first {MAX_TILES} of {len(images):,})"
    images, captions = images[:MAX_TILES], captions[:MAX_TILES]
    tile_height = _THUMBNAIL_SIZE + 20 + _LINE_HEIGHT * (1 + max(map(len, captions), default=0))
    height = _HEADER_HEIGHT + math.ceil(len(images) / _COLUMN_COUNT) * tile_height
    canvas = Image.new("RGB", (_COLUMN_COUNT * _TILE_WIDTH + _MARGIN, height), "white")
    draw_text(canvas, (_MARGIN, _HEADER_HEIGHT / 2), title, font_size=16)

    thumbnails = load_square_thumbnails(images, _THUMBNAIL_SIZE, intensity)
    file_names = [image.short_name.rpartition("/")[2] for image in images]
    abbreviations = abbreviate_names(file_names, 22)
    for index, (thumbnail, file_name, caption) in enumerate(
        zip(thumbnails, file_names, captions, strict=True)
    ):
        row, column = divmod(index, _COLUMN_COUNT)
        left, top = _MARGIN + column * _TILE_WIDTH, _HEADER_HEIGHT + row * tile_height
        canvas.paste(thumbnail, (left, top))
        lines = [(f"{index + 1}. {abbreviations[file_name]}", MUTED_COLOR), *caption]
        for line_index, (text, color) in enumerate(lines):
            y = top + _THUMBNAIL_SIZE + 13 + _LINE_HEIGHT * line_index
            draw_text(canvas, (left, y), text, color=color, max_width=_THUMBNAIL_SIZE)
    return encode_png(canvas)
