"""Infer a column's decimal mark. A cell such as `1,125` or `125.000` has a value under either mark."""

import re
from collections.abc import Callable, Collection, Mapping

from mtl_core.data.readers.cell_text import LocalizedText
from mtl_core.errors import MtlError

# By decimal mark. The last alternative for the point is Indian digit grouping: 12,34,567.
_DIGIT_PATTERNS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' _])\d{3}(\2\d{3})*|[1-9]\d?(,\d\d)+,\d{3})(\.\d+)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' _])\d{3}(\2\d{3})*)(,\d+)?"),
}
_MANTISSA_PATTERNS = {".": re.compile(r"\d*(\.\d+)?"), ",": re.compile(r"\d*(,\d+)?")}
_CURRENCY_PATTERN = re.compile("[$€£¥₹]")
_FIX = "Write every number with a decimal point and no thousands separator, such as 1200.5."

type Matches = Mapping[str, re.Match[str]]  # by cell; a match has the groups `digits` and `exponent`


def find_valid_decimal_marks(match: re.Match[str]) -> str:
    """Return the decimal marks under which `match` is a number: ".", ",", both or neither."""
    patterns = _MANTISSA_PATTERNS if match["exponent"] else _DIGIT_PATTERNS
    return "".join(mark for mark, pattern in patterns.items() if pattern.fullmatch(match["digits"]))


def infer_decimal_mark(task_name: str, matches: Matches, locate_cell: Callable[[str], str]) -> str:
    """Return "." or ",". Raises MtlError if the cells conflict, or leave a cell's value in doubt."""
    point_cells, comma_cells, ambiguous, integers = (dict[str, str]() for _ in range(4))  # digits by cell
    for cell, match in matches.items():
        digits = match["digits"]
        if "." in digits or "," in digits:
            marks = find_valid_decimal_marks(match)
            {".": point_cells, ",": comma_cells, ".,": ambiguous}[marks][cell] = digits
        else:
            integers[cell] = digits
    if point_cells and comma_cells:
        cell = next(iter(point_cells))
        raise MtlError(
            f"{locate_cell(cell)}: {task_name} has both {cell!r} and {next(iter(comma_cells))!r}, which use "
            f"different decimal marks. {_FIX}"
        )
    for separator in ".,":
        cells = {cell: digits for cell, digits in ambiguous.items() if separator in digits}
        if not cells:
            continue
        if comma_cells:
            is_resolved = _is_resolved_by_commas(separator, cells, comma_cells.values())
        elif point_cells:
            is_resolved = separator == "." or _has_grouping_evidence(cells, point_cells | integers)
        else:
            is_resolved = len(cells) == len(ambiguous) and _is_point_plausible(separator, cells, integers)
        if not is_resolved:
            other_cells = comma_cells or point_cells or integers
            raise _build_ambiguity_error(task_name, cells, other_cells, locate_cell)
    return "," if comma_cells else "."


def _is_resolved_by_commas(separator: str, cells: Mapping[str, str], comma_digits: Collection[str]) -> bool:
    """Return whether the ambiguous `cells` have the format of the cells that require a decimal comma."""
    if any("." in digits for digits in comma_digits):
        return True
    # The format that writes 1,5 would write 1,2 and not 1,200.
    has_three_decimals = all(re.search(r",\d{3}$", digits) for digits in comma_digits)
    return separator == "," and (has_three_decimals or not _count_trailing_zeros(cells))


def _has_grouping_evidence(cells: Mapping[str, str], other_cells: Mapping[str, str]) -> bool:
    """Return whether the commas of `cells` group thousands, and aren't decimal commas among points."""
    has_hundreds = any(re.match(r"[\d,' _]{3}", digits) for digits in other_cells.values())
    return has_hundreds or bool(_count_trailing_zeros(cells) or _find_currencies(cells))


def _is_point_plausible(separator: str, cells: Mapping[str, str], integers: Mapping[str, str]) -> bool:
    """Return whether the point convention fits a column in which no cell determines the decimal mark.

    A format that writes integers without decimals drops trailing zeros. So beside integers, a trailing zero
    indicates grouping, as do integers in the hundreds. Prices seldom have three decimals.
    """
    zero_count, currencies = _count_trailing_zeros(cells), _find_currencies(cells)
    has_hundreds = any(re.fullmatch(r"[1-9]\d\d", digits) for digits in integers.values())
    is_localized = "€" in currencies or any(isinstance(cell, LocalizedText) for cell in cells)
    if separator == ",":
        if currencies and not is_localized:
            return True
        return has_hundreds and zero_count > 0 if integers else not is_localized
    if currencies:
        return False
    return not (has_hundreds or zero_count) if integers else not is_localized and zero_count < len(cells)


def _count_trailing_zeros(cells: Mapping[str, str]) -> int:
    return sum(digits.endswith("0") for digits in cells.values())


def _find_currencies(cells: Collection[str]) -> set[str]:
    return set(_CURRENCY_PATTERN.findall("".join(cells)))


def _build_ambiguity_error(
    task_name: str, cells: Mapping[str, str], other_cells: Collection[str], locate_cell: Callable[[str], str]
) -> MtlError:
    cell = next((cell for cell, digits in cells.items() if digits.endswith("0")), next(iter(cells)))
    integer, fraction = re.split("[.,]", cells[cell])
    context = f" beside {next(iter(other_cells))!r}" if other_cells else ""
    return MtlError(
        f"{locate_cell(cell)}: {task_name} has {cell!r}{context}, which may be "
        f"{float(f'{integer}.{fraction}')} or {integer}{fraction}. Write it as {integer}.{fraction}0 or "
        f"{integer}{fraction}, and the column's other numbers likewise."
    )
