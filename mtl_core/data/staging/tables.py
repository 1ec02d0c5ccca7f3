"""Staged tables: rows with embedded images become image files and a plain table of their paths.

A staged table is JSON lines: one list for the header, and one for each row.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from mtl_core.data.readers.cell_text import decode_row, encode_row
from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.data.readers.limits import check_row_count
from mtl_core.data.readers.table_formats import convert_to_text
from mtl_core.data.staging.image_cells import get_image_bytes, get_image_name, infer_suffix
from mtl_core.data.staging.origins import Origin, find_origin
from mtl_core.data.staging.stage import Stage
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.storage.stage_snapshots import IMAGE_DIRECTORY

TABLE_FORMAT_VERSION = 2  # Part of a table's stage key. Version 1 stored numbers as strings.
ROW_BATCH_SIZE = 64  # rows in memory at a time
_MAX_COMPONENT_BYTES = 200
_MAX_PATH_BYTES = 1000
_UNSAFE_CHARACTERS = re.compile(r"^[\s~]+|[\0-\x1f:\ud800-\udfff]")


@dataclass(frozen=True)
class StagingOptions:
    """The settings that affect how a source is staged."""

    path_column: str | None = None
    user_named_columns: tuple[str, ...] = ()  # the keys of `label_names`
    encoding: str | None = None  # of the names in archives

    def __repr__(self) -> str:
        """Return the serialized form. It is hashed into stage keys, which runs store, so it is frozen."""
        return f"Choices(path_column={self.path_column!r}, numbered={self.user_named_columns!r})"


@dataclass(frozen=True)
class TableShard:
    """A Parquet file or an in-memory table."""

    split: str
    row_count: int
    batches: Iterable[Mapping[str, Sequence[Any]]]  # cells by column name
    image_columns: Sequence[str]
    features: Mapping[str, Any]  # Hugging Face's schema, by column name


def write_table(stage: Stage, origin: Origin, shards: Sequence[TableShard], options: StagingOptions) -> None:
    """Write the shards to `stage` as the table `origin.root_name`, with a file for each embedded image.

    A cell with a path but no bytes is relative to `origin.base_directory`.
    """
    row_count = sum(shard.row_count for shard in shards)
    check_row_count(row_count, Path(origin.root_name))
    image_columns = list(dict.fromkeys(name for shard in shards for name in shard.image_columns))
    image_column = _select_image_column(image_columns, origin.source, options.path_column)
    image_writer = _ImageWriter(stage)
    columns: dict[str, list[str]] = {}
    row_offset = 0
    with (
        stage.rebuild(),
        progress.show_progress_bar(f"Reading {origin.root_name}", row_count) as update_progress,
    ):
        for shard in shards:
            class_names = get_class_names(shard.features, options)
            for batch in shard.batches:
                texts = {
                    name: _format_cells(cells, class_names.get(name))
                    for name, cells in batch.items()
                    if name not in image_columns
                }
                if image_column and image_column in batch:
                    path_columns = [texts[name] for name in _find_path_columns(texts)]
                    texts[image_column] = image_writer.write(batch[image_column], path_columns, row_offset)
                for name, cells in texts.items():
                    column = columns.setdefault(name, [])
                    column += [""] * (row_offset - len(column)) + cells  # An earlier shard may lack it.
                row_offset += len(next(iter(batch.values()), ()))
                update_progress(row_offset)
        if image_writer.has_files():
            columns = _rebase_image_paths(columns, image_column, origin.base_directory)
            origin = replace(origin, base_directory=IMAGE_DIRECTORY)
        if len({shard.split for shard in shards}) > 1:
            columns = {name: cells for name, cells in columns.items() if normalize_name(name) != "split"}
            columns["split"] = [shard.split for shard in shards for _ in range(shard.row_count)]
        lines = chain([list(columns)], zip_longest(*columns.values(), fillvalue=""))
        stage.write_file(origin.root_name, map(encode_row, lines))
        stage.write_origin(replace(origin, image_column=image_column))


def read_image_column(table: Path) -> list[str]:
    """Return the image path in each row of a staged table."""
    header, *rows = map(decode_row, table.read_text("ascii").splitlines())
    columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
    origin = find_origin(table)
    candidates = [origin.image_column] if origin and origin.image_column else _find_path_columns(columns)
    if len(candidates) != 1:
        raise MtlError(
            f"{table} must have exactly one column of images or image paths, but has "
            f"{format_list(candidates) or 'none'}. Pass only that column."
        )
    return columns[candidates[0]]


def get_class_names(features: Mapping[str, Any], options: StagingOptions) -> dict[str, list[str]]:
    """Return the names for each `ClassLabel` or list-of-`ClassLabel` column that `label_names` omits."""
    user_named_columns = set(map(normalize_name, options.user_named_columns))
    class_names = {}
    for column, feature in features.items():
        if isinstance(feature, list) and feature:
            feature = feature[0]
        if isinstance(feature, dict) and normalize_name(column) not in user_named_columns:
            feature = feature.get("feature", feature)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names"):
                class_names[column] = list(map(str, feature["names"]))
    return class_names


def _format_cells(cells: Sequence[Any], class_names: list[str] | None) -> list[str]:
    return [
        convert_to_text(_decode_class_index(cell, class_names) if class_names else cell) for cell in cells
    ]


def _decode_class_index(cell: object, class_names: list[str]) -> object:
    if isinstance(cell, list):
        return [_decode_class_index(element, class_names) for element in cell]
    if not isinstance(cell, int) or cell >= len(class_names):
        return cell
    return class_names[cell] if cell >= 0 else None  # The Hub writes -1 for a withheld label.


def _select_image_column(image_columns: Sequence[str], source: str, path_column: str | None) -> str:
    """Return the column whose embedded images are staged, or "" if there is none."""
    if path_column:  # It may name a column of paths instead, which the table reader finds.
        return next(
            (name for name in image_columns if normalize_name(name) == normalize_name(path_column)), ""
        )
    preferred_columns = [name for name in image_columns if normalize_name(name) in ("image", "img")]
    if len(image_columns) > 1 and len(preferred_columns) != 1:
        raise AmbiguousDataError(
            f"{source} has several image columns: {format_list(image_columns)}. Choose one, or name it "
            "image.",
            "path_column",
            {name: f"to train on the images in {name}" for name in image_columns},
        )
    return next(iter(preferred_columns or image_columns), "")


def _find_path_columns(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the columns in which more than half of the non-empty cells have an image suffix."""
    return [
        name
        for name, cells in columns.items()
        if 2 * sum(map(has_image_suffix, cells)) > sum(map(bool, cells))
    ]


