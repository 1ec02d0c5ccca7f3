"""Read a table into a listing: resolve its image paths, assign its splits, and keep other cells as text."""

import os
import re
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from mtl_core.data.readers.column_roles import ColumnRole, infer_column_role
from mtl_core.data.readers.dataset_exports import (
    ROBOFLOW_TASK_NAME,
    apply_celeba_splits,
    merge_roboflow_classes,
)
from mtl_core.data.readers.diagnosis import describe_directory, diagnose_references, list_files
from mtl_core.data.readers.directory_rows import DirectoryLocator, expand_directory_rows
from mtl_core.data.readers.image_lists import ROW_ITEM_COLUMN, split_references
from mtl_core.data.readers.image_paths import ImageLocator, is_absolute_path
from mtl_core.data.readers.label_studio import flatten_label_studio_export, is_label_studio_export
from mtl_core.data.readers.listing import DirectoryNames, ImageEntry, Listing, concatenate_listings
from mtl_core.data.readers.split_columns import apply_split_column
from mtl_core.data.readers.table_formats import Sheet, read_sheets
from mtl_core.data.readers.table_layout import AUGMENTED_FROM_COLUMN, TableLayout, detect_layout
from mtl_core.data.readers.task_specs import parse_task_spec
from mtl_core.data.staging.origins import get_base_directory
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name, parse_split_name
from mtl_core.settings.data import SourceSettings, get_item_settings

_SAMPLE_SIZE = 200
_MIN_ID_COUNT = 10  # Fewer distinct values may be labels.


def read_table(
    file: Path, settings: SourceSettings, *, strict_splits: bool = True, diagnose: bool = True
) -> Listing:
    """Read a table. If several sheets of a workbook list images, each must be named after a split.

    With `strict_splits`, a column that may or may not hold splits is an error; otherwise it is ignored.
    With `diagnose`, a table that matches no image is compared with the files on disk, to name the cause.
    """
    sheets = read_sheets(file, settings.encoding)
    # `mtl augment` writes paths relative to its table, whatever the settings say for the other tables.
    if any(AUGMENTED_FROM_COLUMN in sheet.lines[0].cells for sheet in sheets if sheet.lines):
        settings = settings.model_copy(update={"root": None, "path_column": None})
    base_directory, is_root = get_base_directory(file, Path(settings.root) if settings.root else None)
    locator = ImageLocator(base_directory, allow_search=is_root or any(map(is_label_studio_export, sheets)))
    sheets = [
        flatten_label_studio_export(sheet, file, locator) if is_label_studio_export(sheet) else sheet
        for sheet in sheets
    ]
    listing_by_sheet = {
        sheet.name: listing
        for sheet in sheets
        if (listing := _read_sheet(sheet, file, locator, settings, strict_splits=strict_splits))
    }
    if not listing_by_sheet and diagnose:
        listing_by_sheet = _read_directory_sheets(
            sheets, file, base_directory, settings, strict_splits=strict_splits
        )
    if not listing_by_sheet:
        files = list_files(locator.base_directory) if diagnose else []
        raise _build_no_images_error(file, sheets, locator.base_directory, files, has_root=is_root)
    entries = [entry for listing in listing_by_sheet.values() for entry in listing.entries]
    if diagnose and all(entry.error and entry.raw_path not in locator.ambiguous_matches for entry in entries):
        # The cause for absolute paths is their prefix, which --root replaces.
        references = [entry.raw_path for entry in entries if is_root or not is_absolute_path(entry.raw_path)]
        files = list_files(locator.base_directory)
        if error := diagnose_references(file, [references], locator.base_directory, files):
            raise error
    if len(listing_by_sheet) == 1:
        [listing] = listing_by_sheet.values()
        return listing if settings.split_column or listing.get_splits() else apply_celeba_splits(listing)
    split_by_sheet = {name: split for name in listing_by_sheet if (split := parse_split_name(name))}
    if len(split_by_sheet) < len(listing_by_sheet):
        raise MtlError(
            f"{file} lists images on several sheets: {format_list(listing_by_sheet)}. "
            "Keep one, hide the others, or name them train, val and test."
        )
    listings = [listing_by_sheet[name].assign_split(split) for name, split in split_by_sheet.items()]
    return concatenate_listings(listings, file)


