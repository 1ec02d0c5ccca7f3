"""Tables whose rows name directories. A row labels every image in its directory, and they form a group."""

import os
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import override

from mtl_core.data.readers.image_paths import ImageLocator, has_image_suffix, walk_files, walk_images
from mtl_core.data.readers.listing import ImageEntry, Listing
from mtl_core.data.records import SubjectCandidate
from mtl_core.errors import MtlError

ROW_DIRECTORY_COLUMN = "row_directory"  # the metadata column that holds the directory of an image's row

_MAX_SAMPLED_FILES = 1000


class DirectoryLocator(ImageLocator):
    """Resolves references to directories that hold images."""

    def __init__(self, base_directory: Path) -> None:
        super().__init__(base_directory, allow_search=False)
        self._has_images: dict[Path, bool] = {}

    @override
    def locate(self, raw_path: str) -> tuple[Path, str]:
        text = raw_path.replace("\\", "/")
        path = Path(os.path.normpath(self.base_directory / text))
        # A placeholder such as `.` or `/` must not select every image on the disk.
        limit = self.base_directory.parent if text.startswith("../") else self.base_directory
        if not path.is_relative_to(limit) or self.base_directory.is_relative_to(path):
            return path, f"not a directory under {self.base_directory}"
        if not os.path.isdir(path):  # noqa: PTH112 (never raises, even for a name that is too long)
            return path, f"no such directory (looked in {path.parent})"
        if path not in self._has_images:
            files = islice(walk_files(path), _MAX_SAMPLED_FILES)
            try:
                self._has_images[path] = any(has_image_suffix(file.name) for file in files)
            except MtlError as error:
                return path, str(error)
        return path, "" if self._has_images[path] else "a directory without images"


def expand_directory_rows(listing: Listing) -> Listing:
    """Replace each row that names a directory with one entry for each image in it."""
    entries: list[ImageEntry] = []
    indices = []
    for index, entry in enumerate(listing.entries):
        metadata = {ROW_DIRECTORY_COLUMN: entry.raw_path.replace("\\", "/").rstrip("/")}
        for path in [entry.path] if entry.error else walk_images(entry.path):
            parts = path.parts[len(entry.path.parts) :]
            entries.append(
                replace(
                    entry,
                    path=path,
                    raw_path="/".join([metadata[ROW_DIRECTORY_COLUMN], *parts]),
                    directories=(*entry.directories, entry.path.name, *parts[:-1]),
                    metadata=metadata,
                )
            )
            indices.append(index)
    note = f"Each row of {listing.source.name} labels all the images in its directory."
    return replace(listing.select_rows(indices), entries=entries, notes=[*listing.notes, note])


def add_row_directory_candidate(
    listings: list[Listing], candidates: list[SubjectCandidate]
) -> list[SubjectCandidate]:
    """Make the rows' directories a certain subject column, if any row names a directory."""
    cells = [
        (entry.metadata or {}).get(ROW_DIRECTORY_COLUMN, "")
        for listing in listings
        for entry in listing.entries
    ]
    if not any(cells):
        return candidates
    others = [candidate for candidate in candidates if candidate.name != ROW_DIRECTORY_COLUMN]
    return [SubjectCandidate(ROW_DIRECTORY_COLUMN, cells, "certain"), *others]
