"""List the side files of a dataset: the tables and lists near its images, which may describe them."""

import os
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import Path

from mtl_core.data.readers.image_paths import has_image_suffix, is_system_name
from mtl_core.data.readers.listing import Listing
from mtl_core.data.staging.origins import find_stage_directory
from mtl_core.storage.output_directory import MANIFEST_FILE
from mtl_core.storage.output_files import load_output_file_filter
from mtl_core.storage.own_outputs import is_output_directory

TEXT_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".txt", ".lst", ".list"),
    *(".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml"),
}
BINARY_TABLE_SUFFIXES = {".xlsx", ".xls", ".ods", ".parquet"}
UNSUPPORTED_TABLE_SUFFIXES = {".mat"}

_SUFFIXES = TEXT_SUFFIXES | BINARY_TABLE_SUFFIXES | UNSUPPORTED_TABLE_SUFFIXES
_MAX_DEPTH = 2  # of the directories without images, as in ImageSets/Main/train.txt
_MAX_SUBDIRECTORY_COUNT = 30  # A directory with more holds classes, or unrelated datasets.
_MAX_ENTRY_COUNT = 1000  # A subdirectory with more holds one annotation file per image.
_MAX_FILE_COUNT = 500


def list_side_files(
    listing: Listing, image_paths: Sequence[Path], excluded_names: Collection[str]
) -> list[Path]:
    """Return the candidates in the source, beside it, and beside the directory of all `image_paths`."""
    sources = {listing.source, *(entry.table for entry in listing.entries if entry.table)}
    directories = {source if source.is_dir() else source.parent for source in sources}
    if image_directories := {str(path).rpartition(os.sep)[0] or os.sep for path in image_paths}:
        image_root = Path(os.path.commonpath(image_directories))
        is_table_directory = not listing.source.is_dir() and image_root == listing.source.parent.resolve()
        directories |= {image_root} if is_table_directory else {image_root, image_root.parent}
    files = set(listing.side_files)
    for directory in directories:
        if str(directory) != find_stage_directory(directory / "_"):
            files.update(_scan_directory(directory, 0))
    image_stems = {path.stem for path in image_paths} if files - sources else set()
    candidates = sorted(
        (
            file
            for file in files
            if file.suffix.lower() in _SUFFIXES
            and file.stem not in image_stems
            and not any(is_excluded(file.parts[-_MAX_DEPTH - 1 :], [name]) for name in excluded_names)
        ),
        key=lambda file: (len(file.parts), file),
    )
    is_output_file = load_output_file_filter()
    resolved_sources = {source.resolve() for source in sources}
    return [
        file
        for file in dict.fromkeys(file.resolve() for file in candidates[:_MAX_FILE_COUNT])
        if file not in resolved_sources and os.path.isfile(file) and not is_output_file(str(file))  # noqa: PTH113
    ]


def is_excluded(parts: Sequence[str], excluded_names: Collection[str]) -> bool:
    """Return whether one of `excluded_names`, such as `runs` or `a/plots`, occurs in the path `parts`."""
    return any(f"/{name.removeprefix('./').strip('/')}/" in f"/{'/'.join(parts)}/" for name in excluded_names)


def _scan_directory(directory: Path, depth: int) -> list[Path]:
    """Return the files in `directory`, and in its subdirectories that hold neither images nor outputs."""
    try:
        with os.scandir(directory) as scanner:
            entries = list(islice(scanner, _MAX_ENTRY_COUNT if depth else None))
        names = [entry.name for entry in entries]
        if depth and (
            len(entries) == _MAX_ENTRY_COUNT
            or MANIFEST_FILE in names
            or any(map(has_image_suffix, names))
            or is_output_directory(directory.resolve(), names)
        ):
            return []
        entries = [
            entry for entry in entries if not (has_image_suffix(entry.name) or is_system_name(entry.name))
        ]
        subdirectories = [Path(entry) for entry in entries if entry.is_dir()]
        files = [Path(entry) for entry in entries if not entry.is_dir()]
        # A directory with images below it is another dataset, and its tables describe that one.
        if depth and _contains_images(subdirectories[:_MAX_SUBDIRECTORY_COUNT], _MAX_DEPTH):
            return []
    except OSError:
        return []
    if depth < _MAX_DEPTH and len(subdirectories) <= _MAX_SUBDIRECTORY_COUNT:
        files += (
            file for subdirectory in subdirectories for file in _scan_directory(subdirectory, depth + 1)
        )
    return files


def _contains_images(directories: Sequence[Path], depth: int) -> bool:
    """Return whether the first entries of `directories`, down to `depth` levels, include an image."""
    for directory in directories:
        with os.scandir(directory) as scanner:
            entries = list(islice(scanner, _MAX_SUBDIRECTORY_COUNT))
        if any(has_image_suffix(entry.name) for entry in entries):
            return True
        if depth and _contains_images([Path(entry) for entry in entries if entry.is_dir()][:2], depth - 1):
            return True
    return False
