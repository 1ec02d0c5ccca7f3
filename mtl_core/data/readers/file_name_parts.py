"""Extract parts of file names with regular expressions, and propose the parts that may identify subjects."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_SEPARATOR = "[-_. ]"
_FIELD = "[^-_. ]+"
_MAX_PART_COUNT = 8
_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class NamePattern:
    regex: str
    is_composite: bool  # whether it captures several parts, of which one may be the label


def extract_name_parts(regex: str, file_names: Sequence[str]) -> list[str]:
    r"""Return what `regex` captures in each of `file_names`, or "" where it does not match.

    Several capture groups are joined; without any, the whole match counts. The stem is searched first, and
    then the name with its suffix if `regex` contains `\.`.
    """
    search, may_match_suffix = re.compile(regex).search, r"\." in regex
    parts = []
    for name in file_names:
        match = search(name.rpartition(".")[0] or name) or (may_match_suffix and search(name))
        parts.append("/".join(filter(None, match.groups() or [match[0]])).casefold() if match else "")
    return parts


def list_name_patterns(file_names: Sequence[str]) -> list[NamePattern]:
    """Return patterns for the fields, numbers and prefixes of `file_names`.

    They are ordered by where their part ends, since names put a subject before the index of its images.
    """
    stems = sorted({name.rpartition(".")[0] for name in file_names})
    stems = stems[:: len(stems) // _SAMPLE_SIZE + 1]
    mean_end_by_pattern = {}
    for pattern in _generate_patterns():
        if matches := list(filter(None, map(re.compile(pattern.regex).search, stems))):
            ends = [match.end(1) / len(match.string) for match in matches]
            mean_end_by_pattern[pattern] = sum(ends) / len(ends)
    return sorted(mean_end_by_pattern, key=mean_end_by_pattern.__getitem__)


def _generate_patterns() -> Iterator[NamePattern]:
    yield NamePattern(f"^({_FIELD}){_SEPARATOR}", is_composite=False)
    for index in range(1, _MAX_PART_COUNT):
        preceding_fields = f"(?:{_FIELD}{_SEPARATOR}+){{{index}}}"
        yield NamePattern(f"^({preceding_fields}{_FIELD}){_SEPARATOR}", is_composite=True)
        yield NamePattern(f"^{preceding_fields}({_FIELD})", is_composite=False)
    # For subjects with a varying number of fields, as in Ann_Lee_01 and Jo_Ann_Lee_01.
    yield NamePattern(f"^(.+){_SEPARATOR}{_FIELD}$", is_composite=True)
    # For names without separators, as in video7frame003 and ann01.
    yield NamePattern(r"^(\D+)\d+$", is_composite=False)
    yield NamePattern(r"^(\D*\d+)", is_composite=False)
    yield NamePattern(r"^\D*(\d+)", is_composite=False)
    for index in range(1, _MAX_PART_COUNT // 2):
        preceding_numbers = rf"\D*(?:\d+\D+){{{index}}}"
        yield NamePattern(rf"^({preceding_numbers}\d+)", is_composite=True)
        yield NamePattern(rf"^{preceding_numbers}(\d+)", is_composite=False)