def _read_sheet(
    sheet: Sheet, file: Path, locator: ImageLocator, settings: SourceSettings, *, strict_splits: bool
) -> Listing | None:
    """Return the listing of `sheet`, or None if it references no images."""
    layout = detect_layout(sheet, file, locator, settings.path_column)
    if layout is None:
        return None
    listing = _build_listing(sheet, layout, file, locator)
    # The usual advice, to skip unreadable rows, would be wrong for these: they are many, and the files exist.
    if not settings.skip_unreadable:
        _check_unambiguous_paths(listing, locator)
    specs = [parse_task_spec(text, listing.columns) for text in settings.tasks]
    if not specs or any(spec.name == ROBOFLOW_TASK_NAME and not spec.indicator_columns for spec in specs):
        listing = merge_roboflow_classes(listing)
    task_columns = [name for spec in specs for name in (spec.name, *spec.indicator_columns.split("+"))]
    item, inputs = get_item_settings(settings)
    used_columns = [*task_columns, *settings.group, item or "", *(text.partition(":")[0] for text in inputs)]
    listing = apply_split_column(listing, settings.split_column, used_columns, strict_splits=strict_splits)
    if isinstance(locator, DirectoryLocator):
        listing = expand_directory_rows(listing)
    return _use_directory_labels(listing) if _is_plain_list(listing) else listing


def _read_directory_sheets(
    sheets: list[Sheet], file: Path, base_directory: Path, settings: SourceSettings, *, strict_splits: bool
) -> dict[str, Listing]:
    """Read the sheets whose rows name directories."""
    locator = DirectoryLocator(base_directory)
    listing_by_sheet = {}
    for sheet in sheets:
        if _has_directory_column([line.cells for line in sheet.lines[:_SAMPLE_SIZE]], locator) and (
            listing := _read_sheet(sheet, file, locator, settings, strict_splits=strict_splits)
        ):
            listing_by_sheet[sheet.name] = listing
    return listing_by_sheet


def _has_directory_column(rows: list[list[str]], locator: DirectoryLocator) -> bool:
    """Return whether most rows name distinct directories. A label column names some too, but repeats them."""
    columns = zip_longest(*rows, fillvalue="")
    return any(2 * sum(not locator.locate(cell)[1] for cell in set(cells)) >= len(cells) for cells in columns)


def _is_plain_list(listing: Listing) -> bool:
    """Return whether `listing` has nothing but paths, or has no header and one column of ids."""
    if listing.has_header or len(listing.columns) != 1:
        return not listing.columns
    [cells] = listing.columns.values()
    return len(cells) > _MIN_ID_COUNT and infer_column_role(cells) in (
        ColumnRole.INDEX,
        ColumnRole.IDENTIFIERS,
    )


def _use_directory_labels(listing: Listing) -> Listing:
    """Label a plain list of images with the directories in its paths, if those vary."""
    if all(len(set(cells)) < 2 for cells in listing.directory_levels.values()):
        return listing
    note = f"Took the labels of {listing.source.name} from the directories in its paths."
    return replace(
        listing,
        columns=listing.columns | listing.directory_levels,
        has_header=False,
        notes=[*listing.notes, note],
    )


def _build_no_images_error(
    file: Path, sheets: list[Sheet], base_directory: Path, files: list[Path], *, has_root: bool
) -> MtlError:
    first_lines = [line for sheet in sheets for line in sheet.lines[:2]]
    if len(first_lines) < 2:
        return MtlError(f"{file} has no rows. Add a header, and one line per image, such as: a.jpg,rat.")
    rows = [line.cells for sheet in sheets for line in sheet.lines[1:_SAMPLE_SIZE]]
    if error := diagnose_references(file, zip_longest(*rows, fillvalue=""), base_directory, files):
        return error
    for parent in base_directory.parents[:2] if files else ():
        if _has_directory_column(rows, DirectoryLocator(parent)):
            return AmbiguousDataError(
                f"The rows of {file} name directories, but not relative to {base_directory}.",
                "root",
                {str(parent): "the directory that the paths start from"},
            )
    alternative = "" if has_root else ", or pass the image directory as --root"
    if has_root and any("://" in cell for cell in first_lines[1].cells):
        alternative = ", or URLs under the bucket in --root"
    return MtlError(
        f"No column of {file} references image files in {base_directory}. "
        f"Example row: {format_list(first_lines[1].cells, 8)}. "
        f"Use paths such as photos/a.jpg (not web URLs){alternative}.\n"
        f"{describe_directory(base_directory, files)}"
    )


