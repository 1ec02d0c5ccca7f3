"""The table of users' own metrics, for the terminal and the report."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mtl_core.reports.tables import Table, format_table
from mtl_core.tasks.base import format_interval

if TYPE_CHECKING:
    from mtl_core.tasks.custom_metrics import MetricEstimate


def build_metric_table(estimates: Sequence[MetricEstimate], split: str) -> Table:
    """Build a row for each metric and task of `split`. The table is empty if there are none."""
    rows = [
        [item.name, item.task, f"{item.value:.4g}", format_interval(item.interval, "{:.4g}".format)]
        for item in estimates
        if item.split == split
    ]
    return [["metric", "task", "value", "95% interval"], *rows] if rows else []


def format_metric_lines(estimates: Sequence[MetricEstimate], split: str) -> list[str]:
    table = build_metric_table(estimates, split)
    return ["Custom metrics:", *format_table(table)] if table else []
