"""Parse numeric cells, which may have a currency, a unit and locale-specific separators."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from mtl_core.data.readers.cell_text import TypedNumber
from mtl_core.data.readers.decimal_marks import Matches, find_valid_decimal_marks, infer_decimal_mark
from mtl_core.data.readers.label_normalization import SPREADSHEET_ERRORS
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import normalize_characters, normalize_text

MISSING_NUMBER_MARKERS = {
    *("", "-", "--", ".", "?", "na", "n/a", "nan", "<na>", "null", "none", "unknown"),
    *SPREADSHEET_ERRORS,
}

NUMBER_PATTERN = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥₹]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[0-9]+(?:[.,' _][0-9]+)*|[.,][0-9]+)\.?(?P<exponent>[eE][-+]?[0-9]{1,3})?"
    r" ?(?P<unit>(?:[^\W\d_]|[%‰°/$€£¥₹]){0,12}|(?i:[cmk]?m[23]))\.?"
)
_SCALE_SUFFIXES = {
    *("k", "m", "b", "mn", "mio", "bn", "thousand", "million", "billion", "lakh", "crore"),
    *("千", "万", "萬", "亿", "億", "%", "‰"),
}
# A unit of at most this length is a symbol, whose case is significant: mW and MW, Mb and MB, cal and Cal.
_MAX_SYMBOL_LENGTH = 4
_CASELESS_UNITS = {
    *("k", "kg", "km", "cm", "lb", "oz", "in", "inch", "ft", "feet", "mile", "px", "eur", "usd", "gbp"),
    *("y", "yr", "year", "week", "day", "hr", "hour", "min", "sec", "°c", "°f"),
}


def parse_number_cells(
    task_name: str, cells: Sequence[str], locate_cell: Callable[[str], str], alternative: str = ""
) -> tuple[list[str], list[str]]:
    """Return each cell as `repr(float)`, or "" if it is missing, and notes on how they were read.

    `locate_cell` returns the file and line of a cell value, for error messages. `alternative` is the fix
    for a column that isn't numeric, if it is no task.
    """
    matches = _match_numbers(
        task_name, cells, locate_cell, alternative or f"declare the task as {task_name}:label"
    )
    text_matches = {
        cell: matches[cell] for cell in cells if cell in matches and not isinstance(cell, TypedNumber)
    }
    decimal_mark = infer_decimal_mark(task_name, text_matches, locate_cell)
    unit = _infer_unit(task_name, matches, locate_cell)
    text_values = {cell: _convert_to_float(match, decimal_mark) for cell, match in text_matches.items()}
    values = [float(cell) if isinstance(cell, TypedNumber) else text_values.get(cell) for cell in cells]
    for cell, value in zip(cells, values, strict=True):
        if value and not math.isfinite(value):
            raise MtlError(
                f"{locate_cell(cell)}: {cell!r} in {task_name} is too large for a 64-bit float. "
                "Correct it, or leave the cell empty."
            )

    notes = [f"Read {task_name} in the unit {unit!r}."] if unit else []
    if decimal_mark == ",":
        example = next(cell for cell, match in text_matches.items() if re.search("[.,]", match["digits"]))
        notes.append(
            f"Read the commas in {task_name} as decimal marks: {example!r} is {text_values[example]}."
        )
    if missing_markers := sorted(set(cells) - matches.keys() - {""}):
        notes.append(f"Took {format_list(map(repr, missing_markers))} in {task_name} as missing.")
    # Adding zero turns -0.0 into 0.0.
    return ["" if value is None else repr(value + 0.0) for value in values], notes


def _match_numbers(
    task_name: str, cells: Sequence[str], locate_cell: Callable[[str], str], alternative: str
) -> Matches:
    """Match each distinct, non-missing cell. Raises MtlError for one that is a number in neither locale."""
    matches, invalid_cells = {}, []
    for cell in dict.fromkeys(cells):
        match = NUMBER_PATTERN.fullmatch(normalize_characters(cell))
        if match and find_valid_decimal_marks(match) and not _is_misleading(cell, match):
            matches[cell] = match
        elif normalize_text(cell) not in MISSING_NUMBER_MARKERS:
            invalid_cells.append(cell)
    if invalid_cells:
        raise MtlError(
            f"{locate_cell(invalid_cells[0])}: {task_name} has cells that are not numbers: "
            f"{format_list(map(repr, invalid_cells))}. Write one number per cell, such as 1200.5 or 1e3, "
            f"or leave it empty, or {alternative}."
        )
    return matches


def _is_misleading(cell: str, match: re.Match[str]) -> bool:
    """Return whether `match` has two signs, or digits that `cell` has as superscripts or other symbols."""
    if match["sign"] and match["inner_sign"]:
        return True
    return not cell.isascii() and any(
        unicodedata.category(character) in ("No", "Nl") and not previous.isalpha()  # m² is a unit.
        for previous, character in zip(f" {cell}", cell, strict=False)
    )


def _convert_to_float(match: re.Match[str], decimal_mark: str) -> float:
    digits = re.sub(rf"[^\d{decimal_mark}]", "", match["digits"]).replace(",", ".")
    sign = "-" if "-" in (match["sign"], match["inner_sign"]) else ""
    return float(sign + digits + (match["exponent"] or ""))


def _infer_unit(task_name: str, matches: Matches, locate_cell: Callable[[str], str]) -> str:
    """Return the column's single unit. A cell may omit it unless it is a scale, as in 900 with 1.2k."""
    example_by_unit: dict[str, str] = {}
    has_scale = False
    for cell, match in matches.items():
        unit = match["unit"] and _normalize_unit(match["unit"])
        has_scale |= unit.casefold().strip("$€£¥₹") in _SCALE_SUFFIXES
        example_by_unit.setdefault(match["currency"] + unit, cell)
    if not has_scale:
        example_by_unit.pop("", None)
    if len(example_by_unit) > 1:
        first, second, *_ = example_by_unit.values()
        raise MtlError(
            f"{locate_cell(second)}: {task_name} mixes units: {first!r} and {second!r}. "
            "Convert all values to one unit, with one spelling."
        )
    return next(iter(example_by_unit), "")


def _normalize_unit(unit: str) -> str:
    """Drop a plural `s`, and fold the case of all but symbols."""
    singular = re.sub(r"(?<=\w\w)[sS]$", "", unit)
    is_word = len(singular) > _MAX_SYMBOL_LENGTH and singular.isalpha()
    return singular.casefold() if is_word or singular.casefold() in _CASELESS_UNITS else singular
