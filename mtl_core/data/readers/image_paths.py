"""List image files, and resolve the image references in a table to them."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from mtl_core.data.staging.names import shorten_file_name
from mtl_core.data.staging.origins import get_source_name
from mtl_core.errors import MtlError
from mtl_core.inference.images import IMAGE_SUFFIXES
from mtl_core.runtime.text_normalization import normalize_text
from mtl_core.storage.output_directory import MANIFEST_FILE, load_generated_file_filter
from mtl_core.storage.output_files import load_output_file_filter
from mtl_core.storage.own_outputs import is_output_directory

_SUFFIXES = tuple(IMAGE_SUFFIXES)
_SUFFIX_PATTERN = re.compile(rf"""({"|".join(map(re.escape, _SUFFIXES))})(?=[\s;,|"'\]]|$)""", re.IGNORECASE)
_ABSOLUTE_PATH_PATTERN = re.compile(r"([A-Za-z]:)?/")
_SYSTEM_ENTRY_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "#recycle", "system volume information"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
_MAX_PATH_DEPTH = 100  # bounds the recursion over the parents of a path that does not exist


def has_image_suffix(text: str) -> bool:
    return text.lower().endswith(_SUFFIXES)


def has_multiple_image_names(text: str) -> bool:
    return len(_SUFFIX_PATTERN.findall(text)) > 1


def is_absolute_path(text: str) -> bool:
    """Return whether `text` is an absolute path on POSIX or Windows."""
    return bool(_ABSOLUTE_PATH_PATTERN.match(text.replace("\\", "/")))


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the files of `walk_files` that have an image suffix."""
    return (path for path in walk_files(directory) if has_image_suffix(path.name))


def is_system_name(name: str) -> bool:
    """Return whether a file or directory is hidden, or is created by an operating system."""
    return name.startswith(".") or name.lower() in _SYSTEM_ENTRY_NAMES


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following links.

    Hidden files, system files and the outputs of mtl are skipped, unless `directory` is itself an output.
    """
    return _walk_directory(directory, frozenset(), load_output_file_filter())


def _walk_directory(
    directory: Path, ancestors: frozenset[Path], is_output_file: Callable[[str], bool]
) -> Iterator[Path]:
    resolved = directory.resolve()
    if resolved in ancestors:  # a cycle of symbolic links
        return
    try:
        with os.scandir(directory) as scanner:
            entries = sorted(scanner, key=lambda entry: entry.name)
    except OSError as error:
        raise MtlError(
            f"Directory {directory} can't be read: {error.strerror}. Check it, or move it out of the data."
        ) from None
    names = {entry.name for entry in entries}
    if ancestors and is_output_directory(resolved, names):
        return
    files = _iter_entry_files(directory, entries, ancestors | {resolved}, resolved, is_output_file)
    if ancestors and MANIFEST_FILE in names:  # The user may have added files of their own.
        files = filterfalse(load_generated_file_filter(directory), files)
    yield from files


def _iter_entry_files(
    directory: Path,
    entries: list[os.DirEntry[str]],
    ancestors: frozenset[Path],
    resolved: Path,
    is_output_file: Callable[[str], bool],
) -> Iterator[Path]:
    for entry in entries:
        if is_system_name(entry.name):
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
            yield from _walk_directory(directory / entry.name, ancestors, is_output_file)
        elif not is_output_file(f"{resolved}{os.sep}{entry.name}"):
            yield directory / entry.name


class ImageLocator:
    """Resolves image references relative to a base directory, caching the directories that it lists.

    With `allow_search`, a bare file name may match in any subdirectory, and an absolute path from another
    machine is rebased onto the base directory.
    """

    def __init__(self, base_directory: Path, *, allow_search: bool) -> None:
        self.base_directory = base_directory.resolve()
        self.rebased_prefix = ""  # the prefix of absolute paths that the base directory replaces
        self.ambiguous_matches: dict[str, list[Path]] = {}  # for each reference that matches several files
        self._allow_search = allow_search
        self._source_prefix = f"{get_source_name(self.base_directory)}/"
        self._directory_indexes: dict[Path, dict[str, list[Path]]] = {}

    def locate(self, raw_path: str) -> tuple[Path, str]:
        """Return the path of the referenced file, and an error message unless exactly one file matches."""
        text = raw_path.replace("\\", "/")
        if "://" in self._source_prefix:  # The user passed this URL, so a cell may start with it.
            text = text.removeprefix(self._source_prefix)
        # expanduser raises ValueError for a null byte in a user name.
        expanded = text if "\0" in text else os.path.expanduser(text)  # noqa: PTH111
        path = Path(os.path.normpath(os.path.join(self.base_directory, expanded)))  # noqa: PTH118
        if not raw_path:
            return path, "no image is named"
        if "://" in text:
            return path, "a URL; pass its bucket as --root, or download the images"
        if os.path.isfile(path):  # noqa: PTH113 (never raises, even for a name that is too long)
            return path, ""
        path = Path(*map(shorten_file_name, path.parts))  # as an archive or a bucket stages a long name
        if self._allow_search and self._is_external_absolute_path(text):
            self.rebased_prefix = self.rebased_prefix or self._find_rebased_prefix(text)
            if self.rebased_prefix and text.startswith(self.rebased_prefix):
                return self.locate("./" + text.removeprefix(self.rebased_prefix))
        matches = [match for match in self._find_spelling_variants(path) if has_image_suffix(match.name)]
        if not matches and self._allow_search and "/" not in text:
            matches = self._recursive_index.get(normalize_text(text), [])
        if len(matches) == 1:
            return matches[0], ""
        if matches:
            self.ambiguous_matches[raw_path] = matches
            return path, f"could be {matches[0]} or {matches[1]}; write its whole path"
        return path, f"no such file (looked in {path.parent})"

    def _is_external_absolute_path(self, text: str) -> bool:
        return is_absolute_path(text) and not text.startswith(f"{self.base_directory.as_posix()}/")

    def _find_rebased_prefix(self, text: str) -> str:
        """Return the shortest prefix whose remainder is a file under the base directory, or "".

        The first prefix that is found applies to the whole table.
        """
        for slash in re.finditer("/+", text):
            prefix, remainder = text[: slash.end()], text[slash.end() :]
            # If the prefix exists on this machine the file was deleted, and a match is a different image.
            is_local_prefix = prefix != "/" and os.path.isdir(prefix)  # noqa: PTH112
            if not is_local_prefix and os.path.isfile(self.base_directory / remainder):  # noqa: PTH113
                return prefix
        return ""

    def _find_spelling_variants(self, path: Path) -> list[Path]:
        """Return the existing paths that equal `path` up to case, Unicode form and an omitted suffix.

        Tables from Windows and macOS differ from the disk in the first two, and image ids in the last.
        """
        parent = path.parent
        if parent not in self._directory_indexes:
            directories = [parent]
            if parent != parent.parent and not os.path.isdir(parent):  # noqa: PTH112
                is_too_deep = len(path.parts) >= _MAX_PATH_DEPTH
                directories = [] if is_too_deep else self._find_spelling_variants(parent)
            children = (child for directory in directories for child in _list_directory(directory))
            self._directory_indexes[parent] = _index_by_name(children)
        return self._directory_indexes[parent].get(normalize_text(path.name), [])

    @cached_property
    def _recursive_index(self) -> dict[str, list[Path]]:
        return _index_by_name(walk_images(self.base_directory))


def _list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError, ValueError:
        return []


def _index_by_name(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Index `paths` by normalized name, and images also by normalized stem."""
    index = defaultdict(list)
    for path in paths:
        index[normalize_text(path.name)].append(path)
        if has_image_suffix(path.name):
            index[normalize_text(path.stem)].append(path)
    return index
