"""Backend-independent chart layout. Reports render it as SVG, and learning curves as PNG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

CHART_WIDTH, CHART_HEIGHT = 330, 212
_PLOT_RIGHT, _PLOT_TOP, _PLOT_BOTTOM = 316, 12, 172
_DIGIT_WIDTH = 7.7  # pixels, in the widest of the common fonts

type DataPoint = tuple[float, float, str]  # x, y and tooltip


class TextLabel(NamedTuple):
    x: float
    y: float  # of the text's vertical center
    text: str
    anchor: Literal["middle", "end"]  # as SVG's text-anchor


class Marker(NamedTuple):
    x: float
    y: float
    radius: float
    tooltip: str


@dataclass(frozen=True)
class Axis:
    ticks: Sequence[tuple[float, str]]
    low: float
    high: float
    is_logarithmic: bool = False
    categories: Sequence[str] = ()  # of a categorical axis, unabbreviated

    def normalize(self, value: float) -> float:
        """Map `low` to 0 and `high` to 1."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Series:
    style: str  # a CSS class of the report
    points: Sequence[DataPoint]  # Only points with a tooltip get a marker.
    line: bool = False  # whether to connect the points
    radii: Sequence[float] = ()  # one for each point, overriding the style's marker radius
    intervals: Sequence[tuple[float, float] | None] = ()  # one for each point, drawn as error bars
    name: str = ""  # for a legend and a CSV, where it defaults to the style

    def get_intervals(self) -> Sequence[tuple[float, float] | None]:
        return self.intervals or [None] * len(self.points)


@dataclass(frozen=True)
class Chart:
    """A titled plot. Its methods return pixel coordinates, with the origin at the top left."""

    title: str
    x_label: str
    x_axis: Axis
    y_axis: Axis
    series: Sequence[Series]
    has_legend: bool = False  # of its own, as opposed to one that a section's charts share

    pixel_size = CHART_WIDTH, CHART_HEIGHT

    def get_gridlines(self) -> list[tuple[float, float, float, float]]:
        """Return (x1, y1, x2, y2) of a horizontal line at each y tick."""
        heights = (self._project_y(tick) for tick, _ in self.y_axis.ticks)
        return [(self._plot_left, y, _PLOT_RIGHT, y) for y in heights]

    def get_text_labels(self) -> list[TextLabel]:
        """Return the y tick labels, the x tick labels and the x axis label, in that order."""
        left = self._plot_left
        return [
            *(TextLabel(left - 6, self._project_y(tick), text, "end") for tick, text in self.y_axis.ticks),
            *self._iter_x_tick_labels(),
            TextLabel((left + _PLOT_RIGHT) / 2, _PLOT_BOTTOM + 30, self.x_label, "middle"),
        ]

    def get_polyline(self, series: Series) -> list[tuple[float, float]]:
        """Return the vertices of the line through `series`, or none if it has no line."""
        return [(self._project_x(x), self._project_y(y)) for x, y, _ in series.points] if series.line else []

    def get_error_bars(self, series: Series) -> list[tuple[float, float, float]]:
        """Return (x, y of the lower bound, y of the upper bound) for each point that has an interval."""
        return [
            (self._project_x(x), self._project_y(interval[0]), self._project_y(interval[1]))
            for (x, _, _), interval in zip(series.points, series.get_intervals(), strict=True)
            if interval
        ]

    def get_legend(self) -> list[Series]:
        """Return the series that a legend names, or none unless it tells at least two apart."""
        named = [series for series in self.series if series.name and series.points]
        return named if len(named) > 1 else []

    def get_markers(self, series: Series) -> list[Marker]:
        default_radius = 6 if series.style == "best" else 3 if series.line else 4
        radii = series.radii or [default_radius] * len(series.points)
        return [
            Marker(self._project_x(x), self._project_y(y), radius, tooltip)
            for (x, y, tooltip), radius in zip(series.points, radii, strict=True)
            if tooltip
        ]

    @cached_property
    def _plot_left(self) -> int:
        """The left edge of the plot area, which leaves a margin for the longest y tick label."""
        return round(12 + _DIGIT_WIDTH * max([5, *(len(text) for _, text in self.y_axis.ticks)]))

    def _iter_x_tick_labels(self) -> Iterator[TextLabel]:
        """Yield the labels that neither overlap the previous one nor overflow the chart."""
        min_left = 0.0
        for tick, text in self.x_axis.ticks:
            x, half_width = self._project_x(tick), _DIGIT_WIDTH * len(text) / 2
            if min_left <= x - half_width and x + half_width <= CHART_WIDTH:
                min_left = x + half_width + 2
                yield TextLabel(x, _PLOT_BOTTOM + 12, text, "middle")

    def _project_x(self, value: float) -> float:
        left = self._plot_left
        return round(left + 6 + (_PLOT_RIGHT - left - 12) * self.x_axis.normalize(value), 1)

    def _project_y(self, value: float) -> float:
        return round(_PLOT_BOTTOM - (_PLOT_BOTTOM - _PLOT_TOP) * self.y_axis.normalize(value), 1)


def compute_ticks(low: float, high: float, interval_count: int = 4) -> list[float]:
    """Compute round ticks that cover [low, high] in about `interval_count` intervals."""
    if high - low < 1e-6 * max(1, abs(high)):
        low, high = (0, 0.01) if abs(high) < 1e-6 else (low - 0.02 * abs(low), high)
    magnitude = 10.0 ** math.floor(math.log10((high - low) / interval_count))
    candidate_steps = (magnitude * mantissa for mantissa in (1, 2, 5, 10))
    step = next(step for step in candidate_steps if step * interval_count * 1.2 >= high - low)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def build_linear_axis(values: Sequence[float], format_tick: Callable[[float], str] = "{:.4g}".format) -> Axis:
    ticks = compute_ticks(min(values), max(values))
    return Axis([(tick, format_tick(tick)) for tick in ticks], ticks[0], ticks[-1])


def build_percent_axis(values: Sequence[float]) -> Axis:
    return build_linear_axis(values, lambda tick: f"{100 * tick:.4g}%")


def build_integer_axis(low: int, high: int) -> Axis:
    ticks = range(low, high + 1, max(1, math.ceil((high - low) / 7)))
    return Axis([(tick, str(tick)) for tick in ticks], low - 0.25, high + 0.25)


def build_log_axis(values: Sequence[float]) -> Axis:
    low, high = min(values) / 1.1, max(values) * 1.1
    mantissas = (1, 2, 5) if high / low < 50 else (1, 3) if high / low < 500 else (1,)
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    candidates = (mantissa * 10.0**exponent for exponent in exponents for mantissa in mantissas)
    ticks = [(tick, f"{tick:.3g}") for tick in candidates if low <= tick <= high]
    return Axis(ticks, low, high, is_logarithmic=True)


def build_categorical_axis(labels: Sequence[str], categories: Sequence[str] = ()) -> Axis:
    """Build an axis on which each category's coordinate is its index. `labels` may abbreviate them."""
    return Axis(list(enumerate(labels)), -0.5, len(labels) - 0.5, categories=categories or labels)
