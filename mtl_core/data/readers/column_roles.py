"""Infer the role of a column from its values: labels, tags, numbers, identifiers or metadata."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import pairwise

from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.data.readers.number_parsing import MISSING_NUMBER_MARKERS, NUMBER_PATTERN
from mtl_core.data.readers.tag_parsing import detect_tag_separator, parse_list
from mtl_core.runtime.text_normalization import (
    find_frequent_case_variants,
    is_letter_case_significant,
    normalize_preserving_case,
    normalize_text,
    parse_split_name,
    split_words,
)

DATE_PATTERN = re.compile(
    r"(\d{4}[-/.:]\d\d?[-/.:]\d\d?|\d\d?[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{2,4}|\d\d?:\d\d)(\b|t).*"
)
_INTEGER_PATTERN = re.compile(r"-?\d{1,18}")
_IDENTIFIER_WORDS = {"id", "ids", "uid", "uuid", "guid", "idx", "index", "key", "hash", "sku", "serial"}
_LABEL_WORDS = {"label", "class", "category", "target", "species", "type", "tag", "attribute"}
_SUBSET_WORDS = {"subset", "split", "fold", "sampled", "balanced"}
_MAX_LOW_CARDINALITY = 10
_DOMINANT_FRACTION = 0.8  # A property of more than this fraction of the cells describes the column.


class ColumnRole(Enum):
    """What a column holds: a description for users, then its possible task types, most likely first."""

    LABELS = "labels", "label"
    TAGS = "sets of tags", "set"
    NUMBERS = "measurements", "number"
    LABELS_OR_NUMBERS = "numbered labels, or amounts", "label", "number"
    NUMBERS_OR_LABELS = "amounts, or numbered labels", "number", "label"
    TAGS_OR_LABELS = "sets of tags, or labels", "set", "label"
    NUMBERS_OR_TAGS = "measurements, or sets", "number", "set"
    HIGH_CARDINALITY = "subjects, or labels", "label"
    SUBSET_FLAG = "a subset flag, or labels", "label"
    ROW_PER_TAG = "several rows for an image", "set", "label"
    SUBJECTS = "subjects", "label"
    DATES = "dates", "label"
    TEXT = "free text", "label"
    NESTED = "nested values", "label", "set"
    PATHS = "paths", "label"
    IDENTIFIERS = "identifiers", "label"
    INDEX = "an index", "number", "label"
    UNIQUE_INTEGERS = "identifiers, or amounts", "number", "label"
    CONSTANT = "one label", "label"

    def __init__(self, description: str, *task_types: str) -> None:
        self.description = description
        self.task_types = task_types


CATEGORICAL_ROLES = {ColumnRole.LABELS, ColumnRole.TAGS}
TASK_CANDIDATE_ROLES = CATEGORICAL_ROLES | {
    ColumnRole.NUMBERS,
    ColumnRole.LABELS_OR_NUMBERS,
    ColumnRole.NUMBERS_OR_LABELS,
    ColumnRole.TAGS_OR_LABELS,
    ColumnRole.NUMBERS_OR_TAGS,
    ColumnRole.HIGH_CARDINALITY,
    ColumnRole.SUBSET_FLAG,
    ColumnRole.ROW_PER_TAG,
}
# Columns with these roles do not make the selection of tasks ambiguous.
IGNORABLE_ROLES = {
    ColumnRole.IDENTIFIERS,
    ColumnRole.INDEX,
    ColumnRole.UNIQUE_INTEGERS,
    ColumnRole.PATHS,
    ColumnRole.CONSTANT,
}


def infer_column_role(cells: Sequence[str]) -> ColumnRole:
    """Infer a column's role from the syntax and the cardinality of its non-empty cells."""
    counts = _count_normalized_values(cells)
    if len(counts) < 2:
        return ColumnRole.CONSTANT
    if _is_dominant(
        counts, lambda value: value[0] + value[-1] in {"[]", "{}"} or parse_list(value) is not None
    ):
        return _infer_list_role(set(cells) - {""})
    if _is_dominant(counts, lambda value: has_image_suffix(value) or "://" in value):
        return ColumnRole.PATHS
    if _is_dominant(counts, lambda value: DATE_PATTERN.fullmatch(normalize_text(value))):
        return ColumnRole.DATES
    if role := _infer_numeric_role(counts):
        return ColumnRole.INDEX if _is_row_index(cells, len(counts)) else role
    if _is_dominant(counts, lambda value: re.search(r"(\w+ ){8}", value)):
        return ColumnRole.TEXT
    if role := _infer_tag_role(counts):
        return role
    has_repeats = len(counts) < counts.total()
    if len(counts) <= max(counts.total() / 2, _MAX_LOW_CARDINALITY) and (has_repeats or len(cells) < 4):
        return ColumnRole.LABELS
    if _is_dominant(counts, lambda value: value.count(" ") > 1):
        return ColumnRole.TEXT
    return ColumnRole.IDENTIFIERS if len(counts) > 0.95 * counts.total() else ColumnRole.HIGH_CARDINALITY


def is_identifier_name(name: str) -> bool:
    """Return whether `name` is that of an id, such as `listing_id`. A `class_id` is a label."""
    words = split_words(name)
    return bool(words) and words[-1] in _IDENTIFIER_WORDS and _LABEL_WORDS.isdisjoint(words)


def is_subset_name(name: str) -> bool:
    """Return whether a binary column called `name`, such as `service_test`, may mark a subset of the rows."""
    words = split_words(name)
    return len(words) > 1 and any(parse_split_name(word) or word in _SUBSET_WORDS for word in words)


