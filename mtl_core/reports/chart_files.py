"""A report's charts as files: a standalone SVG, and a CSV of its data."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from mtl_core.data.spreadsheet import write_csv
from mtl_core.reports.templating import render_template
from mtl_core.runtime.chart_layout import Chart

_MAX_STEM_LENGTH = 60
_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def build_chart_files(charts: Sequence[Chart]) -> dict[str, str]:
    """Return the files' content by name. A name comes from the chart's title, and is safe in any store."""
    files, stem_counts = {}, Counter[str]()
    for chart in charts:
        stem = "-".join(re.findall(r"[a-z0-9]+", chart.title.lower()))[:_MAX_STEM_LENGTH] or "chart"
        stem_counts[stem] += 1
        if stem_counts[stem] > 1:
            stem += f"_{stem_counts[stem]}"
        files[f"{stem}.svg"] = _INVALID_XML_CHARACTER.sub("\ufffd", render_template("chart.svg", chart=chart))
        stream = io.StringIO()
        write_csv(stream, ["series", chart.x_label, chart.title, "low", "high", "note"], _iter_rows(chart))
        files[f"{stem}.csv"] = stream.getvalue()
    return files


def _iter_rows(chart: Chart) -> Iterator[list[object]]:
    """Yield a row for each point. A guide, such as a diagonal, isn't data."""
    categories = chart.x_axis.categories
    for series in chart.series:
        if series.style != "guide":
            for (x, y, tooltip), interval in zip(series.points, series.get_intervals(), strict=True):
                x_value = categories[round(x)] if categories else x
                note = tooltip.replace("\n", ", ")
                yield [series.name or series.style, x_value, y, *(interval or (None, None)), note]
