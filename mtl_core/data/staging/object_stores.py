"""A local mirror of an object store's bucket.

Listing creates empty placeholder files, so that the readers see every name and only used files are fetched.
"""

import os
from collections.abc import Container, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mtl_core.data.staging.bucket_client import BucketClient, RemoteObject
from mtl_core.data.staging.names import split_untrusted_path
from mtl_core.data.staging.origins import Origin
from mtl_core.data.staging.stage import Stage, compute_stage_key
from mtl_core.errors import MtlError
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_byte_size

_MAX_CONCURRENT_REQUESTS = 16
_MAX_QUEUED_DOWNLOADS = 1024


class BucketMirror:
    """A bucket's stage. Its methods take and return local paths under `root`."""

    def __init__(self, bucket_url: str) -> None:
        self._bucket_url = bucket_url
        self._stage = Stage(compute_stage_key(bucket_url))
        self._client = BucketClient(bucket_url)
        self.root = self._stage.directory / bucket_url.rpartition("/")[2]
        self._objects: dict[Path, RemoteObject] = {}
        self._remote_names: dict[Path, str] = {}  # of the paths that the user passed, before shortening
        self._listed_paths: set[Path] = set()
        with self._stage.lock():
            self._stage.write_origin(Origin(bucket_url, self.root.name))

    def get_local_path(self, url: str) -> Path:
        name = url.removeprefix(self._bucket_url)
        parts = split_untrusted_path(name)
        if parts is None:
            raise MtlError(f"The URL {url} contains '..'. Pass the normalized path.")
        remote_parts = [part for part in name.split("/") if part not in ("", ".")]
        if parts != remote_parts:
            for depth in range(1, len(parts) + 1):
                self._remote_names[self.root.joinpath(*parts[:depth])] = "/".join(remote_parts[:depth])
        return self.root.joinpath(*parts)

    def is_listed(self, path: Path) -> bool:
        """Return whether this instance has listed `path` or one of its ancestors."""
        return path in self._objects or not self._listed_paths.isdisjoint([path, *path.parents])

    def sync_listings(self, paths: Iterable[Path]) -> None:
        """List these files and directories in the store, and make the local names match."""
        unlisted_paths = [path for path in dict.fromkeys(paths) if not self.is_listed(path)]
        if not unlisted_paths:
            return
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            listings = list(pool.map(self._list_objects, unlisted_paths))
        with self._stage.lock():
            for path, listing in zip(unlisted_paths, listings, strict=True):
                self._apply_listing(path, listing)

    def fetch(self, paths: Iterable[Path]) -> None:
        """Download the listed objects among `paths` whose local copy is missing or outdated."""
        objects = {path: self._objects[path] for path in paths if path in self._objects}
        if not objects:
            return
        with self._stage.lock() as stage:
            missing_paths = [
                path
                for path, remote_object in objects.items()
                if not stage.has_file(self._get_stage_name(path), remote_object.version)
            ]
            if not missing_paths:
                return
            total_bytes = sum(objects[path].size for path in missing_paths)
            stage.reserve_space(total_bytes)
            title = f"Fetching {format_byte_size(total_bytes)} from {self._bucket_url}"
            with (
                ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool,
                progress.show_progress_bar(title, len(missing_paths)) as update_progress,
            ):
                downloads = pool.map(self._download, missing_paths, buffersize=_MAX_QUEUED_DOWNLOADS)
                for completed_count, _ in enumerate(downloads, 1):
                    update_progress(completed_count)

    def _list_objects(self, path: Path) -> list[RemoteObject]:
        return self._client.list_objects(self._get_remote_name(path))

    def _get_remote_name(self, path: Path) -> str:
        return self._remote_names.get(path) or "/".join(path.relative_to(self.root).parts)

    def _apply_listing(self, listed_path: Path, listing: Iterable[RemoteObject]) -> None:
        """Delete stale files under `listed_path`, and create a placeholder for each new object."""
        objects = {
            self.root.joinpath(*parts): remote_object
            for remote_object in listing
            if (parts := split_untrusted_path(remote_object.name))
        }
        parents = {path.parent for path in objects}
        directories = {directory for parent in parents for directory in (parent, *parent.parents)}
        # Some tools mark a directory with an empty object of the same name.
        objects = {path: remote_object for path, remote_object in objects.items() if path not in directories}
        _remove_stale_files(listed_path, objects)
        for directory in sorted(path for path in directories if path.is_relative_to(self.root)):
            if directory.is_file():
                directory.unlink()
            directory.mkdir(exist_ok=True)
        for path in objects:
            if not path.exists():
                path.touch()
        self._objects |= objects
        self._listed_paths.add(listed_path)

    def _download(self, path: Path) -> None:
        remote_object, temporary_path = self._objects[path], self._stage.make_temporary_path()
        try:
            self._client.download(remote_object.name, temporary_path)
        except FileNotFoundError:  # It was deleted after the listing, and is reported like any missing file.
            path.unlink(missing_ok=True)
        else:
            self._stage.add_file(temporary_path, self._get_stage_name(path), remote_object.version)

    def _get_stage_name(self, path: Path) -> str:
        return path.relative_to(self._stage.directory).as_posix()


def _remove_stale_files(root: Path, current_paths: Container[Path]) -> None:
    if root.is_file() and root not in current_paths:
        root.unlink()
    for directory, _, file_names in os.walk(root, topdown=False):
        for path in (Path(directory, name) for name in file_names):
            if path not in current_paths:
                path.unlink()
        with suppress(OSError):  # The directory is not empty.
            Path(directory).rmdir()
