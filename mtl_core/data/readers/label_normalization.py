"""Normalize labels: merge their spelling variants, and map numbered labels to names."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from mtl_core.data.readers.limits import MAX_LABELS
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import (
    find_frequent_case_variants,
    get_natural_sort_key,
    is_letter_case_significant,
    normalize_name,
    normalize_preserving_case,
    normalize_preserving_single_letters,
    normalize_text,
)
from mtl_core.settings.data import LabelCase

SPREADSHEET_ERRORS = {"#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}
_PLACEHOLDER_LABELS = {"-1", "?", "unknown", "unlabeled", "unlabelled"}
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,18}")

type _Normalizer = Callable[[str], str]  # returns the key that all spellings of one label share


def merge_spellings(
    task_name: str,
    cells: Sequence[str],
    known_labels: Collection[str] = (),
    training_cells: Sequence[str] = (),
    label_case: LabelCase = "auto",
) -> tuple[list[str], list[str]]:
    """Return `cells` with one spelling per label, and notes on the changes.

    The spelling is that of `known_labels`, or else the most frequent one. Spreadsheet errors become "".
    Whether case is significant is inferred from `known_labels`, or else from `training_cells`. Other
    splits are ignored, since each may follow a different convention.
    """
    if known_labels:
        normalize = _infer_normalizer_from_labels(known_labels)
    else:
        normalize = _infer_normalizer_from_cells(task_name, training_cells, label_case)
    counts = Counter(cells)
    variants = defaultdict(list)
    for cell in sorted(counts, key=lambda cell: (-counts[cell], len(cell), cell)):
        variants[normalize(cell)].append(cell)
    error_cells = [cell for key in sorted(SPREADSHEET_ERRORS) for cell in variants.pop(key, [])]
    variants.pop("", None)
    # pandas writes 1 as 1.0 in a column with missing values, so integer labels take the normalized form.
    are_integers = all(map(_INTEGER_PATTERN.fullmatch, variants))
    canonical = {key: key if are_integers else spellings[0] for key, spellings in variants.items()}
    canonical |= {normalize(label): label for label in known_labels}
    replacements = {cell: canonical[key] for key, spellings in variants.items() for cell in spellings}

    notes = []
    if merged := [" = ".join(map(repr, variants[key])) for key in sorted(variants) if len(variants[key]) > 1]:
        notes.append(f"Merged spellings in {task_name}: {format_list(merged)}.")
    if not known_labels and (case_variants := _group_case_variants(variants)):
        examples = format_list(map(" and ".join, case_variants.values()), 3)
        notes.append(
            f"Kept labels of {task_name} apart by their letter case: {examples}. "
            "If they mean the same, pass --label-case merge."
        )
    if error_cells:
        examples = format_list(error_cells)
        notes.append(f"Took the spreadsheet errors in {task_name} as missing labels: {examples}.")
    return [replacements.get(cell, "") for cell in cells], notes


def _infer_normalizer_from_labels(known_labels: Collection[str]) -> _Normalizer:
    case_variants = _group_case_variants(known_labels)
    has_cased_letters = any(len(key) == 1 for key in case_variants)
    return _make_normalizer(case_variants, has_cased_letters=has_cased_letters)


def _infer_normalizer_from_cells(task_name: str, cells: Sequence[str], label_case: LabelCase) -> _Normalizer:
    if label_case == "merge":
        return normalize_text
    has_cased_letters = is_letter_case_significant(cells)
    ambiguous_groups = [
        variants
        for variants in find_frequent_case_variants(cells)
        if not (has_cased_letters and len(variants[0]) == 1)
    ]
    if ambiguous_groups and label_case == "auto":
        examples = format_list((" and ".join(map(repr, variants)) for variants in ambiguous_groups), 3)
        raise MtlError(
            f"Task {task_name} has frequent labels that differ only in letter case: {examples}. "
            "Run the command again with one of these:\n"
            "  --label-case keep   if they are distinct labels\n"
            "  --label-case merge  if they are the same label"
        )
    case_sensitive_keys = _group_case_variants(cells) if ambiguous_groups else {}
    return _make_normalizer(case_sensitive_keys, has_cased_letters=has_cased_letters)


def _make_normalizer(case_sensitive_keys: Collection[str], *, has_cased_letters: bool) -> _Normalizer:
    """Return a normalizer that preserves case in `case_sensitive_keys`, and optionally in single letters."""

    def normalize(cell: str) -> str:
        if normalize_text(cell) in case_sensitive_keys:
            return normalize_preserving_case(cell)
        return normalize_preserving_single_letters(cell) if has_cased_letters else normalize_text(cell)

    return normalize


def _group_case_variants(labels: Collection[str]) -> dict[str, list[str]]:
    """Return the labels that occur in more than one case, grouped by their normalized form."""
    groups = defaultdict(list)
    for label in sorted(set(map(normalize_preserving_case, set(labels)))):
        groups[normalize_text(label)].append(label)
    return {key: variants for key, variants in groups.items() if len(variants) > 1}


def find_test_placeholder(
    cells: Sequence[str], splits: Sequence[str], known_labels: Collection[str]
) -> str | None:
    """Return the placeholder that fills an unlabelled test split, as in a competition's `test/unknown`."""
    pairs = set(zip(cells, splits, strict=True))
    test_labels = {cell for cell, split in pairs if split == "test"} - {""}
    if len(test_labels) != 1:
        return None
    label = test_labels.pop()
    is_real_label = label in known_labels or any(cell == label and split != "test" for cell, split in pairs)
    return label if normalize_text(label) in _PLACEHOLDER_LABELS and not is_real_label else None


