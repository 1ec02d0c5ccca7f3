"""Escaping of text for a terminal, where a label or a file name could otherwise move the cursor."""

import io
import re
from typing import TextIO, cast

# C0 and C1 controls other than tab and newline, and the bidirectional overrides, which reorder a line.
_CONTROL_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace each control character with its Python escape sequence. The function is idempotent."""
    return _CONTROL_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_if_terminal(stream: TextIO) -> TextIO:
    """Return a writer that escapes control characters if `stream` is a terminal, and else `stream`."""
    return cast(TextIO, _EscapingWriter(stream)) if stream.isatty() else stream


class _EscapingWriter(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(escape_control_characters(text))
        return len(text)
