"""Classifying numbered codes by stem: `video1` is a subject, `grade1` a category, `cow1` either."""

import re
from collections.abc import Collection

from mtl_core.runtime.text_normalization import split_words

_SUBJECT_STEMS = "patient|subject|subj|participant|person|video|vid|clip|movie|recording|sequence|seq|scene"
_CATEGORY_STEMS = frozenset(
    {"grade", "stage", "level", "class", "label", "type", "category", "group", "phase", "size", "zoom", "mag"}
    | {"cam", "camera", "view", "angle", "pose", "side", "channel", "scanner", "device", "site", "center"}
    | {"fold", "split", "set", "part", "batch", "shard", "train", "val", "test", "version", "day", "week"}
    | {"aug", "copy", "crop", "tile", "patch", "rot", "flip", "img", "image", "photo", "frame", "slice"}
)

_SUBJECT_NAME_PATTERN = re.compile(rf"(.* )?({_SUBJECT_STEMS}) (id|uid)")
_SUBJECT_WORD_CODE_PATTERN = re.compile(rf"(.*/)?({_SUBJECT_STEMS})[-_ ]?\d+", re.IGNORECASE)
_SUBJECT_LETTER_CODE_PATTERN = re.compile(r"(.*/)?[psv]\d{2,}", re.IGNORECASE)
_WORD_CODE_PATTERN = re.compile(r"(?:.*/)?([^\W\d_]{3,})[-_ ]?\d+")


def has_subject_words(name: str, values: Collection[str]) -> bool:
    """Return whether `name` or all `values` spell out a subject, as `clip_id` and `video1` do."""
    return bool(_SUBJECT_NAME_PATTERN.fullmatch(" ".join(split_words(name)))) or all(
        map(_SUBJECT_WORD_CODE_PATTERN.fullmatch, values)
    )


def has_subject_codes(name: str, values: Collection[str]) -> bool:
    """Like `has_subject_words`, but also for abbreviations such as `P001`."""
    return has_subject_words(name, values) or all(map(_SUBJECT_LETTER_CODE_PATTERN.fullmatch, values))


def has_unknown_stem(values: Collection[str]) -> bool:
    """Return whether `values` number one word that is not known to be a category, as `cow1` to `cow4` do."""
    stems = {
        match[1].casefold() if (match := _WORD_CODE_PATTERN.fullmatch(value)) else "" for value in values
    }
    return len(stems) == 1 and stems.isdisjoint({"", *_CATEGORY_STEMS})
