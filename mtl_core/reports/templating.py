"""The Jinja environment of the HTML reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from mtl_core.reports.abbreviation import abbreviate_names
from mtl_core.reports.confusion_matrix import build_matrix_layouts
from mtl_core.reports.tables import estimate_min_width
from mtl_core.runtime.chart_layout import Chart
from mtl_core.runtime.formatting import (
    format_parameter_name,
    format_parameter_value,
    format_percent,
    format_significant_digits,
)

_recorded_charts = ContextVar[list[Chart]]("recorded_charts")


@contextmanager
def record_charts() -> Iterator[list[Chart]]:
    """Collect the charts that any template renders within the block, including those of task types."""
    token = _recorded_charts.set([])
    try:
        yield _recorded_charts.get()
    finally:
        _recorded_charts.reset(token)


def render_template(template_name: str, /, **context: object) -> str:
    """Render a template to text that is valid UTF-8. An undefined variable or attribute raises."""
    html = _get_environment().get_template(template_name).render(context)
    return html.encode(errors="replace").decode()  # Undecodable file names contain lone surrogates.


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_number": format_significant_digits,
        "format_percent": format_percent,
        "format_parameter_name": format_parameter_name,
        "format_parameter_value": format_parameter_value,
        "format_integer": "{:,}".format,
    }
    environment.globals |= {
        "abbreviate_names": abbreviate_names,
        "build_matrix_layouts": build_matrix_layouts,
        "estimate_min_width": estimate_min_width,
        "record_chart": lambda chart: _recorded_charts.get([]).append(chart),
    }
    return environment
