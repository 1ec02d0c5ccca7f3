"""The mapping from staged paths in the cache back to the user's source."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.storage.cache import get_staging_directory
from mtl_core.storage.stage_snapshots import IMAGE_DIRECTORY, ORIGIN_FILE

_STAGE_PATH = re.compile(r"[/\\]staged[/\\][0-9a-f]{24}(?=[/\\])")


@dataclass(frozen=True)
class Origin:
    """The source from which a stage was written."""

    source: str  # the user's path or URL
    root_name: str  # the file or directory in the stage that corresponds to `source`
    base_directory: str = ""  # that a staged table's paths are relative to; "" for any other stage
    image_column: str = ""  # of a staged table, if the source had a column of images

    def to_json(self) -> str:
        return json.dumps(
            {
                "name": self.source,
                "top": self.root_name,
                "start": self.base_directory,
                "image_column": self.image_column,
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = json.loads(text)
        return cls(stored["name"], stored["top"], stored["start"], stored["image_column"])


def find_stage_directory(path: Path | str) -> str | None:
    """Return the directory of the stage that contains `path`, or None."""
    text = str(path)
    match = _STAGE_PATH.search(text)
    return text[: match.end()] if match else None


def find_origin(path: Path | str) -> Origin | None:
    """Return the origin of the stage that contains `path`, or None if the path is not staged."""
    stage_directory = find_stage_directory(path)
    try:
        return _read_origin(stage_directory) if stage_directory else None
    except OSError, ValueError, KeyError:
        return None


def is_staged_table(path: Path) -> bool:
    """Return whether `write_table` wrote `path`, which has the source's file name but is JSON lines."""
    origin = find_origin(path)
    if not origin or not origin.base_directory:
        return False
    return path == Path(str(find_stage_directory(path)), origin.root_name)


def get_source_name(path: Path | str) -> str:
    """Return a staged path's name in its source, such as photos.zip/cats/1.jpg or s3://bucket/1.jpg.

    Any other path is returned unchanged.
    """
    text, stage_directory, origin = str(path), find_stage_directory(path), find_origin(path)
    if not stage_directory or not origin:
        return text
    return "/".join([origin.source, *re.split(r"[/\\]", text[len(stage_directory) :])[2:]])


def replace_staged_paths(text: str) -> str:
    """Replace each staged path in `text` with its name in the source."""
    if not _STAGE_PATH.search(text):
        return text
    pattern = rf"{re.escape(str(get_staging_directory()))}[/\\][0-9a-f]{{24}}"
    for stage_directory in set(re.findall(pattern, text)):
        if origin := find_origin(Path(stage_directory, IMAGE_DIRECTORY)):
            for root_name in sorted([origin.root_name, IMAGE_DIRECTORY], key=len, reverse=True):
                text = text.replace(str(Path(stage_directory, root_name)), origin.source)
    return text


@contextmanager
def replace_staged_paths_in_errors() -> Iterator[None]:
    """Replace the staged paths in any `MtlError` that the block raises."""
    try:
        yield
    except MtlError as error:
        error.args = (replace_staged_paths(str(error)),)
        if isinstance(error, AmbiguousDataError):
            error.choices = {
                replace_staged_paths(value): replace_staged_paths(description)
                for value, description in error.choices.items()
            }
        raise


def get_base_directory(table: Path, root: Path | None) -> tuple[Path, bool]:
    """Return the directory that a table's paths are relative to, and whether it is the user's `root`."""
    origin = find_origin(table)
    if origin and origin.base_directory == IMAGE_DIRECTORY:
        return table.with_name(IMAGE_DIRECTORY), False
    if root:
        return root, True
    return Path(origin.base_directory) if origin and origin.base_directory else table.parent, False


@lru_cache(maxsize=256)
def _read_origin(stage_directory: str) -> Origin:
    return Origin.from_json(Path(stage_directory, ORIGIN_FILE).read_bytes())
