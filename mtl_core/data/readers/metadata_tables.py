"""Join the tables beside an image directory's subdirectories to its images, as a source of subjects."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mtl_core.data.readers.batch_columns import has_batch_columns
from mtl_core.data.readers.image_directories import TABLE_SUFFIXES
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.tables import read_table
from mtl_core.errors import MtlError
from mtl_core.runtime.text_normalization import parse_split_name
from mtl_core.settings.data import NO_SPLITS, SourceSettings
from mtl_core.settings.loading import validate_settings

_MAX_TABLE_COUNT = 20  # More tables are annotations of single images.


def join_metadata_tables(listing: Listing, encoding: str | None) -> Listing:
    """Set the `metadata` of each entry to its cells in the tables that list its image."""
    tables = list(listing.tables)
    if parse_split_name(listing.source.name):
        with suppress(OSError):
            siblings = sorted(listing.source.parent.iterdir())
            tables += (path for path in siblings if path.suffix.lower() in TABLE_SUFFIXES)
    metadata_by_path: dict[Path, dict[str, str]] = defaultdict(dict)
    for table in sorted(tables, key=lambda table: len(table.parts))[:_MAX_TABLE_COUNT]:
        root = table.parent
        # A table in a directory of its own, as in meta/images.csv, refers to the images of the whole source.
        if root != listing.source.parent and not any(
            entry.path.is_relative_to(root) for entry in listing.entries
        ):
            root = listing.source
        settings = validate_settings(
            SourceSettings,
            {"root": root, "encoding": encoding, "split_column": NO_SPLITS, "skip_unreadable": True},
        )
        try:
            table_listing = read_table(table, settings, strict_splits=False, diagnose=False)
        except MtlError:  # The table lists no images.
            continue
        if has_batch_columns(table_listing.columns):
            continue
        for index, entry in enumerate(table_listing.entries):
            if not entry.error:
                metadata_by_path[entry.path] |= {
                    name: cells[index] for name, cells in table_listing.columns.items()
                }
    if not metadata_by_path:
        return listing
    resolved_source = listing.source.resolve()  # `read_table` resolves the links in its root.
    entries = [
        replace(entry, metadata=metadata_by_path.get(resolved_source / entry.raw_path))
        for entry in listing.entries
    ]
    return replace(listing, entries=entries)