def _count_normalized_values(cells: Sequence[str]) -> Counter[str]:
    normalize = (
        normalize_preserving_case
        if is_letter_case_significant(cells) or find_frequent_case_variants(cells)
        else normalize_text
    )
    counts: Counter[str] = Counter()
    for cell, frequency in Counter(cells).items():
        counts[normalize(cell)] += frequency
    del counts[""]
    return counts


def _is_dominant(counts: Counter[str], predicate: Callable[[str], object]) -> bool:
    matching_count = sum(frequency for value, frequency in counts.items() if predicate(value))
    return matching_count > _DOMINANT_FRACTION * counts.total()


def _is_row_index(cells: Sequence[str], distinct_count: int) -> bool:
    """Return whether most cells increment the previous one. An index may restart in each of three splits."""
    increment_count = sum(
        previous.isdecimal() and cell == str(int(previous[:18]) + 1) for previous, cell in pairwise(cells)
    )
    is_sequential = increment_count > _DOMINANT_FRACTION * len(cells)
    return is_sequential and distinct_count > max(len(cells) / 3, _MAX_LOW_CARDINALITY)


def _infer_list_role(cells: set[str]) -> ColumnRole:
    lists = [items for items in map(parse_list, cells) if items is not None]
    lengths = set(map(len, lists))
    is_numeric = all(NUMBER_PATTERN.fullmatch(item) for items in lists for item in items)
    are_vectors = is_numeric and len(lengths) == 1 and lengths != {1}  # such as bounding boxes
    if len(lists) < len(cells) or are_vectors:
        return ColumnRole.NESTED
    return ColumnRole.LABELS if lengths == {1} else ColumnRole.TAGS


def _infer_numeric_role(all_counts: Counter[str]) -> ColumnRole | None:
    """Return None for a non-numeric column, for labels such as `1a`, and for tags such as `1,4,7`, `2 5`."""
    counts = Counter(
        {
            value: frequency
            for value, frequency in all_counts.items()
            if normalize_text(value) not in MISSING_NUMBER_MARKERS
        }
    )
    matches = {value: match for value in counts if (match := NUMBER_PATTERN.fullmatch(normalize_text(value)))}
    are_distinct_values_numeric = len(matches) > max(_DOMINANT_FRACTION * len(counts), _MAX_LOW_CARDINALITY)
    if not (are_distinct_values_numeric or _is_dominant(counts, matches.get)):
        return None
    digit_strings = [match["digits"] for match in matches.values()]
    units = {match["currency"] + match["unit"] for match in matches.values()} - {""}
    if not units and any(re.search(r"\d \d\d?\b|,\d\d?,\d\d?\b", digits) for digits in digit_strings):
        return None
    if any(re.search(r",\d\d?$", digits) for digits in digit_strings):
        return ColumnRole.NUMBERS if units else ColumnRole.NUMBERS_OR_TAGS
    if any(re.search(r"\.\d*[1-9]", digits) for digits in digit_strings):
        return ColumnRole.NUMBERS
    if not units:
        return _infer_integer_role(counts, matches)
    if len(counts) > _MAX_LOW_CARDINALITY:
        return ColumnRole.NUMBERS if len(units) == 1 else ColumnRole.NUMBERS_OR_LABELS
    return ColumnRole.LABELS_OR_NUMBERS if len(units) == 1 else None


def _infer_integer_role(counts: Counter[str], matches: dict[str, re.Match[str]]) -> ColumnRole:
    integers = [
        int(normalize_text(value)) for value in matches if _INTEGER_PATTERN.fullmatch(normalize_text(value))
    ]
    if len(integers) < len(matches):
        return ColumnRole.NUMBERS_OR_LABELS
    minimum, maximum = min(integers), max(integers)
    if len(counts) == counts.total() > 3:
        return ColumnRole.INDEX if maximum - minimum < 2 * len(integers) else ColumnRole.UNIQUE_INTEGERS
    is_zero_padded = any(re.match(r"0\d", match["digits"]) for match in matches.values())
    is_small_range = minimum >= -1 and maximum <= _MAX_LOW_CARDINALITY
    if len(integers) <= _MAX_LOW_CARDINALITY and (is_zero_padded or is_small_range):
        return ColumnRole.LABELS
    are_class_indices = minimum <= 1 and 1.1 * len(integers) > maximum - minimum
    return ColumnRole.LABELS_OR_NUMBERS if are_class_indices else ColumnRole.NUMBERS_OR_LABELS


def _infer_tag_role(counts: Counter[str]) -> ColumnRole | None:
    """Detect tags by their occurring in several combinations, unlike the words of `hot dog`, `Navy Blue`."""
    separator = detect_tag_separator(counts)
    tokens_by_value = {value: {token.strip() for token in value.split(separator)} - {""} for value in counts}
    token_counts = Counter(token for tokens in tokens_by_value.values() for token in tokens)
    compounds = {value: tokens for value, tokens in tokens_by_value.items() if len(tokens) > 1}
    combinations = {
        value: tokens
        for value, tokens in compounds.items()
        if all(token_counts[token] > 1 for token in tokens)
    }
    do_tokens_recombine = 2 * sum(counts[value] for value in combinations) > sum(
        counts[value] for value in compounds
    )
    if separator == "|" or (separator and do_tokens_recombine):
        return ColumnRole.TAGS
    if separator:
        has_shared_token = any(token_counts[token] > 1 for tokens in compounds.values() for token in tokens)
        return (
            ColumnRole.TAGS_OR_LABELS if has_shared_token and 2 * len(token_counts) < counts.total() else None
        )
    # Two combinations are not enough: they may be `very low` and `very high`, with `low` and `high`.
    has_evidence = len(combinations) > 2 or any(tokens <= counts.keys() for tokens in combinations.values())
    return ColumnRole.TAGS_OR_LABELS if do_tokens_recombine and has_evidence else None
