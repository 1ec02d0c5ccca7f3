"""CSV output that is escaped against formula injection in spreadsheet programs."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

from mtl_core.errors import MtlError

# A formula that already starts with apostrophes gets one more, so that unescaping always removes exactly one.
_FORMULA = re.compile(r"['\s]*(?![+-]\d+(?:\.\d+)?(?:[eE][+-]?\d+)?\Z)[=+\-@＝＋－＠]")
# A spreadsheet may treat any of these as a delimiter, and the text after it could be a formula.
_NEEDS_QUOTES = re.compile(r'[",;\t|\r\n]|^ ')


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` lazily. `None` and NaN become empty cells. Open files with `newline=""`."""
    for row in chain([header], rows):
        stream.write(",".join(map(_format_cell, row)) + "\n")


def encode_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return a table of images as a UTF-8 file that a spreadsheet program opens correctly."""
    stream = io.StringIO()
    write_csv(stream, header, rows)
    try:
        return stream.getvalue().encode(
            "utf-8-sig"
        )  # Without the byte order mark, Excel garbles non-Latin text.
    except UnicodeEncodeError as error:
        context = error.object[max(error.start - 40, 0) : error.end + 20]
        raise MtlError(
            f"A file name is not valid UTF-8, so the table can't contain it: {context!a}. Rename the file."
        ) from None


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def is_missing(value: object) -> bool:
    """Return whether `value` is `None` or a NaN of any numeric type."""
    return value is None or value != value


def _format_cell(value: object) -> str:
    text = "" if is_missing(value) else str(value)
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
