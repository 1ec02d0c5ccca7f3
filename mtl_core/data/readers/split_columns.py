"""Find the column of a table that assigns splits, and map its values to train, val and test."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from mtl_core.data.dataset import SPLITS
from mtl_core.data.readers.indicator_columns import parse_booleans
from mtl_core.data.readers.listing import Listing
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import (
    get_natural_sort_key,
    normalize_name,
    normalize_text,
    parse_split_name,
)
from mtl_core.settings.data import NO_SPLITS

# Numbered splits look like numbered labels, so only the column name identifies them.
_NUMBERED_SPLIT_NAME_PATTERN = re.compile(
    r"\w*(split|partition)(id|no|num|number)?|(cv|strat\w*)?k?fold(s|\d+|num\w*)?|(sub)?set"
)


class _SplitColumn(NamedTuple):
    name: str
    split_by_value: dict[str, str]


def apply_split_column(
    listing: Listing, setting: str | None, used_columns: Collection[str], *, strict_splits: bool
) -> Listing:
    """Assign splits from the column that `--split-column` names, or else from a detected one.

    All candidate split columns are dropped. `used_columns` are not candidates, except one named `split`.
    A candidate whose values cannot be mapped is an error with `strict_splits`, and is otherwise ignored.
    """
    used_keys = set(map(normalize_name, used_columns)) - {"split"}
    candidates = [
        name
        for name, cells in listing.columns.items()
        if normalize_name(name) not in used_keys and is_split_candidate(name, cells)
    ]
    if setting:
        column = _parse_split_setting(listing, setting)
    else:
        column = _detect_split_column(listing, candidates, strict_splits=strict_splits)
    other_columns = {name: cells for name, cells in listing.columns.items() if name not in candidates}
    if column is None:
        return replace(listing, columns=other_columns)

    other_columns.pop(column.name, None)
    pairs = list(zip(listing.entries, listing.columns[column.name], strict=True))
    if invalid := [(entry.line, cell) for entry, cell in pairs if cell and cell not in column.split_by_value]:
        raise MtlError(
            f"{listing.source} line {format_list(line for line, _ in invalid)}: "
            f"{invalid[0][1]!r} in the column {column.name} is not a split. Use train, val or test."
        )
    entries = [replace(entry, split=column.split_by_value.get(cell, "")) for entry, cell in pairs]
    codes = [
        f"{value} = {split}"
        for value, split in sorted(column.split_by_value.items())
        if not parse_split_name(value)
    ]
    legend = f": {format_list(codes)}" if codes else ""
    note = f"Took the splits of {listing.source.name} from its column {column.name}{legend}."
    return replace(listing, entries=entries, columns=other_columns, notes=[*listing.notes, note])


def is_split_candidate(name: str, cells: list[str]) -> bool:
    """Return whether the name or the values of a column suggest that it holds splits."""
    values = set(cells) - {""}
    if normalize_name(name) == "split" or (_parse_indicator_name(name) and parse_booleans(values)):
        return True
    has_numbered_name = _NUMBERED_SPLIT_NAME_PATTERN.fullmatch(normalize_name(name))
    if has_numbered_name and all(normalize_text(value).lstrip("-").isdecimal() for value in values):
        return len(values) > 1
    splits = [split for value in values if (split := parse_split_name(value))] if len(values) < 30 else []
    return len(set(splits)) > max(len(values) - len(splits), 1)  # `train` with `car` and `bus` is a label.


def _parse_indicator_name(name: str) -> str | None:
    """Return the split that a true value denotes in a column such as `is_valid`."""
    return parse_split_name(re.sub(r"^is|(image|img)$", "", normalize_name(name)))


def infer_split_mapping(name: str, cells: list[str]) -> dict[str, str]:
    """Return {value: split}, which is empty if the values do not identify the splits."""
    values = dict.fromkeys(filter(None, cells))
    if (true_split := _parse_indicator_name(name)) and (booleans := parse_booleans(values)):
        false_split = "test" if true_split == "train" else "train"
        return {value: true_split if is_true else false_split for value, is_true in booleans.items()}
    if set(map(normalize_text, values)) == {"0", "1", "2"} and 2 * list(map(normalize_text, cells)).count(
        "0"
    ) > len(cells):
        return {value: SPLITS[int(normalize_text(value))] for value in values}  # CelebA's numbering
    return {value: split for value in values if (split := parse_split_name(value))}


def _detect_split_column(
    listing: Listing, candidates: list[str], *, strict_splits: bool
) -> _SplitColumn | None:
    mappings = {name: infer_split_mapping(name, listing.columns[name]) for name in candidates}
    # A binary column named `train` may instead record whether the image shows a train.
    names = [name for name in candidates if mappings[name] and not parse_split_name(name)]
    names = [name for name in names if normalize_name(name) == "split"] or names
    if len(names) == 1:
        return _SplitColumn(names[0], mappings[names[0]])
    if names or (candidates and strict_splits):
        raise _build_ambiguous_splits_error(listing, names or candidates)
    return None


def _parse_split_setting(listing: Listing, setting: str) -> _SplitColumn | None:
    """Parse a column name, or `fold:val=0,test=1+2`, which assigns all other values to train.

    Returns None for `none`, and if `listing` has no such column.
    """
    if setting == NO_SPLITS:
        return None
    if name := listing.find_column(setting):
        if split_by_value := infer_split_mapping(name, listing.columns[name]):
            return _SplitColumn(name, split_by_value)
        raise _build_ambiguous_splits_error(listing, [name])
    raw_name, _, assignments = setting.rpartition(":")
    if not (name := listing.find_column(raw_name)):
        return None
    values = set(listing.columns[name]) - {""}
    column_keys = set(map(normalize_text, values))
    split_by_key: dict[str, str] = {}
    for assignment in assignments.split(","):
        split_name, _, assigned_values = assignment.partition("=")
        split, keys = parse_split_name(split_name), set(map(normalize_text, assigned_values.split("+")))
        if not split or not keys <= column_keys - split_by_key.keys():
            choices = format_list(sorted(values, key=get_natural_sort_key), 20)
            raise MtlError(
                f"--split-column has the invalid assignment {assignment!r}. Expected {name}:val=A,test=B+C, "
                f"with each value at most once. Column {name} of {listing.source} has: {choices}."
            )
        split_by_key |= dict.fromkeys(keys, split)
    return _SplitColumn(name, {value: split_by_key.get(normalize_text(value), "train") for value in values})


def _build_ambiguous_splits_error(listing: Listing, names: list[str]) -> AmbiguousDataError:
    lines = [
        f"{listing.source} may have a split column. If a column holds labels instead, name it in --tasks."
    ]
    suggestions: dict[str, str] = {}
    for name in names:
        cells = listing.columns[name]
        values = sorted(set(cells) - {""}, key=get_natural_sort_key)
        lines.append(f"  {name}: {format_list(values)}")
        suggestions.update(suggest_split_settings(name, cells))
    return AmbiguousDataError(
        "\n".join(lines), "split_column", suggestions | {NO_SPLITS: "to generate new splits"}
    )


def suggest_split_settings(name: str, cells: list[str]) -> Iterator[tuple[str, str]]:
    """Yield `--split-column` values with descriptions. The most frequent value is never held out."""
    if infer_split_mapping(name, cells):
        yield name, "if it holds the splits"
        return
    counts = Counter(sorted(filter(None, map(normalize_text, cells)), key=get_natural_sort_key))
    minority_values = sorted((value for value, _ in counts.most_common()[1:]), key=get_natural_sort_key)
    if minority_values:
        for splits in (("val", "test"), ("test", "val")):
            pairs = zip(splits, minority_values[-2:], strict=False)
            assignments = ",".join(f"{split}={value}" for split, value in pairs)
            yield f"{name}:{assignments}", "all other values are train"
