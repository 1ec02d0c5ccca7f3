"""The reserved columns of a batch from `mtl select` or `mtl check`. They are never tasks or subjects."""

import re
from collections.abc import Iterable
from dataclasses import replace

from mtl_core.data.readers.listing import SELECTED_AT_RANDOM, SELECTED_BY_CHECK, Listing
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text

SELECTED_BY_COLUMN = "mtl_selected_by"
TILE_COLUMN = "mtl_tile"  # the image's number on the contact sheet
SUGGESTION_PREFIX = "mtl_suggested_"  # followed by a task's name
CURRENT_LABEL_PREFIX = "mtl_current_"  # likewise
IMAGE_URL_KEY = "mtl_image"  # of a Label Studio task
# For a source without a header: its generated column for each task, as `species=level2|class=level1`.
SOURCE_COLUMNS_COLUMN = "mtl_source_columns"

SELECTED_BY_MARGIN, SELECTED_BY_DIVERSITY = "margin", "diversity"

_SELECTION_METHODS = (SELECTED_BY_MARGIN, SELECTED_BY_DIVERSITY, SELECTED_AT_RANDOM, SELECTED_BY_CHECK)
_RESERVED_NAME_PATTERN = re.compile(r"mtl(selectedby|tile|image|sourcecolumns|(suggested|current).+)")


def has_batch_columns(names: Iterable[str]) -> bool:
    """Return whether any of a table's column `names` is reserved for a batch."""
    return any(map(_is_reserved_name, names))


def apply_batch_columns(listing: Listing) -> Listing:
    """Remove the reserved columns, and mark each entry with the method that selected it."""
    if not has_batch_columns(listing.columns):
        return listing
    if not (method_column := listing.find_column(SELECTED_BY_COLUMN)):
        raise MtlError(
            f"{listing.source} is a batch, but its column {SELECTED_BY_COLUMN} is missing or empty. "
            "Restore it, since it keeps the selected rows out of the held-out splits."
        )
    methods = list(map(normalize_text, listing.columns[method_column]))
    for index, method in enumerate(methods):
        if method and method not in _SELECTION_METHODS:
            raise MtlError(
                f"{listing.format_location(index)}: {SELECTED_BY_COLUMN} is {method!r}; expected one of "
                f"{format_list(_SELECTION_METHODS)}. Restore it, and write labels in their own columns."
            )
    source_names = _parse_source_columns(listing)
    return replace(
        listing,
        entries=[
            replace(entry, selected_by=method) for entry, method in zip(listing.entries, methods, strict=True)
        ],
        columns={
            source_names.get(normalize_name(name), name): cells
            for name, cells in listing.columns.items()
            if not _is_reserved_name(name)
        },
        has_header=not source_names,
    )


def _is_reserved_name(name: str) -> bool:
    return bool(_RESERVED_NAME_PATTERN.fullmatch(normalize_name(name)))


def _parse_source_columns(listing: Listing) -> dict[str, str]:
    """Return {normalized task name: generated column name}."""
    column = listing.find_column(SOURCE_COLUMNS_COLUMN)
    items = max(listing.columns[column]).split("|") if column else []
    return {normalize_name(task): name for task, _, name in (item.rpartition("=") for item in items)}
