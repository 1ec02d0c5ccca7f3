"""The contents of one table or image directory: its image references and its other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Self

from mtl_core.data.readers.file_name_parts import extract_name_parts
from mtl_core.runtime.text_normalization import normalize_name, parse_split_name
from mtl_core.settings.data import split_name_pattern

SELECTED_AT_RANDOM, SELECTED_BY_CHECK = "random", "check"

type DirectoryNames = tuple[str, ...]  # the path components between the root directory and an image


@dataclass(frozen=True, slots=True)
class ImageEntry:
    line: int | None  # None in an image directory
    raw_path: str  # the path as the user wrote it
    path: Path
    error: str = ""  # why the file was not found
    split: str = ""
    augmented_from: Path | None = None
    directories: DirectoryNames = ()
    table: Path | None = None  # set in a listing that concatenates several tables
    metadata: Mapping[str, str] | None = None  # its cells in the tables beside an image directory
    selected_by: str = ""  # how `mtl select` or `mtl check` chose the row, if it is from a batch

    @property
    def is_training_only(self) -> bool:
        """Whether the row was selected for its content, so that it would bias a held-out split."""
        return self.selected_by not in ("", SELECTED_AT_RANDOM, SELECTED_BY_CHECK)


@dataclass(frozen=True, kw_only=True)
class Listing:
    source: Path  # the table or directory
    entries: list[ImageEntry]
    columns: dict[str, list[str]]  # one raw cell per entry
    has_header: bool  # False if the column names are generated, as for directory levels
    annotation_columns: tuple[str, ...] = ()  # the columns that a labelling tool marks as its labels
    image_columns: tuple[str, ...] = ()  # set if a row of the table may have several images
    empty_columns: tuple[str, ...] = ()  # those in the header that aren't in `columns`
    missing_labels_hint: str = ""  # appended to the error if no column holds labels
    tables: tuple[Path, ...] = ()  # those in an image directory; they supply no labels
    side_files: tuple[Path, ...] = ()  # all files in an image directory that are not images
    notes: list[str] = field(default_factory=list)

    @property
    def is_image_directory(self) -> bool:
        """Whether the labels are directory names."""
        return not self.has_header and self.source.is_dir()

    @cached_property
    def directory_levels(self) -> dict[str, list[str]]:
        """The directories in the image paths, as columns `level1`, `level2`, ..., without split names."""
        without_splits = {
            directories: [name for name in directories if not parse_split_name(name)]
            for directories in {entry.directories for entry in self.entries}
        }
        levels = zip_longest(*(without_splits[entry.directories] for entry in self.entries), fillvalue="")
        return {f"level{depth}": list(cells) for depth, cells in enumerate(levels, 1)}

    @cached_property
    def has_repeated_images(self) -> bool:
        return len({entry.path for entry in self.entries}) < len(self.entries)

    @cached_property
    def file_names(self) -> list[str]:
        """The file name of each entry, or that of its source if it is augmented."""
        return [(entry.augmented_from or entry.path).name for entry in self.entries]

    @cached_property
    def metadata_columns(self) -> dict[str, list[str]]:
        """The entries' `metadata`, as columns. They may hold subjects, but never tasks."""
        rows = [entry.metadata or {} for entry in self.entries]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name, "") for row in rows] for name in names}

    def find_column(self, name: str) -> str | None:
        """Return the column whose normalized name equals that of `name`, as this listing spells it."""
        return next(
            (column for column in self.columns if normalize_name(column) == normalize_name(name)), None
        )

    def find_group_column(self, name: str) -> str | None:
        """Return this listing's spelling of a column, a directory level, a name pattern or a composite."""
        if name_pattern := split_name_pattern(name):
            return name if self.directory_levels.keys() >= set(name_pattern[0]) else None
        columns = self.directory_levels | self.metadata_columns | self.columns
        spellings = {normalize_name(column): column for column in columns}
        if column := spellings.get(normalize_name(name)):
            return column
        parts = [spellings.get(normalize_name(part), "") for part in name.split("/")]
        return "/".join(parts) if all(parts) else None

    def get_group_cells(self, name: str) -> list[str]:
        """Return the cells of the column that `find_group_column` finds, or empty cells if it finds none."""
        column = self.find_group_column(name)
        if column is None:
            return [""] * len(self.entries)
        columns = self.directory_levels | self.metadata_columns | self.columns
        if column in columns:
            return columns[column]
        if name_pattern := split_name_pattern(column):
            levels, regex = name_pattern
            parts = [*(columns[level] for level in levels), extract_name_parts(regex, self.file_names)]
        else:
            parts = [columns[part] for part in column.split("/")]
        if len(parts) == 1:
            return parts[0]
        return ["/".join(cells) if all(cells) else "" for cells in zip(*parts, strict=True)]

    def get_original_cells(self, name: str) -> list[str]:
        """Return a column with one cell per table row that is not augmented, or all of it if none is.

        Augmented rows and the images of one row repeat cells, which would make identifiers look like labels.
        """
        cells = self.columns[name]
        return [cells[index] for index in self._original_indices] or cells

    @cached_property
    def _original_indices(self) -> list[int]:
        index_by_row = {
            (entry.table, entry.split, entry.line) if entry.line and entry.metadata else index: index
            for index, entry in enumerate(self.entries)
            if not entry.augmented_from
        }
        return list(index_by_row.values())

    def get_splits(self) -> set[str]:
        return {entry.split for entry in self.entries} - {""}

    def format_location(self, index: int) -> str:
        """Return the table and line number of an entry, or its image path in an image directory."""
        entry = self.entries[index]
        return f"{entry.table or self.source} line {entry.line}" if entry.line else str(entry.path)

    def select_splits(self, splits: set[str]) -> Self:
        """Return a copy with only the entries in `splits`."""
        return self.select_rows([index for index, entry in enumerate(self.entries) if entry.split in splits])

    def select_rows(self, indices: Sequence[int]) -> Self:
        """Return a copy with the entries at `indices`, which may repeat."""
        columns = {name: [cells[index] for index in indices] for name, cells in self.columns.items()}
        return replace(self, entries=[self.entries[index] for index in indices], columns=columns)

    def assign_split(self, split: str) -> Self:
        """Return a copy with every entry in `split`."""
        return replace(self, entries=[replace(entry, split=split) for entry in self.entries])


def concatenate_listings(listings: list[Listing], source: Path) -> Listing:
    """Concatenate `listings`, aligning columns by normalized name. A missing column gets empty cells."""
    spellings = {normalize_name(name): name for listing in reversed(listings) for name in listing.columns}
    columns: dict[str, list[str]] = {name: [] for name in spellings.values()}
    for listing in listings:
        for name, cells in columns.items():
            column = listing.find_column(name)
            cells += listing.columns[column] if column else [""] * len(listing.entries)
    entries = [
        replace(entry, table=entry.table or listing.source)
        for listing in listings
        for entry in listing.entries
    ]
    notes = list(dict.fromkeys(note for listing in listings for note in listing.notes))
    return replace(listings[0], source=source, entries=entries, columns=columns, notes=notes)
