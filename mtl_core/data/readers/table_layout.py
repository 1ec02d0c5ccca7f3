"""Detect the layout of a sheet: its header, its data rows and its path column."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mtl_core.data.readers.image_lists import has_annotation_name, is_image_cell, split_references
from mtl_core.data.readers.image_paths import ImageLocator, has_image_suffix
from mtl_core.data.readers.table_formats import SCHEMA_LINE_NUMBER, Line, Sheet
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.runtime.text_normalization import normalize_name, normalize_text

# The columns that `mtl augment` adds to its table.
AUGMENTED_FROM_COLUMN = "augmented_from"  # the source image of an augmented row
AUGMENT_GROUP_COLUMN = "augmented_with_group"  # the value of its `--group`
AUGMENT_TASKS_COLUMN = (
    "augmented_with_tasks"  # the value of its `--tasks`, unless all are plain multiclass tasks
)
AUGMENT_SPLIT_COLUMN = "augmented_with_draw"  # the split that was drawn for each row: 0, 1 or 2

_SAMPLE_SIZE = 200
_MIN_DISTINCT_FRACTION = 0.8
# In order of preference, which selects the path column if several columns reference images.
_PATH_HEADER_PATTERNS = [
    re.compile(r"(image|img|file|photo|picture)?path"),
    re.compile(r"(image|img|file|photo|picture)(name|file|filename|id)?|fname"),
    re.compile(r"id|name"),
]
_UNRECOGNIZED_HEADER_RANK = len(_PATH_HEADER_PATTERNS)
_HORIZONTAL_RULE_PATTERN = re.compile(r"[-=_*+:|` ]{3,}")


@dataclass(frozen=True)
class TableLayout:
    header: list[str] | None
    rows: list[Line]  # padded to the same width as each other and the header
    path_indices: list[int]  # several if a row has several images
    notes: list[str]


def detect_layout(
    sheet: Sheet, file: Path, locator: ImageLocator, path_column: str | None
) -> TableLayout | None:
    """Return the layout of `sheet`, or None if no column references images.

    Images are recognized by their suffix, or else as ids that `locator` resolves. The header is chosen
    among the lines above the first image.
    """

    def is_image_id(cell: str) -> bool:
        _, error = locator.locate(cell)
        return not error or cell in locator.ambiguous_matches

    sample = sheet.lines[:_SAMPLE_SIZE]
    image_indices = _find_matching_cells(sample, is_image_cell)
    has_suffixes = max(_count_by_column(image_indices).values(), default=0) >= max(len(sample) / 10, 1)
    if not has_suffixes:
        image_indices = _find_matching_cells(sample, is_image_id)
    if not (image_counts := _count_by_column(image_indices)):
        return None
    threshold = max(image_counts.values()) / 2
    candidates = sorted(index for index, image_count in image_counts.items() if image_count > threshold)
    first_row = next(row for row, indices in enumerate(image_indices) if indices.intersection(candidates))

    header_row = _find_header_row(sample, first_row, candidates)
    if header_row is None:
        header = None
        body_start = max((row + 1 for row in range(first_row) if _count_filled(sample[row]) < 2), default=0)
    else:
        header, body_start = sample[header_row].cells, header_row + 1
        if _is_first_header_omitted(header, sample[first_row:], candidates[0]):
            header = ["", *header]
    if path_column:
        path_indices = _find_named_columns(path_column, header, len(sample[first_row].cells), file)
    else:
        path_index = _select_path_column(candidates, header, sample[first_row:], file, locator, has_suffixes)
        path_indices = (
            _add_sibling_columns(path_index, header, sample[first_row:], file, locator)
            if has_suffixes
            else [path_index]
        )

    is_image = is_image_cell if has_suffixes else is_image_id
    rows, skipped_lines = _partition_data_rows(sheet.lines[body_start:], header, path_indices, is_image)
    notes = []
    if skipped_lines:
        notes.append(f"Passed over lines of {file.name} that aren't rows: {format_list(skipped_lines)}.")
    if (
        not has_suffixes
        or sum(_get_column_name(header, index) != AUGMENTED_FROM_COLUMN for index in candidates) > 1
    ):
        names = format_list((_get_column_name(header, index) for index in path_indices), 20)
        notes.append(f"Took the images of {file.name} from {names}.")
    if sheet.delimiter == " " and header is None:
        _check_word_counts(rows, file)
    if sheet.delimiter:
        notes += _check_row_widths(rows, header, file)
    width = max(len(header or ()), *(len(line.cells) for line in rows))
    for cells in (header or [], *(line.cells for line in rows if len(line.cells) < width)):
        cells += [""] * (width - len(cells))
    return TableLayout(header, rows, path_indices, notes)


def _find_matching_cells(lines: list[Line], predicate: Callable[[str], bool]) -> list[set[int]]:
    """Return, for each line, the column indices of the cells that satisfy `predicate`."""
    return [{index for index, cell in enumerate(line.cells) if predicate(cell)} for line in lines]


def _count_by_column(indices_by_line: list[set[int]]) -> Counter[int]:
    return Counter(index for indices in indices_by_line for index in indices)


def _count_filled(line: Line) -> int:
    return sum(map(bool, line.cells))


def _get_cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def _get_column_name(header: list[str] | None, index: int) -> str:
    return _get_cell(header or [], index) or f"column{index + 1}"


def _rank_path_header(name: str) -> int:
    """Rank `name` as the header of a path column; lower is better, and an empty name is last."""
    key = normalize_name(name).lstrip("# ")
    ranks = (rank for rank, pattern in enumerate(_PATH_HEADER_PATTERNS) if pattern.fullmatch(key))
    return next(ranks, _UNRECOGNIZED_HEADER_RANK if name else _UNRECOGNIZED_HEADER_RANK + 1)


def _find_header_row(sample: list[Line], first_row: int, candidates: list[int]) -> int | None:
    """Return the row above `first_row` that has a conventional path header, or else the most cells."""
    if sample[0].number == SCHEMA_LINE_NUMBER:
        return 0
    data_cells = {
        (index, cell) for line in sample[first_row:] for index, cell in enumerate(line.cells) if cell
    }
    scores = []
    for row, line in enumerate(sample[:first_row]):
        names, filled_count = [_get_cell(line.cells, index) for index in candidates], _count_filled(line)
        has_path_header = any(_rank_path_header(name) < _UNRECOGNIZED_HEADER_RANK for name in names)
        is_data_row = 2 * len(data_cells.intersection(enumerate(line.cells))) >= max(filled_count - 1, 1)
        if has_path_header or (filled_count > 1 and not is_data_row and not _is_horizontal_rule(line)):
            # A data row whose file is missing also precedes `first_row`, but its image id has digits.
            has_no_digits = not any(re.search(r"\d", name) for name in names)
            scores.append((has_path_header and filled_count > 1, filled_count, has_no_digits, row))
    return max(scores)[-1] if scores else None


def _is_horizontal_rule(line: Line) -> bool:
    return bool(_HORIZONTAL_RULE_PATTERN.fullmatch("".join(line.cells)))


def _is_first_header_omitted(header: list[str], rows: list[Line], path_index: int) -> bool:
    """Return whether `header` is shifted left by one, as R and CelebA write no name for the first column."""
    if any(len(line.cells) != len(header) + 1 for line in rows) or not any(line.cells[-1] for line in rows):
        return False
    if _rank_path_header(_get_cell(header, path_index)) < _UNRECOGNIZED_HEADER_RANK:
        return False
    return path_index == 0 or _rank_path_header(header[path_index - 1]) < _rank_path_header("id")


def _find_named_columns(text: str, header: list[str] | None, width: int, file: Path) -> list[int]:
    """Return the column that `text` names, or else those in its comma-separated list."""
    names = [_get_column_name(header, index) for index in range(len(header) if header else width)]
    keys = list(map(normalize_name, names))
    requested = [text] if normalize_name(text) in keys else text.split(",")
    for name in requested:
        if normalize_name(name) not in keys:
            raise MtlError(
                f"--path-column names {name!r}, but that column is missing in {file}. "
                f"Choose from: {format_list(names, 30)}."
            )
    return sorted({keys.index(normalize_name(name)) for name in requested})


def _locate_column(index: int, sample: list[Line], locator: ImageLocator) -> list[Path]:
    """Return the files that a column references."""
    references = (text for line in sample for text in split_references(_get_cell(line.cells, index), locator))
    return [path for path, error in map(locator.locate, references) if not error]


def _add_sibling_columns(
    path_index: int, header: list[str] | None, rows: list[Line], file: Path, locator: ImageLocator
) -> list[int]:
    """Return the path column with those whose header ranks the same, and that reference other images."""
    rank, files = _rank_path_header(_get_cell(header or [], path_index)), None
    indices = [path_index]
    for index in range(max(len(line.cells) for line in rows)):
        name = _get_cell(header or [], index)
        if index == path_index or _rank_path_header(name) != rank or _is_reserved(name):
            continue
        if any(is_image_cell(_get_cell(line.cells, index)) for line in rows):
            files = files or set(_locate_column(path_index, rows, locator))
            paths = _locate_column(index, rows, locator)
            # A column that repeats a few files, such as templates, doesn't show the row's item.
            if not files.issuperset(paths) and len(set(paths)) >= _MIN_DISTINCT_FRACTION * len(paths):
                indices.append(index)
    names = [_get_column_name(header, index) for index in sorted(indices)]
    if len(indices) > 1 and has_annotation_name(names):
        raise _build_several_columns_error(file, names)
    return sorted(indices)


def _is_reserved(name: str) -> bool:
    return normalize_name(name) == normalize_name(AUGMENTED_FROM_COLUMN)


def _build_several_columns_error(file: Path, names: list[str]) -> AmbiguousDataError:
    return AmbiguousDataError(
        f"{file} references images in several columns: {format_list(names)}.",
        "path_column",
        {name: f"to use the images in {name}" for name in names}
        | {",".join(names): "to predict from all images of a row"},
    )


def _select_path_column(
    candidates: list[int],
    header: list[str] | None,
    sample: list[Line],
    file: Path,
    locator: ImageLocator,
    has_suffixes: bool,
) -> int:
    """Return the candidate with the best header among those that resolve to the most distinct files."""
    names = {index: _get_cell(header or [], index) for index in candidates}
    unreserved = [index for index in candidates if not _is_reserved(names[index])]
    paths_by_column = {index: _locate_column(index, sample, locator) for index in unreserved or candidates}
    # Numeric labels and row indices also resolve as numeric ids, but labels repeat and an index has no name.
    max_file_count = max(len(set(paths)) for paths in paths_by_column.values())
    ranks = {
        index: _rank_path_header(names[index])
        for index, paths in paths_by_column.items()
        if len(set(paths)) >= _MIN_DISTINCT_FRACTION * max_file_count
    }
    best, *tied = (index for index, rank in ranks.items() if rank == min(ranks.values()))
    if not has_suffixes and any(paths_by_column[index] != paths_by_column[best] for index in tied):
        raise _build_several_columns_error(file, [_get_column_name(header, index) for index in (best, *tied)])
    return best


def _partition_data_rows(
    lines: list[Line], header: list[str] | None, path_indices: list[int], is_image: Callable[[str], bool]
) -> tuple[list[Line], list[int]]:
    """Return the data rows, and the line numbers of the other lines."""
    rows, skipped_lines = [], []
    for position, line in enumerate(lines, 1):
        has_image = any(is_image(_get_cell(line.cells, index)) for index in path_indices)
        if not has_image and _is_non_data_line(line, header, is_last=position == len(lines)):
            skipped_lines.append(line.number)
        else:
            rows.append(line)
    return rows, skipped_lines


def _is_non_data_line(line: Line, header: list[str] | None, *, is_last: bool) -> bool:
    """Return whether `line` is a comment, a rule, a final total, or the header of a concatenated file."""
    first_value = next(filter(None, line.cells))
    is_comment = line.cells[0].startswith("#") and not any(map(has_image_suffix, line.cells))
    is_total = is_last and normalize_text(first_value).rstrip(":") in {"total", "grand total", "sum"}
    is_header = list(map(normalize_text, line.cells)) == list(map(normalize_text, header or ()))
    return is_comment or is_total or is_header or _is_horizontal_rule(line)


def _check_word_counts(rows: list[Line], file: Path) -> None:
    """Raise MtlError if space-delimited rows differ in width.

    Without a header, an extra word may be another column or part of a label such as `hot dog`.
    """
    labelled_rows = [line for line in rows if _count_filled(line) > 1]
    for line in labelled_rows:
        actual, expected = _count_filled(line), _count_filled(labelled_rows[0])
        if actual != expected:
            raise MtlError(
                f"{file} line {line.number}: {actual} fields, but line {labelled_rows[0].number} has "
                f"{expected}. Quote any cell that contains a space, or use commas as delimiters."
            )


def _check_row_widths(rows: list[Line], header: list[str] | None, file: Path) -> list[str]:
    """Raise MtlError for rows whose cells may be in the wrong columns; return a note on other short rows."""
    [(modal_width, _)] = Counter(len(line.cells) for line in rows).most_common(1)
    width = max(position for position, name in enumerate(header, 1) if name) if header else modal_width
    # Trailing empty cells are allowed as far as the header or most rows have them.
    padded_width = max(modal_width, len(header or ()))
    if long_rows := [line for line in rows if len(line.cells) > padded_width or any(line.cells[width:])]:
        cells = long_rows[0].cells
        raise MtlError(
            f"{file} line {format_list(line.number for line in long_rows)}: {len(cells)} fields; "
            f"expected {width}, as in {'the header' if header else 'most rows'}: {format_list(cells, 12)}. "
            "Quote any cell that contains the delimiter, or give every column a name."
        )
    short_rows = [line for line in rows if len(line.cells) < width]
    if not short_rows:
        return []
    counts = Counter(
        (index, normalize_text(cell)) for line in rows for index, cell in enumerate(line.cells) if cell
    )
    for line in short_rows:
        for index, value in enumerate(map(normalize_text, line.cells)):
            other_row_count = counts[index, value] - 1
            if value and any(counts[later, value] > 4 * other_row_count for later in range(index + 1, width)):
                raise MtlError(
                    f"{file} line {line.number}: {len(line.cells)} fields; expected {width}, and "
                    f"{line.cells[index]!r} appears to belong to a later column. "
                    "Add a delimiter for each empty cell."
                )
    row_count, line_numbers = (
        format_count(len(short_rows), "short row"),
        format_list(line.number for line in short_rows),
    )
    return [f"Took the last cells of {row_count} as empty: {file.name} line {line_numbers}."]