def _rebase_image_paths(
    columns: dict[str, list[str]], image_column: str, base_directory: str
) -> dict[str, list[str]]:
    """Return the columns for a table whose paths are relative to the stage's image directory."""

    def rebase_path(cell: str) -> str:
        if not cell or isinstance(cell, _StagedName) or "://" in cell:
            return cell
        return str(Path(base_directory, os.path.expanduser(cell)))  # noqa: PTH111  # Path's can raise.

    # The reader could mistake another path column for the images, and find other files with those names.
    dropped_columns = set(_find_path_columns(columns)) - {image_column}
    columns = {name: cells for name, cells in columns.items() if name not in dropped_columns}
    return columns | {image_column: list(map(rebase_path, columns[image_column]))}


class _StagedName(str):
    """The name of an extracted image file, as opposed to a path that the user provided."""


class _ImageWriter:
    """Writes each image under its original name, since paths indicate duplicates, subjects and splits."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._used_names: set[str] = set()  # case-folded, since some file systems ignore case

    def has_files(self) -> bool:
        return bool(self._used_names)

    def write(
        self, cells: Sequence[Any], path_columns: Sequence[Sequence[str]], row_offset: int
    ) -> list[str]:
        """Write each cell's image, and return the paths. A sole path column may extend a cell's name."""
        paths = []
        for index, cell in enumerate(cells):
            name, content = get_image_name(cell), get_image_bytes(cell)
            if content is None:
                paths.append(name)
                continue
            if len(path_columns) == 1 and path_columns[0][index].endswith(name.rpartition("/")[2]):
                name = path_columns[0][index]
            name = self._allocate_name(name, content, row_offset + index + 1)
            paths.append(_StagedName(name))
            self._stage.write_file(f"{IMAGE_DIRECTORY}/{name}", [content])
        return paths

    def _allocate_name(self, original_name: str, content: bytes, row_number: int) -> str:
        """Return a unique relative path with an image suffix, as close to `original_name` as is safe."""
        *directories, file_name = _sanitize_path(original_name) or [f"row-{row_number}"]
        # A directory must not collide with an image file of the same name.
        directories = [f"{part}_" if has_image_suffix(part) else part for part in directories]
        name = "/".join([*directories, file_name])
        if not has_image_suffix(name):
            name += infer_suffix(content)
        while name.casefold() in self._used_names:
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.row-{row_number}.{suffix}"
        self._used_names.add(name.casefold())
        return name


def _sanitize_path(name: str) -> list[str]:
    """Return the safe components of `name`, or [] if it is unusable."""
    if "?" in name:  # A URL's query may contain a signature.
        return []
    parts = [_UNSAFE_CHARACTERS.sub("", part) for part in re.split(r"[/\\]", name)]
    parts = [part.strip() for part in parts if part.strip(". ")]
    has_long_component = any(len(part.encode()) > _MAX_COMPONENT_BYTES for part in parts)
    return [] if has_long_component or len("/".join(parts).encode()) > _MAX_PATH_BYTES else parts
