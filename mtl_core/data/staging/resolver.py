"""Resolution of any path or URL that a user can pass to a local table or directory."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from mtl_core.data.readers.dataset_exports import get_companion_files
from mtl_core.data.readers.image_paths import has_image_suffix, walk_files, walk_images
from mtl_core.data.readers.limits import MAX_TABLE_BYTES
from mtl_core.data.staging.archive_formats import ARCHIVE_SUFFIX
from mtl_core.data.staging.archives import find_renamed_members, get_nested_directory_name, stage_archive
from mtl_core.data.staging.bucket_client import AccessDeniedError, get_bucket_url
from mtl_core.data.staging.object_stores import BucketMirror
from mtl_core.data.staging.origins import find_origin, is_staged_table
from mtl_core.data.staging.parquet import (
    find_shards,
    infer_shard_splits,
    is_parquet_glob,
    requires_staging,
    stage_parquet,
)
from mtl_core.data.staging.snapshots import resolve_in_memory_url
from mtl_core.data.staging.tables import StagingOptions
from mtl_core.errors import MtlError
from mtl_core.runtime.text_normalization import parse_split_name
from mtl_core.settings.types import IN_MEMORY_URL_PREFIX
from mtl_core.storage.stage_snapshots import IMAGE_DIRECTORY

type PathOrUrl = Path | str  # A string is always a URL.

_TABLE_SUFFIXES = {".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods", ".parquet", ".txt"}
_ANNOTATION_SUFFIXES = {*_TABLE_SUFFIXES, ".xml", ".yaml", ".yml"}
_IMAGE_SAMPLE_SIZE = 50


class SourceResolver:
    """Stages sources on demand. It contacts only the buckets whose URLs were passed to it."""

    def __init__(self, options: StagingOptions) -> None:
        self._options = options
        self._mirrors: dict[str, BucketMirror] = {}
        self._stage_archive = cache(stage_archive)  # Several paths may point into one archive.

    def resolve_paths(self, sources: Sequence[PathOrUrl]) -> list[Path]:
        """Return each local path. Archives are extracted, and remote files are empty until `fetch`."""
        paths = [source if isinstance(source, Path) else self._resolve_url(source) for source in sources]
        self.sync_listings(
            _find_archive(path) or (path.parent if is_parquet_glob(path) else path) for path in paths
        )
        return [self._resolve_archives(path) for path in paths]

    def resolve_dataset(self, source: PathOrUrl, has_root: bool) -> Path:
        """Return the local table or directory for `source`, with everything but its images fetched."""
        (path,) = self.resolve_paths([source])
        with _translate_read_errors():
            if ARCHIVE_SUFFIX.search(str(source)) and path.is_dir() and find_origin(path):
                path = _find_dataset_in_archive(path)
            path = self.resolve_table(path)
            self.sync_listings(get_companion_files(path))
            self.fetch(get_companion_files(path))
            if path.is_dir() and self._find_mirror(path):
                self.fetch(file for file in walk_files(path) if file.suffix.lower() in _ANNOTATION_SUFFIXES)
            elif path.is_file() and not has_root:
                base_directory = origin.base_directory if (origin := find_origin(path)) else ""
                if base_directory != IMAGE_DIRECTORY:
                    # If the credentials cover less, the directories that the rows name are listed later.
                    with suppress(AccessDeniedError):
                        self.sync_listings([Path(base_directory or path.parent)])
        return path

    def resolve_table(self, path: Path) -> Path:
        """Return the staged table for Parquet data that needs one, and any other path unchanged."""
        with _translate_read_errors():
            shard_paths = [] if is_staged_table(path) else find_shards(path)
            if shard_paths and path.is_dir() and not any(walk_images(path)):
                infer_shard_splits(path, shard_paths)  # Fail before downloading gigabytes.
            self.fetch([path, *shard_paths])
            if requires_staging(path, shard_paths, self._options):
                return stage_parquet(path, shard_paths, self._options)
        return path

    def sync_listings(self, paths: Iterable[Path]) -> bool:
        """List the mirrored paths among `paths` in their stores. Return whether any was not listed before."""
        paths = list(paths) if self._mirrors else []
        has_new_listings = False
        for mirror in self._mirrors.values():
            unlisted_paths = [
                path for path in paths if path.is_relative_to(mirror.root) and not mirror.is_listed(path)
            ]
            mirror.sync_listings(unlisted_paths)
            has_new_listings |= bool(unlisted_paths)
        return has_new_listings

    def is_unlisted(self, path: Path) -> bool:
        """Return whether `path` is in a part of a bucket that was not listed, where files may be stale."""
        mirror = self._find_mirror(path)
        return mirror is not None and not mirror.is_listed(path)

    def fetch(self, paths: Iterable[Path]) -> None:
        """Download the listed remote files among `paths`."""
        paths = list(paths) if self._mirrors else []
        for mirror in self._mirrors.values():
            mirror.fetch(paths)

    def _resolve_url(self, url: str) -> Path:
        if url.startswith(IN_MEMORY_URL_PREFIX):
            return resolve_in_memory_url(url)
        bucket_url = get_bucket_url(url)
        if bucket_url not in self._mirrors:
            self._mirrors[bucket_url] = BucketMirror(bucket_url)
        return self._mirrors[bucket_url].get_local_path(url)

    def _find_mirror(self, path: Path) -> BucketMirror | None:
        return next((mirror for mirror in self._mirrors.values() if path.is_relative_to(mirror.root)), None)

    def _resolve_archives(self, path: Path) -> Path:
        """Replace each archive in `path`, nested ones included, with its extracted directory."""
        archive_path = _find_archive(path)
        if not archive_path:
            return path
        if not archive_path.is_file():
            directory = archive_path.with_name(get_nested_directory_name(archive_path.name))
            if not (find_origin(directory) and directory.is_dir()) or self._find_mirror(directory):
                return path
            # A nested archive is extracted with the outer one, without repeating its name as in cats/cats/.
            parts = path.relative_to(archive_path).parts
            if parts[:1] == (directory.name,) and not (directory / directory.name).exists():
                parts = parts[1:]
            return self._resolve_archives(directory.joinpath(*parts))
        self.fetch([archive_path])
        with _translate_read_errors():
            directory = self._stage_archive(archive_path.absolute(), self._options.encoding)
            return self._resolve_archives(directory / path.relative_to(archive_path))


def _find_archive(path: Path) -> Path | None:
    """Return the outermost archive in `path`, such as photos.zip in photos.zip/labels.csv."""
    for depth, part in enumerate(path.parts, 1):
        if ARCHIVE_SUFFIX.search(part) and not (prefix := Path(*path.parts[:depth])).is_dir():
            return prefix
    return None


def _find_dataset_in_archive(directory: Path) -> Path:
    """Return an extracted archive's label table if it has exactly one, or else its dataset directory."""
    renamed_members = find_renamed_members(directory)
    files = [file for file in walk_files(directory) if file not in renamed_members]
    while len(child_names := {file.relative_to(directory).parts[0] for file in files}) == 1:
        child = directory / child_names.pop()
        is_class_directory = all(file.parent == child and has_image_suffix(file.name) for file in files)
        if not child.is_dir() or is_class_directory or parse_split_name(child.name):
            break
        directory = child
    images = [file for file in files if has_image_suffix(file.name)]
    sampled_images = images[:: len(images) // _IMAGE_SAMPLE_SIZE + 1]
    tables = [file for file in files if file.parent == directory and file.suffix.lower() in _TABLE_SUFFIXES]
    label_tables = [table for table in tables if _contains_image_names(table, sampled_images)]
    has_class_directories = len({image.parent for image in images}) > 1
    if len(label_tables) != 1 and not has_class_directories:
        label_tables = [table for table in tables if table.suffix.lower() != ".txt"]
    return label_tables[0] if len(label_tables) == 1 else directory


def _contains_image_names(table: Path, images: Sequence[Path]) -> bool:
    if not images or table.stat().st_size > MAX_TABLE_BYTES:
        return False
    content = table.read_bytes()
    return all(os.fsencode(image.name) in content for image in images)


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MtlError(f"{error.filename} can't be read: {error.strerror}. Check the path.") from None
