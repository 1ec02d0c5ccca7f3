"""Read a data location into a listing, whether it is a table, an image directory or a dataset export."""

from dataclasses import replace
from pathlib import Path

from mtl_core.data.readers.batch_columns import apply_batch_columns
from mtl_core.data.readers.column_roles import TASK_CANDIDATE_ROLES, infer_column_role
from mtl_core.data.readers.dataset_exports import find_export_tables
from mtl_core.data.readers.image_directories import read_image_directory
from mtl_core.data.readers.listing import Listing, concatenate_listings
from mtl_core.data.readers.metadata_tables import join_metadata_tables
from mtl_core.data.readers.side_labels import apply_side_labels
from mtl_core.data.readers.side_splits import apply_side_splits
from mtl_core.data.readers.side_tables import read_side_tables
from mtl_core.data.readers.tables import read_table
from mtl_core.data.readers.task_specs import format_task_specs, parse_task_spec
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.settings.data import NO_SPLITS, SourceSettings


def validate_location(location: Path | str | None, option: str, settings: SourceSettings) -> Path:
    """Return the value of `option` as a path, after checking that it and `--root` exist.

    URLs must already have been staged.
    """
    if location is None:
        raise MtlError("No data is given. Pass --data with a table or a directory of images.")
    path = Path(location)
    try:
        if settings.root and not Path(settings.root).is_dir():
            raise MtlError(f"--root {settings.root} is not a directory. Pass the directory of the images.")
        if not path.exists():
            raise MtlError(f"{option} {path} does not exist. Pass a table or a directory of images.")
    except OSError as error:
        raise MtlError(f"{error.filename} can't be read: {error.strerror}. Check the path.") from None
    return path


def read_location(path: Path, settings: SourceSettings, *, strict_splits: bool = False) -> Listing:
    """Read a table, an export with a table per split, or an image directory.

    With `strict_splits`, a column that may or may not hold splits is an error; otherwise it is ignored.
    """
    if not path.is_dir():
        return apply_batch_columns(read_table(path, settings, strict_splits=strict_splits))
    split_by_table = find_export_tables(path, settings.encoding)
    if not split_by_table:
        return _read_directory(path, settings)
    listings = []
    table_settings = settings.model_copy(update={"root": None})
    for table, split in sorted(split_by_table.items(), key=lambda item: item[1] != "train"):
        listing = apply_batch_columns(read_table(table, table_settings, strict_splits=strict_splits))
        listings.append(listing.assign_split(split) if split else listing)
    table_listing = concatenate_listings(listings, path)
    note = f"Took the labels from {format_list(table.relative_to(path) for table in split_by_table)}."
    table_listing = replace(table_listing, notes=[note, *table_listing.notes])
    try:
        directory_listing = _read_directory(path, settings)
    except MtlError:  # Most exports have no label directories.
        return table_listing
    return _select_label_source(table_listing, directory_listing, settings)


def apply_side_files(
    listing: Listing, settings: SourceSettings, *, read_splits: bool, strict: bool
) -> Listing:
    """Apply the files near `listing` that describe its images: their splits, and a directory's labels.

    With `strict`, a file with several readings is an error; otherwise it is ignored.
    """
    read_splits = read_splits and settings.split_column != NO_SPLITS and not listing.get_splits()
    if not (read_splits or listing.is_image_directory) or any(
        entry.augmented_from for entry in listing.entries
    ):
        return listing
    tables, entry_images = read_side_tables(listing, settings.encoding, settings.exclude)
    if read_splits and tables:
        listing = apply_side_splits(listing, tables, entry_images, settings.split_column, strict=strict)
    if listing.is_image_directory and (strict or settings.tasks):
        listing = apply_side_labels(listing, tables, entry_images, settings.tasks)
    return listing


def _read_directory(path: Path, settings: SourceSettings) -> Listing:
    listing = join_metadata_tables(read_image_directory(path, exclude=settings.exclude), settings.encoding)
    return listing.assign_split("") if settings.split_column == NO_SPLITS else listing


def _select_label_source(
    table_listing: Listing, directory_listing: Listing, settings: SourceSettings
) -> Listing:
    """Choose between an export's tables and its directory names, either of which may hold the labels."""
    specs = [parse_task_spec(text, table_listing.columns) for text in settings.tasks]
    labels_by_level = {
        name: labels
        for name, cells in directory_listing.columns.items()
        if len(labels := set(cells) - {""}) > 1
    }
    if not labels_by_level or any(
        spec.indicator_columns or table_listing.find_column(spec.name) for spec in specs
    ):
        return table_listing
    labels_by_column = {
        name: set(cells) - {""}
        for name, cells in table_listing.columns.items()
        if infer_column_role(cells) in TASK_CANDIDATE_ROLES
    }
    if specs or not labels_by_column:
        return directory_listing
    if all(labels in labels_by_column.values() for labels in labels_by_level.values()):
        return table_listing
    raise AmbiguousDataError(
        f"{table_listing.source} has labels both in its tables and in its directory names.",
        "tasks",
        {
            format_task_specs(labels_by_column): "to use the table columns",
            format_task_specs(labels_by_level): "to use the directory names",
        },
    )
