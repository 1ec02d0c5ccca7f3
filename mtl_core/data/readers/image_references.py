"""Match the cells of a file near the data to the images that are already listed, without disk access."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.runtime.text_normalization import parse_split_name, split_words

_AMBIGUOUS = -1
_MAX_DEPTH = 6  # of the trailing path components that are compared
_MAX_COUNTER_SPARSITY = 10


class ImageIndex:
    """Finds an image by the trailing components of its path, with or without the suffix."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._index_by_depth: dict[int, dict[tuple[str, ...], int]] = {}

    def __len__(self) -> int:
        return len(self._paths)

    def find_image(self, reference: str) -> int | None:
        """Return the index of the only image that matches. A directory in `reference` must match too."""
        parts = _split_reference(reference)
        for depth in range(min(len(parts), 2), min(len(parts), _MAX_DEPTH) + 1):
            index = self._get_index(depth).get(parts[-depth:])
            if index is None:
                return None
            if index != _AMBIGUOUS:
                # Names often restart in each split, so test/cat/1.jpg is not train/cat/1.jpg.
                other_directories = set(parts[:-depth]).difference(self._parts[index])
                return None if any(map(_is_split_name, other_directories)) else index
        return None

    def is_counter_value(self, reference: str) -> bool:
        """Return whether `reference` is a plain integer that would match an image by coincidence."""
        return reference.isdecimal() and str(int(reference[:18])) == reference and self._has_dense_numbers

    @cached_property
    def _has_dense_numbers(self) -> bool:
        numbers = sorted(int(name[:18]) for (name,) in self._get_index(1) if name.isdecimal())
        return bool(numbers) and numbers[len(numbers) // 2] < _MAX_COUNTER_SPARSITY * len(numbers)

    @cached_property
    def _parts(self) -> list[tuple[str, ...]]:
        return [_split_reference(str(path)) for path in self._paths]

    def _get_index(self, depth: int) -> dict[tuple[str, ...], int]:
        if depth not in self._index_by_depth:
            index_by_key: dict[tuple[str, ...], int] = {}
            for index, parts in enumerate(self._parts):
                key = parts[-depth:]
                index_by_key[key] = _AMBIGUOUS if key in index_by_key else index
            self._index_by_depth[depth] = index_by_key
        return self._index_by_depth[depth]


@lru_cache(maxsize=1024)
def _is_split_name(name: str) -> bool:
    return any(parse_split_name(word) for word in split_words(name))


def _split_reference(reference: str) -> tuple[str, ...]:
    text = reference.rpartition(".")[0] if has_image_suffix(reference) else reference
    text = text.casefold().replace("\\", "/")
    if text.startswith((".", "/")):
        text = re.sub(r"^(\.{0,2}/)+", "", text)
    return tuple(text.rsplit("/", _MAX_DEPTH))