def _build_listing(sheet: Sheet, layout: TableLayout, file: Path, locator: ImageLocator) -> Listing:
    columns = _extract_columns(layout, file)
    reserved_name = next(
        (name for name in columns if normalize_name(name) == normalize_name(AUGMENTED_FROM_COLUMN)), ""
    )
    raw_source_paths = columns.pop(reserved_name, None) or [""] * len(layout.rows)
    references_by_row = [
        [text for index in layout.path_indices for text in split_references(line.cells[index], locator)]
        for line in layout.rows
    ]
    has_row_items = len(layout.path_indices) > 1 or any(
        references and references != [line.cells[layout.path_indices[0]]]
        for line, references in zip(layout.rows, references_by_row, strict=True)
    )
    entries, row_indices = [], []
    for index, (line, raw_source_path) in enumerate(zip(layout.rows, raw_source_paths, strict=True)):
        located = {raw_path: locator.locate(raw_path) for raw_path in references_by_row[index] or [""]}
        source_path = locator.locate(raw_source_path)[0] if raw_source_path else None
        # A row is identified by its files, since its line number would mean another item in another table.
        metadata = (
            {ROW_ITEM_COLUMN: "|".join(sorted(str(path) for path, _ in located.values()))}
            if has_row_items
            else None
        )
        for raw_path, (path, error) in located.items():
            directories = _get_directories(
                source_path or path, raw_source_path or raw_path, locator.base_directory
            )
            entries.append(
                ImageEntry(
                    line.number,
                    raw_path,
                    path,
                    error,
                    augmented_from=source_path,
                    directories=directories,
                    metadata=metadata,
                )
            )
            row_indices.append(index)
    names = [_get_header_name(layout, index) for index in range(len(layout.rows[0].cells))]
    notes = [*sheet.notes, *layout.notes]
    if has_row_items:
        notes.append(f"Each row of {file.name} is one item, with all of its images.")
        columns = {name: [cells[index] for index in row_indices] for name, cells in columns.items()}
    if layout.header is None:
        notes.append(f"{file.name} has no header, so its columns are named by their position.")
    if locator.rebased_prefix and not sheet.is_label_studio_export:  # Its paths are always rebased.
        notes.append(f"Took --root for {locator.rebased_prefix} in the paths of {file.name}.")
    return Listing(
        source=file,
        entries=entries,
        columns=columns,
        has_header=layout.header is not None,
        image_columns=tuple(names[index] for index in layout.path_indices) if has_row_items else (),
        empty_columns=tuple(name for name in names if name not in columns),
        annotation_columns=sheet.annotation_columns,
        notes=notes,
    )


def _get_header_name(layout: TableLayout, index: int) -> str:
    if layout.header is None:
        return f"column{index + 1}"
    return " ".join(layout.header[index].split()).lstrip("\ufeff") or f"Unnamed: {index}"


def _extract_columns(layout: TableLayout, file: Path) -> dict[str, list[str]]:
    """Return the non-empty columns other than the path columns, keyed by name."""
    columns: dict[str, list[str]] = {}
    spellings: dict[str, str] = {}
    for index, cells in enumerate(zip(*(line.cells for line in layout.rows), strict=True)):
        if index in layout.path_indices or not any(cells):
            continue
        name = _get_header_name(layout, index)
        name = spellings.setdefault(normalize_name(name), name)
        if name not in columns:
            columns[name] = list(cells)
            continue
        # JSON rows may spell one key in two ways, and then each row fills only one of the two columns.
        pairs = list(zip(columns[name], cells, strict=True))
        if any(first and second and first != second for first, second in pairs):
            raise MtlError(f"The header of {file} has two columns called {name!r}. Rename one of them.")
        columns[name] = [first or second for first, second in pairs]
    return columns


def _get_directories(path: Path, raw_path: str, base_directory: Path) -> DirectoryNames:
    """Return the directories of `path` below `base_directory`, or those of `raw_path` if it is outside.

    The resolved path is preferred because a bare file name may have been found in a subdirectory.
    """
    depth = len(base_directory.parts)
    if path.parts[:depth] == base_directory.parts:
        return path.parts[depth:-1]
    return tuple(name for name in re.split(r"[/\\]", raw_path)[:-1] if name not in ("", ".", ".."))


def _check_unambiguous_paths(listing: Listing, locator: ImageLocator) -> None:
    """Raise an error that suggests `--root` values, if some would make every ambiguous reference unique."""
    entries = [
        entry for entry in listing.entries if entry.error and entry.raw_path in locator.ambiguous_matches
    ]
    if not entries:
        return
    matches_by_row = [locator.ambiguous_matches[entry.raw_path] for entry in entries]
    matches_by_row += [[entry.path] for entry in listing.entries if not entry.error]
    suggestions = {}
    for file in sorted(matches_by_row[0], key=lambda file: len(file.parts)):
        for directory in (parent for parent in file.parents if parent.is_relative_to(locator.base_directory)):
            remaining = [
                [path for path in paths if path.is_relative_to(directory)] for paths in matches_by_row
            ]
            if all(len(paths) == 1 for paths in remaining):
                root = os.path.commonpath([path.parent for [path] in remaining])
                suggestions[root] = f"if {file.relative_to(locator.base_directory)} is the image"
    if suggestions:
        raise AmbiguousDataError(
            f"{listing.source} line {format_list(entry.line for entry in entries)}: a name matches several "
            f"files. {entries[0].raw_path} could be {' or '.join(map(str, matches_by_row[0][:3]))}.",
            "root",
            suggestions,
        )
