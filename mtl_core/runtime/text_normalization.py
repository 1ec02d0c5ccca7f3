"""Normalize labels, column names and split names, so that equivalent spellings compare equal."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile

# Maps typographic quotes and dashes to ASCII, and deletes invisible characters.
_PUNCTUATION_TABLE = str.maketrans("‘’“”–—−", "''\"\"---", "\u200b\u200e\u200f\u2060\ufeff\u00ad\0")
_REDUNDANT_SUFFIX_PATTERN = re.compile(r"(-?\d+)\.0+|(.*[^\W\d])\.")
_SPLIT_SYNONYMS = {
    **dict.fromkeys(["train", "training", "trn", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "tst", "holdout"], "test"),
}
_SPLIT_NAME_PATTERN = re.compile(
    rf"(?:(?:public|private)[ _-]?)?({'|'.join(_SPLIT_SYNONYMS)})[ _-]?(?:set|data|images|split|\d+)?"
)

# Case is never significant in these: yes/no, true/false, male/female, left/right, small/medium/large.
_ABBREVIATION_SETS = [set("yn"), set("tf"), set("mf"), set("lr"), set("sml")]
_BOOLEAN_WORDS = {"yes", "no", "true", "false"}


def normalize_text(text: str) -> str:
    """Normalize case, whitespace, punctuation and Unicode form, and strip a trailing `.` or `.0`."""
    return _normalize_punctuation(unicodedata.normalize("NFKC", text).casefold())


def normalize_preserving_case(text: str) -> str:
    """Normalize like `normalize_text`, but preserve case."""
    return _normalize_punctuation(unicodedata.normalize("NFKC", text))


def normalize_preserving_single_letters(text: str) -> str:
    """Normalize like `normalize_text`, but preserve the case of a text that is a single letter."""
    normalized = normalize_text(text)
    return normalized.upper() if len(normalized) == 1 and text.isupper() else normalized


def normalize_name(name: str) -> str:
    """Normalize a column or task name, so that `Base Colour`, `base_colour` and `baseColour` are equal."""
    return re.sub(r"(?<=\w)[ _-]+(?=[^\W_])", "", normalize_text(name))


def normalize_characters(text: str) -> str:
    """Normalize only whitespace, punctuation and Unicode form, which preserves a number and its unit."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_PUNCTUATION_TABLE).split())


def _normalize_punctuation(text: str) -> str:
    normalized = " ".join(text.translate(_PUNCTUATION_TABLE).split())
    if match := _REDUNDANT_SUFFIX_PATTERN.fullmatch(normalized):
        return match[1] or match[2]
    return normalized


def is_letter_case_significant(cells: Iterable[str]) -> bool:
    """Return whether `A` and `a` are distinct labels: the minority case is too frequent to be a typo."""
    letter_counts: Counter[str] = Counter()
    for cell, frequency in Counter(cells).items():
        if len(letter := normalize_preserving_single_letters(cell)) == 1 and letter.isalpha():
            letter_counts[letter] += frequency
    minority_count = sum(
        min(frequency, letter_counts[normalize_text(letter)])
        for letter, frequency in letter_counts.items()
        if letter.isupper()
    )
    are_abbreviations = set(map(normalize_text, letter_counts)) in _ABBREVIATION_SETS
    return minority_count >= max(2, letter_counts.total() / 10) and not are_abbreviations


def find_frequent_case_variants(cells: Iterable[str]) -> list[list[str]]:
    """Return the groups of spellings that differ only in case and are each too frequent to be a typo."""
    variant_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, frequency in sorted(Counter(cells).items()):
        variant_counts[normalize_text(cell)][normalize_preserving_case(cell)] += frequency
    if variant_counts.keys() - {""} in _ABBREVIATION_SETS:
        return []
    groups = []
    for key, counts in sorted(variant_counts.items()):
        min_frequency = max(3, max(counts.values()) / 10)
        variants = [variant for variant, frequency in counts.most_common() if frequency >= min_frequency]
        if len(variants) > 1 and key not in _BOOLEAN_WORDS:
            groups.append(variants)
    return groups


def split_words(name: str) -> list[str]:
    """Split a name into normalized words, at punctuation and at camelCase boundaries."""
    return re.findall(r"[^\W_]+", normalize_text(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))


def parse_split_name(text: str) -> str | None:
    """Return "train", "val" or "test" for a name such as `Valid` or `training_set`, and None otherwise."""
    match = _SPLIT_NAME_PATTERN.fullmatch(normalize_text(text))
    return _SPLIT_SYNONYMS[match[1]] if match else None


def get_natural_sort_key(label: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a sort key that orders digit sequences numerically, so that 2 precedes 10."""
    parts = re.split(r"([0-9]+)", normalize_text(label))
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], label


def get_common_prefix_length(sequences: Iterable[Sequence[Hashable]]) -> int:
    """Return the number of leading elements that all `sequences` share, or 0 if there are no sequences."""
    positions = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda elements: len(set(elements)) == 1, positions))
