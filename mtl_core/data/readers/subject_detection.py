"""Screen columns and path parts by their names and values, before they are tested as subjects."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property

from mtl_core.data.readers.column_roles import DATE_PATTERN, ColumnRole, infer_column_role
from mtl_core.data.readers.listing import ImageEntry
from mtl_core.data.readers.subject_codes import has_subject_codes, has_subject_words, has_unknown_stem
from mtl_core.data.records import SubjectCandidate, SubjectCertainty, SubjectPrior
from mtl_core.inference.task import Task
from mtl_core.runtime.text_normalization import normalize_text, split_words
from mtl_core.settings.data import FILE_NAME_PREFIX, split_name_pattern


class _ValueFormat(Enum):
    INTEGERS = auto()
    CODES = auto()
    OTHER = auto()  # words, dates or measurements


# Fewer values are categories, such as sides, grades or magnifications.
_MIN_SUBJECT_COUNT = 10
_MIN_CODE_COUNT = 5
_SAMPLE_SIZE = 1000
_MAX_CATEGORY_WORD_FRACTION = 0.1
# With at most this many rows per value, a column is not worth offering as a task.
_MAX_UNLEARNABLE_ROWS = {_ValueFormat.CODES: 10, _ValueFormat.INTEGERS: 5}

_INTEGER_PATTERN = re.compile(r"-?\d+")
_QUANTITY_PATTERN = re.compile(
    r"[-+$€£¥]?\d*[.,]\d+(e[-+]?\d+)? ?\D{0,3}|\d+ ?(%|[kmc]?[gm]|ml|px)|\d+ ?[x×] ?\d+"
)
_YEAR_OR_TIME_PATTERN = re.compile(r"\b(19|20)\d\d\b|:")
_WORD_PATTERN = re.compile(r"[^\W\d_]{4,}")
_HEX_LETTERS_PATTERN = re.compile(r"[a-f]+")

# Values alone cannot distinguish a few patients from a few labels, or ids from widths, so names count too.
_SUBJECT_NAME_PATTERN = re.compile(
    r"(.* )?(patient|subject|participant|video)( (id|uid|name|no|nr|num|number|code))?"
)
_IDENTIFIER_NAME_PATTERN = re.compile(r"(.* )?(ids?|g?u?uid|key|hash|sku|serial|no|nr|user|session)")
_NON_SUBJECT_NAME_PATTERN = re.compile(
    r"unnamed.*|(.* )?(width|height|area|[xywh](min|max|[12])?|frame|bytes|px|k?fold)"
    r"|(.* )?(age|years?|weight|length|size|count|price|score)( .*)?"
)


class CandidateScreen:
    """Rejects columns and path parts that can't identify subjects: labels, measurements and unique ids."""

    def __init__(
        self,
        entries: Sequence[ImageEntry],
        cells_by_task: Mapping[Task, Sequence[str]],
        other_columns: Mapping[str, Sequence[str]],
    ) -> None:
        # An augmented row repeats its source's cells, which would make any identifier look like a subject id.
        self._rows = [row for row, entry in enumerate(entries) if not entry.augmented_from]
        self._splits = [entries[row].split for row in self._rows]
        self._cells_by_task = {task: self._select_originals(cells) for task, cells in cells_by_task.items()}
        self._other_columns = other_columns

    def build_candidate(
        self, name: str, cells: Sequence[str], *, is_composite: bool = False
    ) -> SubjectCandidate | None:
        """Return the candidate with these `cells`, or None if they can't identify subjects."""
        original_cells = self._select_originals(cells)
        counts = _count_values(original_cells)
        if not counts or _is_non_subject_name(name):
            return None
        if len(counts) == counts.total():  # It groups no rows here, but other data may have these subjects.
            is_subject_id = _matches_name(name, _SUBJECT_NAME_PATTERN) and all(map(_extract_numbers, counts))
            return SubjectCandidate(name, cells, "certain") if is_subject_id else None
        if self._is_untestable_subject(name, original_cells):
            return SubjectCandidate(name, cells, "certain", is_composite)
        if len(counts) == 1:
            return None
        candidate = SubjectCandidate(name, cells, is_composite=is_composite)
        is_name_part, value_format = bool(split_name_pattern(name)), _infer_value_format(counts)
        if is_composite and all(re.search(r"\d", value) for value in counts):
            value_format = _ValueFormat.CODES
        # `mtl augment` stores a detected part of the file name as a column.
        has_subject_name = (
            name in self._other_columns if is_name_part else _matches_name(name, _SUBJECT_NAME_PATTERN)
        )
        has_identifier_name = not is_name_part and _matches_name(name, _IDENTIFIER_NAME_PATTERN)
        has_codes = value_format is _ValueFormat.CODES or has_identifier_name
        has_few_values = len(counts) < (_MIN_CODE_COUNT if has_codes else _MIN_SUBJECT_COUNT)
        # A few grades or cameras agree as a few videos do, so the stem of a few codes must allow subjects.
        if has_few_values and not (
            has_subject_name or has_subject_codes(name, counts) or has_unknown_stem(counts)
        ):
            return None
        if self._is_label(original_cells):
            return None
        if has_subject_name:
            is_ambiguous = value_format is _ValueFormat.OTHER and not is_name_part
            return SubjectCandidate(name, cells, "ambiguous" if is_ambiguous else "certain")
        if value_format is _ValueFormat.OTHER and not (has_identifier_name or candidate.is_path_part):
            return None
        if candidate.is_path_part and self._has_category_words(original_cells):
            return None

        prior: SubjectPrior = "few_subjects" if has_few_values else "none"
        # An index restarts in each split, so its values repeat only across splits.
        pairs = {pair for pair in zip(original_cells, self._splits, strict=True) if pair[0]}
        if len(counts) >= _MIN_SUBJECT_COUNT and len(pairs) < counts.total():
            if is_name_part:
                is_prefix = is_composite and has_codes and name.startswith(FILE_NAME_PREFIX)
                prior = "fallback" if is_prefix and len(pairs) < 0.75 * counts.total() else "none"
            elif has_codes or (candidate.is_path_part and value_format is _ValueFormat.INTEGERS):
                prior = "plausible"
        is_numeric = not (has_codes or candidate.is_path_part)
        return SubjectCandidate(name, cells, prior, is_composite, is_numeric)

    def _select_originals(self, cells: Sequence[str]) -> list[str]:
        return [cells[row] for row in self._rows]

    def _is_untestable_subject(self, name: str, cells: Sequence[str]) -> bool:
        """Return whether `cells` spell out subjects that coincide with a label or with the training split.

        No test can confirm those, since no other subject has the same label and split.
        """
        values = _count_values(cells)
        has_subject_name = _matches_name(name, _SUBJECT_NAME_PATTERN) and all(map(_extract_numbers, values))
        if not (has_subject_name or has_subject_words(name, values)):
            return False
        train_cells = {
            cell for cell, split in zip(cells, self._splits, strict=True) if split in ("", "train")
        }
        if len(train_cells) == 1 and "" not in train_cells:
            return True
        label_columns = [labels for task, labels in self._cells_by_task.items() if task.type_name != "number"]
        # In re-identification, the label is the subject.
        return any(_is_determined_by_labels(cells, labels) for labels in label_columns) and not any(
            _has_equal_numbers(cells, labels) for labels in label_columns
        )

    def _is_label(self, cells: Sequence[str]) -> bool:
        # Regression targets rarely repeat, so they would appear to determine every column.
        return any(
            _is_equal_to_numbers(cells, labels)
            if task.type_name == "number"
            else _is_determined_by_labels(cells, labels)
            for task, labels in self._cells_by_task.items()
        )

    def _has_category_words(self, cells: Sequence[str]) -> bool:
        """Return whether many `cells` are words that follow from a label, as Red in Red-Delicious_01 does."""
        words = {value for value in set(cells) if value and not re.search(r"\d", value)}
        if not words:
            return False
        max_count = _MAX_CATEGORY_WORD_FRACTION * sum(map(bool, cells))
        for labels in self._category_columns:
            label_counts = Counter(labels)
            word_count = sum(
                frequency
                for (label, cell), frequency in Counter(zip(labels, cells, strict=True)).items()
                if label and cell in words and frequency > max(0.95 * label_counts[label], 1)
            )
            if word_count > max_count:
                return True
        return False

    @cached_property
    def _category_columns(self) -> list[list[str]]:
        columns = map(self._select_originals, self._other_columns.values())
        return [
            *(cells for task, cells in self._cells_by_task.items() if task.type_name != "number"),
            *(
                cells
                for cells in columns
                if infer_column_role(cells) is ColumnRole.LABELS
                and _infer_value_format(_count_values(cells)) is _ValueFormat.OTHER
            ),
        ]


