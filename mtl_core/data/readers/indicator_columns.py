"""Combine binary indicator columns into one task, whose labels or tags are the column names."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import compress

import numpy as np

from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.tag_parsing import format_tags
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import get_common_prefix_length, normalize_name, normalize_text

_TRUE_VALUES = {"1", "true", "yes", "y", "t", "x"}
_FALSE_VALUES = {"0", "-1", "false", "no", "n", "f"}


def parse_booleans(cells: Collection[str]) -> dict[str, bool] | None:
    """Return the truth value of each distinct non-empty cell, or None if the column is not binary."""
    normalized = {cell: normalize_text(cell) for cell in set(cells) if cell}
    values = set(normalized.values())
    # -1 is a third value if 0 also occurs, and `x` and `y` together are labels.
    if not values <= _TRUE_VALUES | _FALSE_VALUES or values >= {"0", "-1"} or values >= {"x", "y"}:
        return None
    return {cell: value in _TRUE_VALUES for cell, value in normalized.items()}


def find_one_hot_groups(columns: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Return the groups of consecutive indicator columns with exactly one positive per non-empty row.

    Each group's key is a generated task name that differs from every column name.
    """
    is_positive, is_filled = {}, {}
    for name, cells in columns.items():
        if booleans := parse_booleans(cells):
            is_positive[name] = np.array([booleans.get(cell, False) for cell in cells])
            is_filled[name] = np.array(list(map(bool, cells)))
    remaining = list(is_positive)
    groups: dict[str, list[str]] = {}
    while remaining:
        group, has_positive = [remaining[0]], is_positive[remaining[0]]
        for name in remaining[1:]:
            if (has_positive & is_positive[name]).any():
                break
            group.append(name)
            has_positive = has_positive | is_positive[name]
        has_value = np.any([is_filled[name] for name in group], axis=0)
        is_one_hot = sum(is_positive[name].any() for name in group) > 1 and (has_positive == has_value).all()
        if is_one_hot:
            groups[_generate_task_name(group, [*columns, *groups])] = group
        remaining = remaining[len(group) if is_one_hot else 1 :]
    return groups


def _generate_task_name(column_names: list[str], reserved_names: list[str]) -> str:
    """Return the words that prefix all columns (`colour` for `colour_red`, `colour_blue`), or `label`."""
    prefix = column_names[0][: get_common_prefix_length(column_names)]
    prefix = re.sub(r"[\W_]*[^\W_]*$", "", prefix)
    name = prefix if len(prefix) > 2 else "label"
    while normalize_name(name) in map(normalize_name, reserved_names):
        name += "_"
    return name


def resolve_column_expression(listing: Listing, expression: str) -> list[str]:
    """Return the columns of `a+b+c`, where `a..c` is an inclusive range. A column name may contain `+`."""
    all_columns, columns, term = list(listing.columns), [], ""
    for token in expression.split("+"):
        term += token
        first, _, last = map(listing.find_column, term.partition(".."))
        if column := listing.find_column(term):
            columns.append(column)
            term = ""
        elif first and last:
            start, end = sorted(map(all_columns.index, (first, last)))
            columns += all_columns[start : end + 1]
            term = ""
        else:
            term += "+"
    if term.strip("+"):
        raise MtlError(
            f"--tasks names {term.split('+')[0]!r}, but that column is missing or empty "
            f"in {listing.source}. Choose from: {format_list(listing.columns, 30)}."
        )
    return list(dict.fromkeys(columns))


def combine_indicator_columns(listing: Listing, names: Sequence[str]) -> list[str]:
    """Return one multilabel cell per row, holding the `names` of its positive columns.

    An empty cell is negative in a column that has only positives. In any other column it is missing,
    and so is the row's result. A batch's row is missing if all of its cells are empty.
    """
    columns = []
    for name in names:
        cells = listing.columns[name]
        booleans = parse_booleans(cells)
        if booleans is None:
            raise MtlError(
                f"Column {name} of {listing.source} is not binary: it has the values "
                f"{format_list(sorted(set(cells) - {''}))}. Use 1 and 0, or remove the column from the task."
            )
        empty_value = False if all(booleans.values()) else None
        columns.append([booleans.get(cell, empty_value) for cell in cells])
    rows = list(zip(*columns, strict=True))
    cell_by_row = {row: "" if None in row else format_tags(compress(names, row)) for row in set(rows)}
    is_unfilled = (
        entry.selected_by and not any(listing.columns[name][index] for name in names)
        for index, entry in enumerate(listing.entries)
    )
    return ["" if is_missing else cell_by_row[row] for row, is_missing in zip(rows, is_unfilled, strict=True)]
