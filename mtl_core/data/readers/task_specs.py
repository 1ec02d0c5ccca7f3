"""Parse and format the items of `--tasks`: `dx`, `age:number`, or `findings=spots+holes:set`."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass

from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.tasks import TASK_TYPE_NAMES


@dataclass(frozen=True)
class TaskSpec:
    """One item of `--tasks`, of the form `name[=indicator_columns][:task_type]`."""

    name: str
    task_type: str = ""  # the name of a task type, or "" to infer it from the cells
    indicator_columns: str = ""  # the binary columns that form the task, as `a+b+c` or `a..c`

    def __str__(self) -> str:
        columns_suffix = f"={self.indicator_columns}" if self.indicator_columns else ""
        type_suffix = f":{self.task_type}" if self.task_type else ""
        return self.name + columns_suffix + type_suffix


def parse_task_spec(text: str, column_names: Iterable[str]) -> TaskSpec:
    """Parse one item of `--tasks`. A name in `column_names` is never split, even at a `:` or `=`."""
    normalized_names = set(map(normalize_name, column_names))
    definition, _, task_type = text.rpartition(":")
    if (
        normalize_name(text) in normalized_names
        or not definition
        or normalize_text(task_type) not in TASK_TYPE_NAMES
    ):
        definition, task_type = text, ""
    name, _, indicator_columns = definition.partition("=")
    if normalize_name(definition) in normalized_names or not (name and indicator_columns):
        name, indicator_columns = definition, ""
    return TaskSpec(name.strip(), normalize_text(task_type), indicator_columns.strip())


def format_task_specs(specs: Iterable[object]) -> str:
    """Format task specs or names as the value of `--tasks`, which is one CSV record."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(specs)
    return buffer.getvalue()
