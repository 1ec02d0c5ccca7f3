"""Support the conventions of Roboflow exports, Hugging Face image directories and CelebA."""

from dataclasses import replace
from pathlib import Path

from mtl_core.data.dataset import SPLITS
from mtl_core.data.readers.image_paths import walk_files
from mtl_core.data.readers.indicator_columns import combine_indicator_columns, parse_booleans
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.table_formats import read_sheets
from mtl_core.errors import MtlError
from mtl_core.runtime.text_normalization import normalize_text, parse_split_name

ROBOFLOW_TASK_NAME = "label"

_ROBOFLOW_TABLE_NAME = "_classes.csv"
_HUGGING_FACE_TABLE_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_CELEBA_ATTRIBUTES_STEM = "list_attr_celeba"
_CELEBA_SPLITS_STEM = "list_eval_partition"


def find_export_tables(directory: Path, encoding: str | None) -> dict[Path, str]:
    """Return the tables of a Roboflow or Hugging Face export, each with the split in its path, or ""."""
    split_by_table = {}
    for file in walk_files(directory):
        if file.name == _ROBOFLOW_TABLE_NAME or _is_hugging_face_table(file, encoding):
            splits = filter(None, map(parse_split_name, file.parent.relative_to(directory).parts))
            split_by_table[file] = next(splits, "")
    return split_by_table


def _is_hugging_face_table(file: Path, encoding: str | None) -> bool:
    if file.name not in _HUGGING_FACE_TABLE_NAMES:
        return False
    try:
        lines = read_sheets(file, encoding)[0].lines
    except MtlError:
        return b"file_name" in file.read_bytes()  # If so, reading the table later reports the error.
    return bool(lines) and any(name.endswith("file_name") for name in lines[0].cells)


def merge_roboflow_classes(listing: Listing) -> Listing:
    """Merge the per-class indicator columns of a Roboflow table into one task. Other tables are unchanged."""
    if listing.source.name != _ROBOFLOW_TABLE_NAME:
        return listing
    class_names = [name for name, cells in listing.columns.items() if parse_booleans(cells)]
    if not class_names:
        return listing
    cells = combine_indicator_columns(listing, class_names)
    if unlabelled_name := next((name for name in class_names if normalize_text(name) == "unlabeled"), None):
        cells = ["" if f'"{unlabelled_name}"' in cell else cell for cell in cells]
    other_columns = {name: column for name, column in listing.columns.items() if name not in class_names}
    return replace(listing, columns=other_columns | {ROBOFLOW_TASK_NAME: cells})


def get_companion_files(table: Path) -> list[Path]:
    """Return the other files that reading `table` may open, whether or not they exist."""
    if table.stem != _CELEBA_ATTRIBUTES_STEM:
        return []
    name = _CELEBA_SPLITS_STEM + table.suffix
    return [table.parent / name, table.parent.parent / "Eval" / name]


def apply_celeba_splits(listing: Listing) -> Listing:
    """Assign CelebA's official splits from its partition file, if there is one.

    They are disjoint by identity, which the attribute table does not record.
    """
    file = next(filter(Path.is_file, get_companion_files(listing.source)), None)
    if file is None:
        return listing
    split_by_code = dict(zip("012", SPLITS, strict=True))
    lines = read_sheets(file, None)[0].lines
    split_by_image = {line.cells[0]: split_by_code.get(line.cells[-1], "") for line in lines}
    entries = [replace(entry, split=split_by_image.get(entry.raw_path, "")) for entry in listing.entries]
    return replace(listing, entries=entries, notes=[*listing.notes, f"Took the splits from {file.name}."])
