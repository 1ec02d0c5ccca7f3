"""Limits on the size of the input data. The pixel limit is enforced by image decoding."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from mtl_core.errors import MtlError

MAX_ROWS = 1_000_000
MAX_LABELS = 20_000
MAX_TABLE_BYTES = 10**9

_MAX_HEADER_LINES = 100  # Title and header lines are read with the rows, but do not count as rows.


def collect_rows[T](rows: Iterable[T], source: Path) -> list[T]:
    """Return `rows` as a list, or raise MtlError as soon as they exceed MAX_ROWS."""
    collected = list(islice(rows, MAX_ROWS + _MAX_HEADER_LINES + 1))
    check_row_count(len(collected) - _MAX_HEADER_LINES, source)
    return collected


def check_row_count(row_count: int, source: Path) -> None:
    """Raise MtlError if `row_count` exceeds MAX_ROWS."""
    if row_count > MAX_ROWS:
        raise MtlError(f"{source} has more than {MAX_ROWS:,} rows, which is the limit. Use a sample of it.")
