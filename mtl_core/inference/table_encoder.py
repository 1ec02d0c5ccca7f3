"""Encoding of table inputs as features. A missing number or an unseen category gets the mean, 0."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .item_schema import CATEGORY, NUMBER
from .task import Floats

# Includes the text that pandas reads as NaN, so that a value means the same before and after `read_csv`.
_MISSING_MARKERS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_MISSING_NUMBER_MARKERS = {"", "-", "--", ".", "?", "unknown"}
_DECIMAL_PATTERN = re.compile(r"\+?(?P<sign>-?)0*(?P<whole>\d+)(?:\.(?P<fraction>\d*?)0*)?")


class InputError(ValueError):
    """An item or input column is missing, or has an invalid value."""


def normalize_category(value: object) -> str:
    """Return the canonical text of a category, or "" if it is missing. 2134, 2134.0 and "02134" are equal."""
    if not pd.api.types.is_scalar(value):
        raise InputError(f"a cell has type {type(value).__name__}; expected one number or string")
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    if text.casefold() in _MISSING_MARKERS:
        return ""
    if match := _DECIMAL_PATTERN.fullmatch(text):
        return match["sign"] + match["whole"] + (f".{match['fraction']}" if match["fraction"] else "")
    return text


def parse_number(value: object) -> float:
    """Return a finite number, or NaN if `value` is missing."""
    text = str(int(value)) if isinstance(value, bool | np.bool_) else normalize_category(value)
    if text.casefold() in _MISSING_NUMBER_MARKERS:
        return math.nan
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise InputError(f"{text[:40]!r} is not a finite number. Pass a number such as 1200.5, or null")


@dataclass(frozen=True)
class NumberEncoder:
    """Piecewise linear functions of a number, constant beyond the outer knots, then a missing indicator."""

    knots: Floats  # (knots,), strictly ascending
    values: Floats  # (knots, functions)

    @property
    def width(self) -> int:
        return int(self.values.shape[1]) + 1

    def parse(self, cells: Iterable[object]) -> Floats:
        """Return the (rows,) numbers, with NaN for a missing one."""
        return np.array([parse_number(cell) for cell in cells], float)

    def encode(self, numbers: Floats) -> Floats:
        """Return the (rows, width) features of the result of `parse`."""
        is_present = np.equal(numbers, numbers)[:, None]
        functions = [np.interp(numbers, self.knots, ys)[:, None] for ys in self.values.T]
        present = np.where(is_present, np.concatenate(functions, axis=1), 0.0)
        return np.concatenate([present, 1 - is_present.astype(np.float64)], axis=1)

    def to_dict(self) -> dict[str, Any]:
        return {"type": NUMBER, "knots": self.knots.tolist(), "values": self.values.tolist()}


@dataclass(frozen=True)
class CategoryEncoder:
    """A centered one-hot encoding. The category "" stands for a missing value."""

    categories: tuple[str, ...]  # the most frequent first
    frequencies: Floats

    @property
    def width(self) -> int:
        return len(self.categories)

    def parse(self, cells: Iterable[object]) -> Floats:
        """Return the (rows,) category indices, or -1. Case matters only between two known categories."""
        indices = {text.casefold(): index for index, text in reversed(list(enumerate(self.categories)))}
        indices |= {text: index for index, text in enumerate(self.categories)}
        texts = map(normalize_category, cells)
        return np.array([indices.get(text, indices.get(text.casefold(), -1)) for text in texts], float)

    def encode(self, indices: Floats) -> Floats:
        """Return the (rows, width) features of the result of `parse`."""
        one_hot = np.equal(indices[:, None], np.arange(self.width)).astype(np.float64)
        return np.where(indices[:, None] >= 0, one_hot - self.frequencies, 0.0)

    def to_dict(self) -> dict[str, Any]:
        return {"type": CATEGORY, "categories": self.categories, "frequencies": self.frequencies.tolist()}


type ColumnEncoder = NumberEncoder | CategoryEncoder


def load_column_encoder(stored: Mapping[str, Any]) -> ColumnEncoder:
    """Return the encoder whose `to_dict` gave `stored`."""
    if stored["type"] == NUMBER:
        return NumberEncoder(np.array(stored["knots"]), np.array(stored["values"]))
    return CategoryEncoder(tuple(stored["categories"]), np.array(stored["frequencies"]))


def parse_columns(
    encoders: Mapping[str, ColumnEncoder], columns: Mapping[str, Iterable[object]], row_count: int
) -> Floats:
    """Return the (rows, columns) numbers and category indices, in the order of `encoders`."""
    values = np.empty((row_count, len(encoders)))
    for index, (name, encoder) in enumerate(encoders.items()):
        try:
            values[:, index] = encoder.parse(columns[name])
        except InputError as error:
            raise InputError(f"In the input column {name!r}, {error}.") from None
    return values
