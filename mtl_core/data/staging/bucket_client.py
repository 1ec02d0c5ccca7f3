"""Requests to one bucket or Hugging Face repository through fsspec, with retries and error translation."""

import posixpath
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mtl_core.errors import MtlError, StoreError
from mtl_core.runtime.retries import call_with_retries
from mtl_core.settings.types import EXTRA_BY_URL_SCHEME

_RETRY_DELAYS = (0.2, 1, 3)  # seconds
# Each fsspec driver has a different field that changes with an object's content. Timestamps are a fallback.
_VERSION_FIELDS = ("ETag", "etag", "md5Hash", "generation", "blob_id", "xet_hash", "mtime", "created")
# The revision of the Hub's Parquet conversion, or of a pull request, contains slashes.
_HUB_REPOSITORY_URL = re.compile(
    r"hf://((datasets|spaces|buckets)/)?[^/]+/[^/@]+(@(refs/(convert|pr)/)?[^/]+)?"
)


class AccessDeniedError(StoreError):
    """The credentials don't permit a request."""


class RemoteObject(NamedTuple):
    name: str  # relative to the bucket
    version: str
    size: int


def get_bucket_url(url: str) -> str:
    """Return the URL of the bucket, or of the Hugging Face repository, that contains `url`."""
    match = _HUB_REPOSITORY_URL.match(url)
    return match[0] if match else "/".join(url.split("/")[:3])


class BucketClient:
    """A connection to a bucket. Names are relative to the bucket, and "" is its root."""

    def __init__(self, bucket_url: str) -> None:
        self._bucket_url = bucket_url
        self._file_system, self._key_prefix = _connect(bucket_url)

    def list_objects(self, name: str) -> list[RemoteObject]:
        """Return the object `name`, or all objects under it.

        The result is empty only if the bucket is visible and has no such object.
        """
        try:
            listing = self._send_request(lambda: self._request_listing(name), name)
        except FileNotFoundError:
            listing = {}
        if not listing:
            self._require_bucket()
        return [
            RemoteObject(key.removeprefix(f"{self._key_prefix}/"), _get_version(metadata), metadata["size"])
            for key, metadata in listing.items()
            if metadata["type"] == "file" and not key.endswith("/")
        ]

    def download(self, name: str, path: Path) -> None:
        """Write the object to `path`. Raise `FileNotFoundError` if it no longer exists."""
        self._send_request(lambda: self._file_system.get_file(self._get_key(name), str(path)), name)

    def _request_listing(self, name: str) -> Mapping[str, Any]:
        key, metadata = self._get_key(name), None
        if name:
            with suppress(PermissionError):  # A policy for the prefix `key/` doesn't cover `key`.
                metadata = self._file_system.info(key)
        if metadata and metadata["type"] == "file" and metadata["size"]:
            return {key: metadata}
        try:  # An empty object may be a directory's marker.
            listing = self._file_system.find(key, detail=True)
        except PermissionError:
            # Under a policy for a prefix, S3 reports a missing object as denied.
            if name and key not in self._file_system.ls(posixpath.dirname(key), detail=False):
                return {}
            raise
        if isinstance(listing, Mapping):
            return listing
        return {key: metadata} if metadata else {}  # adlfs returns a list for a single blob.

    def _require_bucket(self) -> None:
        """Raise if the bucket is not found, since its objects may then be hidden instead of deleted."""
        try:
            with suppress(AccessDeniedError):  # It exists, and the credentials are limited to a prefix.
                self._send_request(lambda: self._file_system.info(self._key_prefix), "")
        except FileNotFoundError:
            credentials = "HF_TOKEN" if self._bucket_url.startswith("hf://") else "the credentials"
            raise StoreError(
                f"{self._bucket_url} does not exist, or is private. Check the URL, and set {credentials} in "
                "your environment. The files fetched so far stay in the cache."
            ) from None

    def _get_key(self, name: str) -> str:
        return f"{self._key_prefix}/{name}" if name else self._key_prefix

    def _send_request[T](self, request: Callable[[], T], name: str) -> T:
        """Call `request` with retries. Raise any error but `FileNotFoundError` as a `StoreError`."""
        try:
            return call_with_retries(request, _RETRY_DELAYS, _is_retryable)
        except FileNotFoundError:
            raise
        except Exception as error:  # Each driver has different exception types.
            raise _make_store_error(f"{self._bucket_url}/{name}".rstrip("/"), error) from None


def _connect(bucket_url: str) -> tuple[Any, str]:
    """Return the fsspec file system, and the prefix of the bucket's keys."""
    import fsspec

    try:
        # A cached instance would reuse listings from an earlier call.
        file_system, key_prefix = fsspec.url_to_fs(bucket_url, skip_instance_cache=True)
    except ImportError:
        extra = EXTRA_BY_URL_SCHEME[bucket_url.partition("://")[0]]
        raise MtlError(f"{bucket_url} needs a driver. Install it: pip install 'mtl-core[{extra}]'") from None
    except Exception as error:
        raise _make_store_error(bucket_url, error) from None
    return file_system, key_prefix.rstrip("/")


def _is_retryable(error: Exception) -> bool:
    return not isinstance(error, FileNotFoundError | PermissionError)


def _get_version(metadata: Mapping[str, Any]) -> str:
    """Return a string that changes with the object. With no version field, it changes on every call."""
    version = next((metadata[field] for field in _VERSION_FIELDS if metadata.get(field)), time.time())
    return f"{metadata['size']} {version}"


def _make_store_error(url: str, error: Exception) -> StoreError:
    # A driver may quote the request, whose query can contain a signature.
    reason = re.sub(r"\?\S+", "", " ".join(str(error).split())).rstrip(".") or type(error).__name__
    error_type = AccessDeniedError if isinstance(error, PermissionError) else StoreError
    credentials = "the credentials (HF_TOKEN)" if url.startswith("hf://") else "the credentials"
    return error_type(
        f"{url} can't be read: {reason}. Check the network, and that {credentials} in your environment "
        "have permission to list and read it. The files fetched so far stay in the cache."
    )