def infer_task_subject_certainty(
    name: str, cells: Sequence[str], other_columns: Sequence[Sequence[str]]
) -> SubjectCertainty | None:
    """Return how certain it is that a task candidate identifies subjects instead, or None if it does not.

    `other_columns` holds the cells of the other task candidates.
    """
    counts = _count_values(cells)
    value_format = _infer_value_format(counts)
    if _matches_name(name, _SUBJECT_NAME_PATTERN) and len(counts) > 2:
        return "ambiguous" if value_format is _ValueFormat.OTHER else "likely"
    has_codes = value_format is _ValueFormat.CODES
    has_identifier_name = _matches_name(name, _IDENTIFIER_NAME_PATTERN)
    min_value_count = _MIN_CODE_COUNT if has_codes and has_identifier_name else _MIN_SUBJECT_COUNT
    if (
        not min_value_count <= len(counts) < counts.total()
        or value_format is _ValueFormat.OTHER
        or _is_non_subject_name(name)
        or any(_is_determined_by_labels(cells, labels) for labels in other_columns)
    ):
        return None
    # No test tells subjects from fine-grained labels: the rows of both agree.
    is_unlearnable = counts.total() / len(counts) <= _MAX_UNLEARNABLE_ROWS[value_format]
    return "likely" if is_unlearnable and (has_codes or has_identifier_name) else "ambiguous"


