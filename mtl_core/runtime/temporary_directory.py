"""Temporary directories for the files that are uploaded to a store or downloaded from one."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtl_core.errors import MtlError, StoreError

# MLflow, SQLAlchemy and shutil keep the system's message, but neither the OSError nor its errno.
_DISK_FULL_MESSAGES = (
    *(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    "not enough space on the disk",  # Windows
    "database or disk is full",  # SQLite
    "No usable temporary directory",  # tempfile
)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Create a temporary directory, and remove it after the block.

    A full disk is attributed to this directory, so a write to any other disk must raise its own MtlError.
    """
    with (
        translate_temporary_directory_errors(),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
    ):
        yield Path(directory)


@contextmanager
def translate_temporary_directory_errors() -> Iterator[None]:
    """Raise StoreError for a full disk, in a block that writes only to the system's temporary directory."""
    try:
        yield
    except MtlError:
        raise
    except Exception as error:
        cause = next((message for message in _DISK_FULL_MESSAGES if message in str(error)), None)
        if cause is None:
            raise
        location = (
            f" {tempfile.tempdir}" if tempfile.tempdir else ""
        )  # `gettempdir` raises if none is usable.
        raise StoreError(
            f"The temporary directory{location} can't be written: {cause}.\n"
            "Free disk space there, or set TMPDIR to another directory."
        ) from None
