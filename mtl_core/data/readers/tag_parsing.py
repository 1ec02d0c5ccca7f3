"""Parse and format multilabel cells: collection literals, or tags joined by a separator."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

from mtl_core.data.readers.label_normalization import SPREADSHEET_ERRORS
from mtl_core.runtime.text_normalization import normalize_text

# In order of precedence. Each string has the forms of one separator in Latin, CJK and Arabic text.
_SEPARATOR_CLASSES = ("|｜", ";；﹔؛", ",，﹐、､،", "\n")
_SEPARATORS = "".join(_SEPARATOR_CLASSES)

# A list, set or tuple as Python, NumPy, PyTorch, R or PostgreSQL prints it.
_COLLECTION_PATTERN = re.compile(
    r"\[(?P<list>.*)\]|\{(?P<set>.*)\}|\((?P<tuple>|.*,.*)\)|(?:c|set|frozenset)\((?P<call>|[^{].*)\)"
    r"|(?:frozenset|array|tensor)\([\[{](?P<wrapped>.*)[\]}](?:, dtype=[^,]*)?\)|character\(0(?P<empty>)\)",
    re.DOTALL,
)
_ITEM_PATTERN = re.compile(
    r"""[\s,]*+(?:(?P<scalar>np\.\w+\()?(?P<quoted>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?(scalar)\))"""
    r"""(?=[\s,]|$)|np\.\w+\((?P<number>[^()]*)\)|(?P<bare>[^,'"\s\[\]{}(][^,\[\]{}]*+)(?=,|$))""",
    re.DOTALL,
)
_SPACED_VALUES_PATTERN = re.compile(r"(?:[-\d.\s]|True|False)+")
_LITERAL_START_PATTERN = re.compile(r"""\w*[\[({]\s*['"\[({]|[\[{][^\]}]*$|[\[{].*(\.\.\.|:).*[\]}]$""")
_INDICATOR_PATTERN = re.compile(r"[01](\.0*)?|true|false", re.IGNORECASE)


def format_tags(tags: Iterable[str]) -> str:
    """Return the canonical multilabel cell: a JSON list of the sorted, distinct, non-empty `tags`."""
    return json.dumps(sorted(set(tags) - {""}), ensure_ascii=False)


def parse_list(cell: str) -> list[str] | None:
    """Return the items of a flat list, set or tuple literal, or None for any other cell."""
    if not cell.endswith(("]", "}", ")")) or not (match := _COLLECTION_PATTERN.fullmatch(cell)):
        return None
    try:
        items = json.loads(cell, parse_int=str, parse_float=str)
    except ValueError, RecursionError:
        return _parse_items(match[str(match.lastgroup)], may_be_mapping=match.lastgroup == "set")
    if (isinstance(items, dict) and items) or any(isinstance(item, list | dict) for item in items):
        return None
    return [str(item).strip() for item in items if item is not None]


def _parse_items(content: str, *, may_be_mapping: bool) -> list[str] | None:
    """Parse the text between a literal's brackets. Return None if it is nested, truncated or a mapping."""
    if _SPACED_VALUES_PATTERN.fullmatch(content):
        return None if "..." in content else content.split()
    content, position, items = content.rstrip(", \n"), 0, []
    while position < len(content):
        match = _ITEM_PATTERN.match(content, position)
        if not match:
            return None
        position, text = match.end(), (match["bare"] or match["number"] or "").strip()
        if text.startswith("...") or (may_be_mapping and ":" in text) or text.count(")") != text.count("("):
            return None
        if match["quoted"]:
            items.append(_parse_string(match["quoted"]).strip())
        elif text not in ("None", "nan"):
            items.append(text)
    return items


def _parse_string(literal: str) -> str:
    if "\\" not in literal:
        return literal[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):  # An unknown escape sequence stays as it is.
            return str(ast.literal_eval(literal))
    except SyntaxError, ValueError:
        return literal[1:-1]


def detect_tag_separator(cells: Collection[str]) -> str | None:
    """Return the separator of highest precedence in `cells`, so that a tag between `|` may contain `,`."""
    text = "".join(cell for cell in cells if parse_list(cell) is None)
    return next((separator for separator in _SEPARATORS if separator in text), None)


def split_tags(cells: Sequence[str], known_tags: Collection[str] = ()) -> dict[str, list[str]]:
    """Return the tags of each distinct, non-missing cell.

    Whitespace separates tags only if the column has no other separator. `known_tags` are never split.
    """
    distinct_cells = [
        cell for cell in dict.fromkeys(cells) if normalize_text(cell) not in {"", *SPREADSHEET_ERRORS}
    ]
    list_tags = {cell: items for cell in distinct_cells if (items := parse_list(cell)) is not None}
    known_keys = set(map(normalize_text, known_tags))
    text_cells = [cell for cell in distinct_cells if cell not in list_tags]
    unknown_cells = {cell for cell in text_cells if normalize_text(cell) not in known_keys}
    separator = detect_tag_separator(unknown_cells)
    if not separator and (any(list_tags.values()) or any(" " in key for key in known_keys)):
        separator = _SEPARATORS[0]  # The tags may contain spaces, so a text cell is a single tag.
    pattern = next((f"[{forms}]" for forms in _SEPARATOR_CLASSES if separator and separator in forms), r"\s+")
    text_tags = {
        cell: [tag.strip() for tag in re.split(pattern, cell)] if cell in unknown_cells else [cell]
        for cell in text_cells
    }
    distinct_tags = {tag for tags in text_tags.values() for tag in tags}
    vocabulary = known_keys | set(map(normalize_text, distinct_tags))

    def split_on_any_separator(tag: str) -> list[str]:
        """Split a tag whose parts are all tags elsewhere: its row used a different separator."""
        parts = [part.strip() for part in re.split(f"[{_SEPARATORS}]", tag)]
        return (
            parts
            if normalize_text(tag) not in known_keys and vocabulary.issuperset(map(normalize_text, parts))
            else [tag]
        )

    parts_by_tag = {tag: split_on_any_separator(tag) for tag in distinct_tags}
    tags_by_cell = {
        cell: [part for tag in tags for part in parts_by_tag[tag] if part] for cell, tags in text_tags.items()
    }
    return _decode_multi_hot(tags_by_cell | list_tags)


def find_malformed_cells(tags_by_cell: Mapping[str, list[str]], known_tags: Collection[str]) -> list[str]:
    """Return the cells that `split_tags` can't read: broken or nested literals, and ragged 0/1 vectors."""
    if _has_only_indicators(tags_by_cell):  # Vectors of one length are already decoded.
        return [cell for cell, tags in tags_by_cell.items() if len(tags) > 2]
    return [
        cell
        for cell in tags_by_cell
        if _LITERAL_START_PATTERN.match(cell) and parse_list(cell) is None and cell not in known_tags
    ]


def _has_only_indicators(tags_by_cell: Mapping[str, list[str]]) -> bool:
    return all(_INDICATOR_PATTERN.fullmatch(tag) for tags in tags_by_cell.values() for tag in tags)


def _decode_multi_hot(tags_by_cell: dict[str, list[str]]) -> dict[str, list[str]]:
    """Convert the cells to label indices if all that have items are 0/1 vectors of one length, at least 2."""
    vectors = {cell: tags for cell, tags in tags_by_cell.items() if tags}
    lengths = set(map(len, vectors.values()))
    if len(lengths) != 1 or lengths == {1} or not _has_only_indicators(vectors):
        return tags_by_cell
    if vectors.keys() <= {format_tags("01"), "{0, 1}"}:  # the set of the tags 0 and 1
        return tags_by_cell
    return {
        cell: [str(index) for index, item in enumerate(items) if item[0] in "1tT"]
        for cell, items in tags_by_cell.items()
    }


def unwrap_singleton_lists(cells: Sequence[str]) -> Sequence[str]:
    """Replace `[]` with "", and `["a"]` with `a` if every non-empty cell is a list."""
    lists = {cell: parse_list(cell) for cell in set(cells) if cell}
    if None in lists.values():
        return ["" if cell == "[]" else cell for cell in cells]
    labels = {cell: "".join(items) for cell, items in lists.items() if items is not None and len(items) < 2}
    return [labels.get(cell, cell) for cell in cells]
