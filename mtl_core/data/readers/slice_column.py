"""Resolve the `slice_by` setting to a column, a directory level or a part of the file name."""

from collections.abc import Iterable, Sequence

from mtl_core.data.readers.label_normalization import merge_spellings
from mtl_core.data.readers.listing import Listing
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.data import SourceSettings
from mtl_core.settings.output import SliceSettings


def get_slice_name(settings: SourceSettings) -> str | None:
    return settings.slice_by if isinstance(settings, SliceSettings) else None


def read_slice_cells(
    listings: Sequence[Listing], settings: SourceSettings, task_names: Iterable[str]
) -> list[str]:
    """Return one cell per entry of the concatenated listings, or none if `slice_by` is unset or a task."""
    name = get_slice_name(settings)
    if not name or normalize_name(name) in map(normalize_name, task_names):
        return []
    if not any(listing.find_group_column(name) for listing in listings):
        listing = listings[0]
        choices = format_list(listing.columns | listing.metadata_columns | listing.directory_levels, 30)
        raise MtlError(
            f"--slice-by names {name!r}, but that column or directory level is missing or empty in "
            f"{listing.source}. Choose from: {choices}."
        )
    return merge_spellings(name, [cell for listing in listings for cell in listing.get_group_cells(name)])[0]
