"""Reconcile the sources of one column that write their labels or tags in different syntaxes."""

from collections.abc import Sequence

from mtl_core.data.readers.column_roles import ColumnRole, infer_column_role
from mtl_core.data.readers.tag_parsing import detect_tag_separator, format_tags, parse_list, split_tags


def unify_tag_syntax(columns: Sequence[list[str]]) -> list[list[str]]:
    """Rewrite one column of several sources so that their concatenation parses as each does alone.

    Label Studio exports `["cat"]` for the label `cat`, and `["a", "b"]` for the tags `a b`.
    """
    is_list_column = [
        any(cells) and all(parse_list(cell) is not None for cell in set(cells) - {""}) for cells in columns
    ]
    text_columns = [
        cells for cells, is_list in zip(columns, is_list_column, strict=True) if any(cells) and not is_list
    ]
    lists = [
        parse_list(cell) or []
        for cells, is_list in zip(columns, is_list_column, strict=True)
        if is_list
        for cell in set(cells) - {""}
    ]
    if not text_columns or (not lists and len(set(map(detect_tag_separator, text_columns))) == 1):
        return list(columns)
    tag_columns = [
        cells
        for cells in text_columns
        if detect_tag_separator(cells) and infer_column_role(cells) is ColumnRole.TAGS
    ]
    if not tag_columns and all(len(items) < 2 for items in lists):
        return [
            [(parse_list(cell) or [cell])[0] for cell in cells] if is_list else cells
            for cells, is_list in zip(columns, is_list_column, strict=True)
        ]
    # Any other source may have tags that contain spaces, or tags that spaces separate.
    known_tags = {tag for items in lists for tag in items}
    known_tags.update(tag for cells in tag_columns for tags in split_tags(cells).values() for tag in tags)
    return [_format_as_lists(cells, known_tags) for cells in columns]


def _format_as_lists(cells: list[str], known_tags: set[str]) -> list[str]:
    tags_by_cell = split_tags(cells, known_tags)
    return [format_tags(tags_by_cell[cell]) if cell in tags_by_cell else cell for cell in cells]
