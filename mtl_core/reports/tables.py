"""Score tables, for the terminal, for MLflow descriptions and for reports."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len

from mtl_core.runtime.formatting import format_count, format_percent

if TYPE_CHECKING:  # `mtl --help` imports this module, and must not import NumPy.
    from mtl_core.reports.schema import BlendMember, Stage
    from mtl_core.tasks import Scores

type Table = list[list[str]]  # the header row, then the data rows

_CELL_CHARACTER_WIDTH, _HEADER_CHARACTER_WIDTH = 8.6, 7.2  # pixels


def build_score_tables(scores: Scores, baselines: Mapping[str, Scores] = {}) -> list[Table]:
    """Build one table for each task type, with a row for each task.

    `baselines` maps a column heading to another model's scores, and adds a column of its primary metric.
    """
    tables: dict[tuple[str, ...], Table] = {}
    for task_name, task_scores in scores.items():
        cells = task_scores.format_cells()
        primary_metric = next(iter(cells))
        for heading, baseline in baselines.items():
            cells[heading] = baseline[task_name].format_cells()[primary_metric]
        tables.setdefault(tuple(cells), [["task", *cells]]).append([task_name, *cells.values()])
    return list(tables.values())


def format_score_tables(scores: Scores, baselines: Mapping[str, Scores] = {}) -> list[str]:
    lines = [line for table in build_score_tables(scores, baselines) for line in format_table(table)]
    return [*lines, *(f"  {reason}" for reason in describe_missing_intervals(scores))]


def describe_missing_intervals(scores: Scores) -> list[str]:
    """Return a sentence for each task that lacks an interval, with the reason."""
    return [
        f"{task_name}: {task_scores.no_interval_reason}"
        for task_name, task_scores in scores.items()
        if task_scores.no_interval_reason
    ]


def format_group_suffix(scores: Scores, image_count: int) -> str:
    """Return " in N groups" if a task is scored on all `image_count` images and some are related, else ""."""
    for task_scores in scores.values():
        if task_scores.groups < task_scores.images == image_count:
            return f" in {format_count(task_scores.groups, 'group')}"
    return ""


def build_stage_table(stages: Sequence[Stage], include_tasks: bool = False) -> Table | None:
    """Build a row for each stage that changed the model, with its own gain. Return None if none did."""
    shown = [stage for index, stage in enumerate(stages) if index == 0 or stage.step_gain]
    if len(shown) < 2:
        return None
    task_names = list(shown[0].task_scores) if include_tasks and len(shown[0].task_scores) > 1 else []
    table = [["stage", "mean score", *task_names, "gain", "paired 95% interval", "total gain"]]
    for stage in shown:
        scores = [stage.score, *(stage.task_scores[task] for task in task_names)]
        gain_cells = ["", "", ""]
        if stage.step_gain and stage.gain:
            step, low, high, total = (
                f"{100 * value:+z.1f}".replace("-", "−")
                for value in (stage.step_gain.value, *stage.step_gain.interval, stage.gain.value)
            )
            gain_cells = [step, f"{low} to {high}", total]
        table.append([stage.name, *map(format_percent, scores), *gain_cells])
    return table


def format_parameter_column(name: str, values: Sequence[object]) -> list[str]:
    """Format one setting's values with one precision. None, where a trial lacks it, gives a dash."""
    numbers = [abs(value) for value in values if isinstance(value, float) and value]
    has_small_values = min(numbers, default=1) < 0.01 and not name.startswith("weight.")
    specification = ".1e" if has_small_values else ".2f"
    return [
        "–" if value is None else format(value, specification if isinstance(value, float) else "")
        for value in values
    ]


def build_member_table(members: Sequence[BlendMember]) -> Table:
    """Build a row for each ensemble member, with its normalized weight for each task."""
    totals = {task: sum(member.shares[task] for member in members) for task in members[0].shares}
    table = [["trial", "tail_start", *totals]]
    for member in members:
        weights = (f"{member.shares[task] / total:.0%}" for task, total in totals.items())
        table.append([str(member.trial), str(member.tail_start or "–"), *weights])
    return table


def estimate_min_width(table: Table) -> int:
    """Estimate the width in pixels at which no number wraps in HTML. Long names and headings may wrap."""
    row_names, *columns = zip(*table, strict=True)
    widths = [max(_CELL_CHARACTER_WIDTH * min(_measure_longest_word(row_names), 16), 72)]
    for heading, *cells in columns:
        header_width = _HEADER_CHARACTER_WIDTH * min(_measure_longest_word([heading]), 10)
        widths.append(6 + max(header_width, _CELL_CHARACTER_WIDTH * _measure_longest_word(cells)))
    return round(sum(widths))


def format_table(table: Table) -> list[str]:
    """Format a table as indented lines with left-aligned columns."""
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    padded_rows = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in table
    )
    return [f"  {'   '.join(row)}".rstrip() for row in padded_rows]


def _measure_longest_word(texts: Sequence[str]) -> int:
    return max((cell_len(word) for text in texts for word in text.split()), default=0)
