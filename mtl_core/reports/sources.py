"""The table that compares a model with its images alone and its table inputs alone."""

from collections.abc import Mapping

from mtl_core.fusion.comparison import BOTH, IMAGES, ONE_IMAGE, TABLE, SourceScores
from mtl_core.reports.tables import Table, format_table
from mtl_core.runtime.formatting import format_percentage_points

SOURCES_NOTE = "A gain is the model's over that row, in points of the task's score: skill for a number."

_DISPLAY_NAMES = {ONE_IMAGE: "one image", IMAGES: "all images", TABLE: "table alone", BOTH: "both"}


def build_source_tables(sources: Mapping[str, SourceScores]) -> list[Table]:
    """Build one table for each primary metric, with a row for each task and variant."""
    names = _DISPLAY_NAMES | ({IMAGES: "images alone"} if BOTH in sources else {})
    tables: dict[str, Table] = {}
    for task_name in next(iter(sources.values())).scores if sources else ():
        for variant, source in sources.items():
            (metric, value), (_, interval), *_ = source.scores[task_name].format_cells().items()
            gain_cells = ["", "", ""]
            if gain := source.gains.get(task_name):
                bounds = " to ".join(map(format_percentage_points, gain.interval))
                gain_cells = [
                    format_percentage_points(gain.value),
                    bounds,
                    "no" if gain.within_noise else "yes",
                ]
            header = ["task", metric, "95% interval", "gain", "paired 95% interval", "significant"]
            tables.setdefault(metric, [header]).append(
                [f"{task_name}: {names[variant]}", value, interval, *gain_cells]
            )
    return list(tables.values())


def format_source_lines(sources: Mapping[str, SourceScores]) -> list[str]:
    """Format the tables for a summary. There are no lines without `sources`."""
    lines = [line for table in build_source_tables(sources) for line in format_table(table)]
    return ["", "What each source adds:", *lines, f"  {SOURCES_NOTE}"] if lines else []
