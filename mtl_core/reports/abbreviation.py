"""Unique abbreviations of task, label and file names, for figures with limited space."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from rich.cells import cell_len, set_cell_size

from mtl_core.runtime.formatting import truncate_middle


def abbreviate_names(names: Iterable[str], max_width: int) -> dict[str, str]:
    """Map each name to a distinct abbreviation of at most `max_width` columns. A CJK character takes two."""
    names_by_truncation = defaultdict(list)
    for name in dict.fromkeys(names):
        names_by_truncation[_truncate(name, max_width)].append(name)
    abbreviations: dict[str, str] = {}
    for truncation, group in names_by_truncation.items():
        abbreviations |= _resolve_collision(group, max_width) if len(group) > 1 else {group[0]: truncation}

    # Names that differ at several distant positions may still collide, and are numbered.
    counts = Counter(abbreviations.values())
    colliding_names = [name for name, abbreviation in abbreviations.items() if counts[abbreviation] > 1]
    for number, name in enumerate(colliding_names, 1):
        suffix = f" #{number}"
        abbreviations[name] = _truncate(abbreviations[name], max_width - len(suffix)) + suffix
    return abbreviations


def _resolve_collision(names: Sequence[str], max_width: int) -> dict[str, str]:
    """Abbreviate to the first characters, then the differing substring with as much context as fits."""
    prefix_length = _measure_common_prefix(names)
    suffix_length = _measure_common_prefix([name[prefix_length:][::-1] for name in names])
    head = set_cell_size(names[0], max_width // 5).rstrip()
    difference_width = max(cell_len(name[prefix_length : len(name) - suffix_length]) for name in names)
    context_length = max((max_width - cell_len(f"{head}……") - difference_width) // 2, 0)

    start, trimmed_length = max(prefix_length - context_length, 0), max(suffix_length - context_length, 0)
    prefix = f"{head}…" if start > len(head) else names[0][:start]
    suffix = "…" if trimmed_length else ""
    middle_width = max_width - cell_len(prefix + suffix)
    return {
        name: prefix + _truncate(name[start : len(name) - trimmed_length], middle_width) + suffix
        for name in names
    }


def _measure_common_prefix(names: Sequence[str]) -> int:
    is_common = (len(set(characters)) == 1 for characters in zip(*names, strict=False))
    return sum(takewhile(bool, is_common))


def _truncate(name: str, max_width: int) -> str:
    name = " ".join(name.split())  # HTML collapses whitespace too.
    candidates = (truncate_middle(name, length) for length in range(max_width, 1, -1))
    return next((candidate for candidate in candidates if cell_len(candidate) <= max_width), "…")
