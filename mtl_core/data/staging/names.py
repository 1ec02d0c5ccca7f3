"""Conversion of the names in archives and buckets to paths that a local file system accepts."""

import hashlib
import os
import posixpath
from collections.abc import Iterable

_MAX_NAME_BYTES = 255
_MAX_SUFFIX_BYTES = 16
_HASH_LENGTH = 12


def split_untrusted_path(name: str) -> list[str] | None:
    """Split `name` into relative path components. Return None if it could escape its base directory."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
    has_drive = os.name == "nt" and ":" in name
    return None if ".." in parts or "\0" in name or has_drive else list(map(shorten_file_name, parts))


def is_hidden_path(parts: Iterable[str]) -> bool:
    """Return whether a relative path is hidden, or is the metadata that macOS adds to a zip."""
    return any(part.startswith(".") or part == "__MACOSX" for part in parts)


def shorten_file_name(name: str) -> str:
    """Return `name`, or if it exceeds 255 bytes, its start, a hash of all of it, and its suffix."""
    encoded_name = name.encode(errors="surrogatepass")
    if len(encoded_name) <= _MAX_NAME_BYTES:
        return name
    suffix = posixpath.splitext(name)[1]
    if not suffix.isascii() or len(suffix) > _MAX_SUFFIX_BYTES:
        suffix = ""
    ending = f"~{hashlib.sha256(encoded_name).hexdigest()[:_HASH_LENGTH]}{suffix}"
    return encoded_name[: _MAX_NAME_BYTES - len(ending)].decode(errors="ignore") + ending
