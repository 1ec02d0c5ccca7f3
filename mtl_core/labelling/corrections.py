"""The label issues of `mtl check`, as a contact sheet and a batch of corrections to fill in."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtl_core.data.dataset import Dataset
from mtl_core.data.readers.listing import SELECTED_BY_CHECK
from mtl_core.data.records import Inventory
from mtl_core.errors import MtlError
from mtl_core.labelling.batch import (
    BatchRow,
    find_batch_columns,
    format_batch,
    format_path_cell,
    resolve_batch_path,
)
from mtl_core.labelling.source_tables import read_headers
from mtl_core.reports.label_issues import DatasetLabelIssue, render_label_issues
from mtl_core.runtime.formatting import format_count
from mtl_core.settings.commands import CheckSettings
from mtl_core.storage.output_files import check_replaceable, open_output_file

_COMMAND = "check"


def resolve_correction_paths(settings: CheckSettings) -> tuple[Path, Path]:
    """Return the paths of the contact sheet and the batch. By default they have the same, unused name."""
    batch_path = resolve_batch_path(settings.out, "suspects", [".csv", ".png"])
    contact_sheet_path = settings.picture or batch_path.with_suffix(".png")
    check_replaceable(contact_sheet_path, _COMMAND)
    if settings.picture and settings.picture.suffix.lower() == ".png" and not settings.out:
        with suppress(MtlError):  # The file of that name may be the user's.
            check_replaceable(contact_sheet_path.with_suffix(".csv"), _COMMAND)
            batch_path = contact_sheet_path.with_suffix(".csv")
    if contact_sheet_path == batch_path:
        raise MtlError(f"--picture and --out are both {batch_path}; expected two files.")
    check_replaceable(batch_path, _COMMAND)
    return contact_sheet_path, batch_path


def write_corrections(
    issues: Sequence[DatasetLabelIssue],
    inventory: Inventory,
    dataset: Dataset,
    settings: CheckSettings,
    paths: tuple[Path, Path],
    notes: list[str],
) -> bool:
    """Write the contact sheet and the batch to `paths`. Return False, with a note, if no batch can work."""
    contact_sheet_path, batch_path = paths
    with open_output_file(contact_sheet_path, _COMMAND) as stream:
        stream.write(render_label_issues(issues, dataset))
    records = [inventory.rows[dataset.inventory_indices[issue.row]] for issue in issues]
    path_cells = [format_path_cell(record.path, batch_path, settings.root) for record in records]
    if None in path_cells:
        notes.append(
            "Wrote no batch of corrections, since a table can't refer to images inside another source. "
            "Unpack or download the data, or pass its location as --root."
        )
        return False
    # A batch is another --data, so it can't override the rows of --val or --test.
    separate_splits = [split for split in ("val", "test") if getattr(settings, split)]
    rows = [
        BatchRow(
            index=dataset.inventory_indices[issue.row],
            tile_number=number,
            path_cell=path_cell or "",
            selected_by=SELECTED_BY_CHECK,
            suggestions={
                task.name: cell for task, cell in zip(dataset.tasks, issue.suggested_cells, strict=True)
            },
        )
        for number, (issue, record, path_cell) in enumerate(zip(issues, records, path_cells, strict=True), 1)
        if record.split not in separate_splits
    ]
    if held_out_count := len(issues) - len(rows):
        notes.append(
            f"Left {format_count(held_out_count, 'suspect')} of --val or --test out of the batch. "
            "Correct those in their own source."
        )
    if rows:
        columns = replace(find_batch_columns(inventory, read_headers(settings), []), copied=[])
        with open_output_file(batch_path, _COMMAND) as stream:
            stream.write(format_batch(inventory, columns, rows))
    return bool(rows)
