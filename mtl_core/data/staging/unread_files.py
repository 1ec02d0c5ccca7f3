"""Checks that the rows omit no file that an archive holds, and that their labels are text."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.data.records import ImageRecord
from mtl_core.data.staging.archive_formats import (
    ARCHIVE_SUFFIX,
    FORMAT_ERRORS,
    HEADER_BYTES,
    has_archive_header,
    open_members,
)
from mtl_core.data.staging.archives import find_renamed_members
from mtl_core.data.staging.names import is_hidden_path, split_untrusted_path
from mtl_core.data.staging.origins import find_stage_directory
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_text

_UNSUPPORTED_ARCHIVE_SUFFIX = re.compile(r"\.(rar|7z)$", re.IGNORECASE)
_MEMBER_SAMPLE_SIZE = 100
_MAX_SAMPLED_BYTES = 10**9  # of a decompressed tar


class _SampleLimitError(Exception):
    """A tar was read up to `_MAX_SAMPLED_BYTES`."""


def reject_ambiguous_members(rows: Sequence[ImageRecord]) -> None:
    """Raise if the rows use only the first of several archive members with one name, as a table would."""
    used_paths = {str(path) for row in rows for path in (row.path, row.source)}
    renamed_members: dict[Path, Path] = {}
    for directory in set(map(find_stage_directory, used_paths)) - {None}:
        renamed_members |= find_renamed_members(f"{directory}/")
    unused_members = {path: first for path, first in renamed_members.items() if str(path) not in used_paths}
    used_keys = set(map(normalize_text, used_paths)) if unused_members else set()
    if names := sorted(
        {first for first in unused_members.values() if normalize_text(str(first)) in used_keys}
    ):
        raise MtlError(
            f"The archive has several different members for {format_count(len(names), 'name')} in the data: "
            f"{', '.join(map(str, names[:5]))}. Create it again with unique names. To keep only the last "
            "member of each name, extract it and pass the directory."
        )


def find_archives(directory: Path) -> list[Path]:
    """Return the visible archive files under `directory`, unsupported formats included."""
    paths = []
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = [name for name in directory_names if not is_hidden_path([name])]
        paths += [
            Path(parent, name)
            for name in file_names
            if (ARCHIVE_SUFFIX.search(name) or _UNSUPPORTED_ARCHIVE_SUFFIX.search(name))
            and not is_hidden_path([name])
        ]
    return sorted(paths)


def reject_unread_archives(archives: Sequence[Path], images: Iterable[Path]) -> None:
    """Raise for an archive that may hold other images than `images`. One that was extracted is harmless."""
    images_by_name = defaultdict(list)
    for image in images:
        images_by_name[_get_ascii_name(image.name)].append(image)

    def is_extracted(archive: Path) -> bool:
        try:
            members = _sample_image_members(archive)
        except (*FORMAT_ERRORS, NotImplementedError, UnicodeError, OSError):
            return False
        extracted_count = sum(
            any(image.stat().st_size == size for image in images_by_name[_get_ascii_name(name)])
            for name, size in members
        )
        return 2 * extracted_count >= len(members)  # The user may have deleted some.

    for archive in archives:
        if not ARCHIVE_SUFFIX.search(archive.name) or not is_extracted(archive):
            raise MtlError(
                f"{archive} is an archive among the label directories, and any images in it would be "
                "left out. Extract it there, or move it out of the data."
            )


def reject_undecodable_labels(rows: Sequence[ImageRecord]) -> None:
    """Raise for a label with lone surrogates, which stand for the undecodable bytes of a directory name."""
    labels = {label for row in rows for label in row.labels}
    if invalid_labels := sorted(label for label in labels if re.search("[\ud800-\udfff]", label)):
        source = next(row.source for row in rows if invalid_labels[0] in row.labels)
        raise MtlError(
            f"{source} has labels whose names are not UTF-8 text: {format_list(map(ascii, invalid_labels))}. "
            "Rename those directories, or pass the archive that they came from with --encoding."
        )


def _sample_image_members(archive: Path) -> list[tuple[str, int]]:
    """Return the file names and sizes of an archive's first images."""

    def check_offset(offset: int) -> None:
        if offset > _MAX_SAMPLED_BYTES:
            raise _SampleLimitError

    sample: list[tuple[str, int]] = []
    with archive.open("rb") as stream, suppress(_SampleLimitError):
        if not has_archive_header(archive.name, stream.read(HEADER_BYTES)):
            return []
        with open_members(archive.name, stream, "latin-1", check_offset) as members:
            images = (
                (parts[-1], member.size)
                for member in members
                if has_image_suffix(member.name)
                and (parts := split_untrusted_path(member.name))
                and not is_hidden_path(parts)
            )
            sample.extend(islice(images, _MEMBER_SAMPLE_SIZE))
    return sample


def _get_ascii_name(name: str) -> bytes:
    """Return the part of `name` that doesn't depend on the encoding with which it was extracted."""
    return name.encode("ascii", "ignore")
