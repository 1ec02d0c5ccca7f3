"""The tables of scores by slice, for the terminal and for reports."""

from typing import TYPE_CHECKING

from mtl_core.reports.tables import Table, format_table
from mtl_core.runtime.formatting import truncate_middle

if TYPE_CHECKING:
    from mtl_core.tasks.slices import Slices

_MAX_PRINTED_SLICES = 12
_MAX_PRINTED_VALUE_LENGTH = 40


def build_slice_tables(slices: Slices) -> dict[str, Table]:
    """Build a table for each task, with each slice's primary metric, its interval and its size."""
    tables: dict[str, Table] = {}
    for value, scores in slices.scores.items():
        for task_name, task_scores in scores.items():
            metric, interval, *_, size = task_scores.format_cells().items()
            header, row = zip((slices.column, value), metric, interval, size, strict=True)
            tables.setdefault(task_name, [list(header)]).append(list(row))
    return tables


def format_slice_lines(slices: Slices | None) -> list[str]:
    """Return the lines of a summary. Of many slices, it shows the largest."""
    if slices is None:
        return []
    lines = []
    for task_name, (header, *rows) in build_slice_tables(slices).items():
        by_size = sorted(rows, key=lambda row: -slices.scores[row[0]][task_name].images)
        printed_rows = [
            [truncate_middle(" ".join(row[0].split()), _MAX_PRINTED_VALUE_LENGTH), *row[1:]]
            for row in rows
            if row in by_size[:_MAX_PRINTED_SLICES]
        ]
        lines += [f"{task_name}, by {slices.column}:", *format_table([header, *printed_rows])]
        if hidden_count := len(rows) - len(printed_rows):
            lines.append(f"  and {hidden_count} more, in the report")
    return lines
