"""A directory of generated files, in which a file that the user made or edited is never overwritten."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from mtl_core.errors import MtlError

MANIFEST_FILE = ".mtl-written"
_MANIFEST_HEADER = "mtl-core written files, format 1"


class OutputDirectory:
    """A thread-safe writer. Its manifest of digests identifies the files that are generated and unedited."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._manifest_path = directory / MANIFEST_FILE
        self._write_lock = threading.Lock()
        has_manifest = self._manifest_path.exists()
        lines = self._manifest_path.read_text("ascii", "replace").splitlines() if has_manifest else []
        if lines and not _MANIFEST_HEADER.startswith(lines[0]):  # A kill may have truncated the header.
            raise MtlError(
                f"{directory} was written by a newer mtl-core. Upgrade, or choose another directory."
            )
        if len(lines) < 2:
            self._manifest_path.write_text(_MANIFEST_HEADER, "ascii")
        self._digests = set(lines)

    def is_generated(self, name: str, generation_key: str | None = None) -> bool:
        """Return whether the file is unchanged since `write_file`, with `generation_key` if one is passed."""
        path = self._directory / name
        if path.is_symlink() or not path.is_file():
            return False
        return _compute_digest(name, path.read_bytes(), generation_key) in self._digests

    def check_replaceable(self, name: str) -> None:
        """Raise an `MtlError` if `name` exists and is not an unedited generated file."""
        path = self._directory / name
        if path.exists(follow_symlinks=False) and not self.is_generated(name):
            raise MtlError(
                f"{path} already exists, and mtl didn't write it, or it was edited since. "
                "Move it, or choose another directory."
            )

    def write_file(self, name: str, content: bytes, generation_key: str | None = None) -> None:
        """Write `name` atomically. `generation_key` identifies the parameters that produced `content`."""
        self.check_replaceable(name)
        path = self._directory / name
        temporary_path = self._directory / f"{MANIFEST_FILE}.partial"
        path.parent.mkdir(parents=True, exist_ok=True)
        digests = {_compute_digest(name, content, key) for key in (None, generation_key)}
        with self._write_lock:
            # The manifest is updated first, so an interruption leaves no file that looks like the user's.
            with self._manifest_path.open("a", encoding="ascii") as manifest:
                manifest.writelines(f"\n{digest}" for digest in sorted(digests - self._digests))
            self._digests |= digests
            temporary_path.write_bytes(content)
            temporary_path.replace(path)


@contextmanager
def open_output_directory(directory: Path) -> Iterator[OutputDirectory]:
    """Create and lock `directory`. A second process blocks until the first has finished."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f"{MANIFEST_FILE}.lock"):
            yield OutputDirectory(directory)
    except OSError as error:
        raise MtlError(
            f"{directory} can't be written: {error.strerror}. Choose another directory."
        ) from error


def load_generated_file_filter(directory: Path) -> Callable[[Path], bool]:
    """Return a predicate for the unedited generated files under `directory`. It writes nothing."""
    digests: set[str] = set()
    with suppress(OSError):
        digests.update((directory / MANIFEST_FILE).read_text("ascii", "replace").splitlines())

    def is_generated(path: Path) -> bool:
        try:
            name = path.relative_to(directory).as_posix()
            return path.is_file() and _compute_digest(name, path.read_bytes(), None) in digests
        except OSError:
            return False

    return is_generated


def _compute_digest(name: str, content: bytes, generation_key: str | None) -> str:
    return hashlib.sha256(ascii((name, generation_key)).encode() + content).hexdigest()[:32]
