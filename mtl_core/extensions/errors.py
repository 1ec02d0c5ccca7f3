"""Errors in users' code. Unlike other errors that users can fix, they are shown with their traceback."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import dropwhile
from pathlib import Path

from mtl_core.errors import MtlError

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_MAX_FRAME_COUNT = 8


class ExtensionError(MtlError):
    """A user's code raised an exception, or returned a value that its protocol doesn't allow."""


@contextmanager
def translate_extension_errors(description: str) -> Iterator[None]:
    """Raise `ExtensionError` for an exception in the block, with the frames from the user's code on."""
    try:
        yield
    except MtlError:
        raise
    except Exception as error:
        frames = list(dropwhile(_is_internal, traceback.extract_tb(error.__traceback__)))
        lines = [f"{description} raised {type(error).__name__}: {error}\n"]
        if frames:
            lines += [
                "Traceback (most recent call last):\n",
                *traceback.format_list(frames[:_MAX_FRAME_COUNT]),
            ]
        raise ExtensionError("".join(lines).rstrip()) from error


def _is_internal(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    return path.is_relative_to(_PACKAGE_DIRECTORY) or "importlib" in frame.filename or path.stem == "pkgutil"