def has_low_cardinality_codes(cells: Sequence[str]) -> bool:
    """Return whether `cells` hold a few codes, such as `clip1` to `clip3` in every label's directory.

    Such a code identifies a subject only together with its parent directories.
    """
    counts = _count_values(cells)
    return 1 < len(counts) < _MIN_SUBJECT_COUNT and all(re.search(r"\d", value) for value in counts)


def _matches_name(name: str, pattern: re.Pattern[str]) -> bool:
    return bool(pattern.fullmatch(" ".join(split_words(name))))


def _is_non_subject_name(name: str) -> bool:
    return _matches_name(name, _NON_SUBJECT_NAME_PATTERN) and not _matches_name(
        name, _IDENTIFIER_NAME_PATTERN
    )


def _count_values(cells: Sequence[str]) -> Counter[str]:
    return Counter(filter(None, cells))


def _infer_value_format(values: Collection[str]) -> _ValueFormat:
    sample = sorted(values)[:: len(values) // _SAMPLE_SIZE + 1]
    texts = [normalize_text(value) for value in sample]
    threshold = 0.8 * len(sample)
    if sum(bool(_INTEGER_PATTERN.fullmatch(text)) for text in texts) > threshold:
        return _ValueFormat.INTEGERS
    if sum(map(_is_quantity_or_date, texts)) > threshold:
        return _ValueFormat.OTHER
    if _count_numbered_codes(texts) > threshold:
        return _ValueFormat.CODES
    # Random codes may have no digit, but unlike words they have a fixed length.
    length_counts = Counter(len(value) for value in sample if " " not in value and not _is_word(value))
    has_fixed_length = max(length_counts.values(), default=0) > threshold
    return (
        _ValueFormat.CODES if has_fixed_length and len(sample) >= _MIN_SUBJECT_COUNT else _ValueFormat.OTHER
    )


def _count_numbered_codes(texts: Sequence[str]) -> int:
    """Count the texts that have a digit, and no words other than shared stems.

    In `patient007` the word is a stem that the values share; in `007.Albatross` it is the label.
    """
    word_sets = [
        {word for word in _WORD_PATTERN.findall(text) if not _HEX_LETTERS_PATTERN.fullmatch(word)}
        for text in texts
    ]
    word_counts = Counter(word for words in word_sets for word in words)
    stems = {word for word, frequency in word_counts.items() if frequency > len(texts) / 6}
    return sum(
        words <= stems and bool(re.search(r"\d", text)) for words, text in zip(word_sets, texts, strict=True)
    )


def _is_quantity_or_date(text: str) -> bool:
    if DATE_PATTERN.fullmatch(text):  # A code such as 01-02-003 also matches, but has no year.
        return bool(_YEAR_OR_TIME_PATTERN.search(text))
    return bool(_INTEGER_PATTERN.fullmatch(text) or _QUANTITY_PATTERN.fullmatch(text))


def _is_word(value: str) -> bool:
    """Return whether `value` is alphabetic, with no uppercase letter after the first."""
    return value.isalpha() and value[1:] == value[1:].lower()


def _is_determined_by_labels(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether the cell is a function of the label, as its class index or its directory is."""
    pair_counts = Counter(filter(all, zip(labels, cells, strict=True)))
    mode_counts = {label: frequency for (label, _), frequency in reversed(pair_counts.most_common())}
    # A task that labels only a few rows is no evidence about the cells of the other rows.
    has_coverage = len(_count_values(cells)) <= 2 * len(mode_counts)
    return has_coverage and sum(mode_counts.values()) > 0.95 * pair_counts.total()


def _has_equal_numbers(cells: Sequence[str], labels: Sequence[str]) -> bool:
    """Return whether each cell has its label's number, as `person07` and `7` do."""
    pairs = set(filter(all, zip(cells, labels, strict=True)))
    return all(_extract_numbers(cell)[-1:] == _extract_numbers(label)[-1:] for cell, label in pairs)


def _extract_numbers(text: str) -> list[str]:
    return re.findall(r"0*(\d+)", text)


def _is_equal_to_numbers(cells: Sequence[str], numbers: Sequence[str]) -> bool:
    pairs = {pair for pair in zip(cells, numbers, strict=True) if all(pair)}
    return bool(pairs) and all(cell.isdecimal() and float(cell) == float(number) for cell, number in pairs)