def check_label_count(task_name: str, labels: Sequence[str]) -> None:
    """Raise MtlError if `labels` has more than MAX_LABELS distinct values."""
    if (label_count := len(set(labels) - {""})) > MAX_LABELS:
        raise MtlError(
            f"Task {task_name} has {label_count:,} labels; the limit is {MAX_LABELS:,}. "
            "Merge rare labels, or select other columns with --tasks."
        )


def parse_label_names(
    setting: Mapping[str, Sequence[str] | Mapping[str, str]], task_names: Sequence[str], label_case: LabelCase
) -> dict[str, dict[str, str]]:
    """Validate `--label-names`, and return it as {task name: {label number: label name}}."""
    spellings = {normalize_name(name): name for name in task_names}
    normalize = normalize_preserving_case if label_case == "keep" else normalize_preserving_single_letters
    names_by_task = {}
    for key, names in setting.items():
        if normalize_name(key) not in spellings:
            raise MtlError(
                f"--label-names has the key {key!r}, which is not a task. Use one of: "
                f"{format_list(task_names, 20)}."
            )
        pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
        mapping = {normalize_preserving_case(str(number)): name.strip() for number, name in pairs}
        distinct_names = set(map(normalize, mapping.values())) - {""}
        if not mapping or len(distinct_names) < len(mapping):
            raise MtlError(
                f"--label-names for {key} has an empty or repeated name: "
                f"{format_list(mapping.values(), 20)}. Give each number a unique name."
            )
        names_by_task[spellings[normalize_name(key)]] = mapping
    return names_by_task


def apply_label_names(cells: Sequence[str], label_names: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return `cells` with numbers replaced by names, and the values that are neither a key nor a name."""
    exact_lookup = {normalize_preserving_case(name): name for name in label_names.values()} | dict(
        label_names
    )
    lookup = {normalize_text(key): name for key, name in exact_lookup.items()} | exact_lookup
    names = {}
    for cell in set(cells):
        key = normalize_text(cell)
        unpadded_key = str(int(key)) if _INTEGER_PATTERN.fullmatch(key) else key
        names[cell] = (
            lookup.get(normalize_preserving_case(cell)) or lookup.get(key) or lookup.get(unpadded_key)
        )
    unmapped = [
        cell
        for cell, name in names.items()
        if not name and normalize_text(cell) not in {"", *SPREADSHEET_ERRORS}
    ]
    return [names[cell] or cell for cell in cells], sorted(unmapped, key=get_natural_sort_key)
