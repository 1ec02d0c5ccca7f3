"""The headers of the user's tables, including the empty columns that a listing omits."""

from dataclasses import dataclass
from pathlib import Path

from mtl_core.data.readers.batch_columns import has_batch_columns
from mtl_core.data.readers.image_paths import ImageLocator
from mtl_core.data.readers.label_studio import is_label_studio_export
from mtl_core.data.readers.locations import validate_location
from mtl_core.data.readers.table_formats import read_sheets
from mtl_core.data.readers.table_layout import detect_layout
from mtl_core.data.staging.labelled import get_staging_options
from mtl_core.data.staging.origins import get_base_directory
from mtl_core.data.staging.resolver import SourceResolver
from mtl_core.settings.data import SourceSettings
from mtl_core.settings.types import list_locations


@dataclass(frozen=True)
class TableHeader:
    """A table's column names. Those that are reserved for a batch are in neither list."""

    path_column: str
    filled_columns: list[str]
    empty_columns: list[str]


def read_headers(settings: SourceSettings) -> list[TableHeader | None]:
    """Return the header of each source in `settings.data`, or None if it is not a table with a header."""
    resolver = SourceResolver(get_staging_options(settings))
    root = resolver.resolve_paths([settings.root])[0] if settings.root else None
    paths = (
        resolver.resolve_dataset(source, has_root=bool(root)) for source in list_locations(settings.data)
    )
    local_settings = settings.model_copy(update={"root": root})
    return [_read_header(validate_location(path, "--data", local_settings), root, settings) for path in paths]


def _read_header(file: Path, root: Path | None, settings: SourceSettings) -> TableHeader | None:
    if file.is_dir():
        return None
    base_directory, is_root = get_base_directory(file, root)
    locator = ImageLocator(base_directory, allow_search=is_root)
    for sheet in read_sheets(file, settings.encoding):
        layout = (
            None
            if is_label_studio_export(sheet)
            else detect_layout(sheet, file, locator, settings.path_column)
        )
        if layout and layout.header:
            is_filled = {
                name: any(line.cells[index] for line in layout.rows)
                for index, name in enumerate(layout.header)
                if name and index not in layout.path_indices and not has_batch_columns([name])
            }
            return TableHeader(
                layout.header[layout.path_indices[0]],
                [name for name in is_filled if is_filled[name]],
                [name for name in is_filled if not is_filled[name]],
            )
    return None
