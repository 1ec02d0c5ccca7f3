"""Cell text that keeps what its source format says about its meaning. Each type compares as a plain `str`."""

import json
from collections.abc import Iterable


class TypedNumber(str):
    """A number from a typed format, such as Parquet. Its point is a decimal mark in any locale."""

    __slots__ = ()

    def strip(self, chars: str | None = None, /) -> str:
        """Keep the type, which `str.strip` would drop."""
        return self if chars is None else super().strip(chars)


class LocalizedText(str):
    """Text from a file whose delimiter suggests a locale with a decimal comma."""

    __slots__ = ()


class EmptySelection(str):
    """The empty cell of a submitted form with no choice selected: the empty set, or else a missing value."""

    __slots__ = ()


def encode_row(cells: Iterable[str]) -> bytes:
    """Serialize a row as a line of JSON, in which a `TypedNumber` is a number."""
    values = (cell if isinstance(cell, TypedNumber) else json.dumps(cell) for cell in cells)
    return f"[{', '.join(values)}]\n".encode()


def decode_row(line: str) -> list[str]:
    """Invert `encode_row`."""
    cells: list[str] = _ROW_DECODER.decode(line)
    return cells


_ROW_DECODER = json.JSONDecoder(parse_float=TypedNumber, parse_int=TypedNumber)
