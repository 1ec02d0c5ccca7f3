"""Atomic writes of a command's output file, which never overwrite a file that the user made or edited."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mtl_core.errors import MtlError
from mtl_core.settings.loading import get_cache_directory


def check_replaceable(path: Path, command: str) -> None:
    """Raise an `MtlError` if `path` has content, unless `mtl COMMAND` wrote exactly that content there."""
    with _translate_write_errors(path):
        if path.is_dir():
            raise MtlError(f"The output path {path} is a directory. Pass a file name.")
        if not path.is_file():
            return
        if not os.access(path, os.W_OK):
            raise MtlError(f"The output file {path} is read-only. Choose another file.")
        if path.stat().st_size and _hash_file(path) not in _read_recorded_digests(path, command):
            raise MtlError(
                f"{path} already exists, and `mtl {command}` has no record of writing it, or it was edited "
                "since. Choose another file, or move this one."
            )


@contextmanager
def open_output_file(path: Path, command: str) -> Iterator[BinaryIO]:
    """Open a stream whose content atomically replaces `path` when the block ends without an error."""
    check_replaceable(path, command)
    with _translate_write_errors(path):
        if path.exists() and not path.is_file():  # A pipe or a device has no content to lose.
            with path.open("wb") as stream:
                yield stream
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".mtl-{uuid.uuid4().hex}.partial")
        try:
            with temporary_path.open("xb") as stream:
                with suppress(OSError):  # The target may not exist, and some file systems have no modes.
                    shutil.copymode(target, temporary_path)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            check_replaceable(path, command)  # The block may have run for hours.
            _record_digest(path, command, _hash_file(temporary_path))
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)


def load_output_file_filter() -> Callable[[str], bool]:
    """Return a predicate for the resolved paths of the unedited files that `open_output_file` wrote."""
    records: dict[str, list[Path]] = {}
    with suppress(OSError):
        for record in (get_cache_directory() / "written").iterdir():
            records.setdefault(record.name.rpartition("-")[2], []).append(record)

    def is_output_file(path: str) -> bool:
        if not records or not (matches := records.get(hashlib.sha256(os.fsencode(path)).hexdigest())):
            return False
        try:
            digests = [
                digest for record in matches for digest in record.read_text("ascii", "replace").split()
            ]
            return Path(path).is_file() and _hash_file(Path(path)) in digests
        except OSError:
            return False

    return is_output_file


def _record_digest(path: Path, command: str, digest: str) -> None:
    """Record `digest` and the current file's, so that a kill before the rename leaves `path` replaceable."""
    digests = [digest, _hash_file(path)] if path.is_file() else [digest]
    record_path = _get_record_path(path, command)
    with suppress(OSError):  # Without a record the output is still valid, but can't be replaced later.
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_text("\n".join(digests), "ascii")


def _read_recorded_digests(path: Path, command: str) -> list[str]:
    try:
        return _get_record_path(path, command).read_text("ascii", "replace").split()
    except OSError:
        return []


def _get_record_path(path: Path, command: str) -> Path:
    return (
        get_cache_directory() / "written" / f"{command}-{hashlib.sha256(bytes(path.resolve())).hexdigest()}"
    )


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # The reader closed the pipe, and click exits silently.
    except OSError as error:
        raise MtlError(f"{path} can't be written: {error.strerror}. Choose another file.") from error
