"""The table of per-image predictions and targets, which runs store as `answers.csv`."""

import io
import json
from collections.abc import Sequence

import pandas as pd

from mtl_core.data.spreadsheet import write_csv
from mtl_core.inference.task import Indices, make_unique_name
from mtl_core.reports.schema import Report
from mtl_core.tasks import get_task_type


def build_prediction_table(report: Report) -> pd.DataFrame:
    """Build a row for each image of the report's split, sorted by path.

    The columns are `path`, `split`, the model's output columns, `<task>_true` and `<task>_correct` for each
    task, and `sha256`.
    """
    split = report.split if report.outputs_by_split else next(iter(report.logits))
    table = _build_split_table(report, split, probabilities=False)
    return table.sort_values(table.columns[0], ignore_index=True)


def build_out_of_fold_table(report: Report, folds: Sequence[Indices]) -> pd.DataFrame:
    """Build a row for each original image, predicted by networks that didn't train on it, sorted by path.

    The columns are those of `build_prediction_table`, with every label's probability, and `fold`. A test
    image has no fold, and the final model's prediction.
    """
    dataset = report.dataset
    fold_by_row = {row: index for index, fold in enumerate(folds) for row in fold.tolist()}
    tables = []
    for split in report.logits:
        table = _build_split_table(report, split, probabilities=True)
        fold_indices = [fold_by_row.get(row) for row in dataset.get_split_rows(split).tolist()]
        table.insert(2, _make_column_name_unique("fold", table), pd.Series(fold_indices, dtype="Int64"))
        tables.append(table)
    return pd.concat(tables).sort_values(tables[0].columns[0], ignore_index=True)


def _build_split_table(report: Report, split: str, probabilities: bool) -> pd.DataFrame:
    dataset, tasks = report.dataset, report.decoder.tasks
    rows = dataset.get_split_rows(split)
    outputs_by_task = {labeled.task.name: labeled for labeled in report.outputs_by_split.get(split, [])}
    table: pd.DataFrame = report.decoder.decode(report.logits[split], probabilities=probabilities)

    for task, cells in zip(tasks, dataset.cells, strict=True):
        is_correct = pd.Series(index=table.index, dtype="boolean")
        if labeled := outputs_by_task.get(task.name):
            is_correct.iloc[labeled.rows] = labeled.task_type.compute_error_severity(labeled) == 0
        targets = [get_task_type(task).parse_cell(cells[row]) if cells[row] else None for row in rows]
        table[_make_column_name_unique(f"{task.name}_true", table)] = pd.Series(targets)
        table[_make_column_name_unique(f"{task.name}_correct", table)] = is_correct

    images = [dataset.images[row] for row in rows]
    table.insert(0, _make_column_name_unique("split", table), split)
    # pandas' string dtype can't hold a file name that isn't valid Unicode.
    table.insert(
        0, make_unique_name("path", tasks), pd.Series([image.name for image in images], dtype=object)
    )
    table[_make_column_name_unique("sha256", table)] = [image.digest for image in images]
    return table


def serialize_prediction_table(table: pd.DataFrame, report: Report) -> str:
    """Serialize the prediction table for the tracking store, with lists and mappings as JSON.

    A report without a gallery must not reveal file names, so the path column is then dropped.
    """
    if not report.include_gallery:
        table = table.drop(columns=make_unique_name("path", report.decoder.tasks))
    rows = (list(map(_serialize_cell, row)) for row in table.itertuples(index=False, name=None))
    buffer = io.StringIO()
    write_csv(buffer, list(table.columns), rows)
    return buffer.getvalue()


def _make_column_name_unique(name: str, table: pd.DataFrame) -> str:
    """Append underscores as needed: tasks `a` and `a_true` would both have a column `a_true`."""
    while name in table:
        name += "_"
    return name


def _serialize_cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return None if value is pd.NA else value
