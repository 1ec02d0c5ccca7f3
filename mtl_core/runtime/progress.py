"""Log messages and progress bars, on standard error. Without a terminal, a bar is one line at its end."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from mtl_core.runtime.formatting import format_duration
from mtl_core.runtime.terminal import escape_control_characters

# Messages contain users' labels and paths, which must not be parsed as markup.
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def log_info(message: str) -> None:
    _console.print(escape_control_characters(message))


@contextmanager
def suppress_loggers(*logger_names: str) -> Iterator[None]:
    """Set the named loggers to level ERROR within the block."""
    previous_levels = {logger: logger.level for logger in map(logging.getLogger, logger_names)}
    for logger in previous_levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in previous_levels.items():
            logger.setLevel(level)


@contextmanager
def show_progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar with the remaining time, and yield a function that sets the completed count."""
    title_column = TextColumn("{task.description}", markup=False)
    columns = title_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    start_time = time.monotonic()
    with Progress(
        *columns,
        console=_console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        speed_estimate_period=3600,
        disable=not _console.is_terminal,
    ) as display:
        task_id = display.add_task(escape_control_characters(title), total=total)
        yield lambda completed: display.update(task_id, completed=completed)
        completed_count = int(display.tasks[0].completed)
    log_info(f"{title}: {completed_count:,} in {format_duration(time.monotonic() - start_time)}")


def track_progress[T](items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yield `items` under a progress bar. An item counts as completed when the next one is requested."""
    with show_progress_bar(title, total) as set_completed:
        for completed_count, item in enumerate(items, 1):
            yield item
            set_completed(completed_count)
