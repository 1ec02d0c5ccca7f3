"""A run's learning curves as a PNG: the report's epoch charts, rasterized with Pillow.

Every trial renders one, so the image is palette-indexed, which compresses several times faster than RGB.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from PIL import Image, ImageColor, ImageDraw

from mtl_core.reports.charts import build_epoch_charts
from mtl_core.reports.drawing import (
    BLUE,
    GRID_COLOR,
    MUTED_COLOR,
    ORANGE,
    TEXT_COLOR,
    encode_png,
    render_text_mask,
)
from mtl_core.reports.schema import MetricHistory
from mtl_core.runtime.chart_layout import CHART_HEIGHT, CHART_WIDTH, Chart, Series

LEGEND_HEIGHT, TITLE_HEIGHT = 36, 22
PANEL_HEIGHT = TITLE_HEIGHT + CHART_HEIGHT

_MAX_COLUMNS = 5
_SUPERSAMPLING = 2  # Pillow doesn't antialias lines.
_COLOR_BY_STYLE = {
    "grid": GRID_COLOR,
    "text": TEXT_COLOR,
    "muted": MUTED_COLOR,
    "train": ORANGE,
    "val": BLUE,
    "guide": "#aab2bd",
}
_SHADE_COUNT = 8  # palette entries for each color, from white to the full color
_PALETTE = [
    round(255 + (channel - 255) * shade / (_SHADE_COUNT - 1))
    for color in _COLOR_BY_STYLE.values()
    for shade in range(_SHADE_COUNT)
    for channel in ImageColor.getrgb(color)
]
# Lookup tables, indexed by alpha.
_SHADE_BY_ALPHA = [round(alpha * (_SHADE_COUNT - 1) / 255) for alpha in range(256)]
_MASK_BY_ALPHA = [255 if shade else 0 for shade in _SHADE_BY_ALPHA]
_PALETTE_INDICES = {
    style: [style_index * _SHADE_COUNT + shade for shade in _SHADE_BY_ALPHA]
    for style_index, style in enumerate(_COLOR_BY_STYLE)
}


class _Sprite(NamedTuple):
    palette_indices: Image.Image
    mask: Image.Image  # binary, since palette indices can't be alpha-blended


def render_learning_curves(
    history: MetricHistory, task_names: Sequence[str], best_epoch: int, metric_names: Mapping[str, str]
) -> bytes:
    """Render one column of charts for all tasks together and one for each task, with the loss on top.

    `metric_names` maps the key of each metric to plot to its display name.
    """
    columns = build_epoch_charts(history, task_names, best_epoch, metric_names)
    if len(columns) == 1:  # A single task's charts form a row.
        columns = [[chart] for chart in columns[0]]
    band_count = max(math.ceil(len(columns) / _MAX_COLUMNS), 1)  # Further columns wrap into a new band.
    columns_per_band = max(math.ceil(len(columns) / band_count), 2)
    rows_per_band = max(map(len, columns), default=0)

    height = LEGEND_HEIGHT + band_count * rows_per_band * PANEL_HEIGHT
    canvas = Image.new("L", (columns_per_band * CHART_WIDTH, height))
    _draw_text(canvas, 14, 18, "training", "train", 12)
    _draw_text(canvas, 80, 18, "validation", "val", 12)
    _draw_text(canvas, 160, 18, f"The line marks the best epoch, {best_epoch}", "muted", 12)
    for index, charts in enumerate(columns):
        band, column = divmod(index, columns_per_band)
        for row, chart in enumerate(charts, band * rows_per_band):
            canvas.paste(_render_panel(chart), (column * CHART_WIDTH, LEGEND_HEIGHT + row * PANEL_HEIGHT))
    canvas.putpalette(_PALETTE)
    return encode_png(canvas)


def _render_panel(chart: Chart) -> Image.Image:
    panel = Image.new("L", (CHART_WIDTH, PANEL_HEIGHT))
    _draw_text(panel, 14, TITLE_HEIGHT / 2, chart.title, "text", 14)
    draw = ImageDraw.Draw(panel)
    for left, y, right, _ in chart.get_gridlines():
        draw.line((left, TITLE_HEIGHT + y, right, TITLE_HEIGHT + y), _PALETTE_INDICES["grid"][-1])
    for x, y, text, anchor in chart.get_text_labels():
        _draw_text(panel, x, TITLE_HEIGHT + y, text, "muted", 11, alignment=1 if anchor == "end" else 0.5)
    for series in chart.series:
        if series.style == "guide":  # A vertical line needs no antialiasing.
            vertices = [(x, TITLE_HEIGHT + y) for x, y in chart.get_polyline(series)]
            draw.line(vertices, _PALETTE_INDICES["guide"][-1])
        elif series.points:
            sprite = _build_sprite(_render_series_alpha(chart, series), series.style)
            panel.paste(sprite.palette_indices, (0, TITLE_HEIGHT), sprite.mask)
    return panel


def _render_series_alpha(chart: Chart, series: Series) -> Image.Image:
    scale = _SUPERSAMPLING
    alpha = Image.new("L", (CHART_WIDTH * scale, CHART_HEIGHT * scale))
    draw = ImageDraw.Draw(alpha)
    draw.line([(x * scale, y * scale) for x, y in chart.get_polyline(series)], 255, width=2 * scale)
    for x, y, radius, _ in chart.get_markers(series):
        draw.circle((x * scale, y * scale), radius * scale, 255)
    return alpha.reduce(scale)


def _draw_text(
    canvas: Image.Image, x: float, y: float, text: str, style: str, font_size: int, alignment: float = 0
) -> None:
    palette_indices, mask = _render_text_sprite(text, style, font_size)
    canvas.paste(palette_indices, (round(x - alignment * mask.width), round(y - mask.height / 2)), mask)


@lru_cache(maxsize=1024)
def _render_text_sprite(text: str, style: str, font_size: int) -> _Sprite:
    return _build_sprite(render_text_mask(text, font_size, CHART_WIDTH - 20), style)


def _build_sprite(alpha: Image.Image, style: str) -> _Sprite:
    return _Sprite(alpha.point(_PALETTE_INDICES[style]), alpha.point(_MASK_BY_ALPHA))
