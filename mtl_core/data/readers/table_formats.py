"""Read a table file (delimited text, JSON, Parquet or a workbook) into sheets of text cells."""

import csv
import io
import json
import math
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from numbers import Rational, Real
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from mtl_core.data.readers.cell_text import LocalizedText, TypedNumber, decode_row
from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.data.readers.limits import MAX_TABLE_BYTES, check_row_count, collect_rows
from mtl_core.data.spreadsheet import is_missing, unescape_cell
from mtl_core.data.staging.origins import is_staged_table
from mtl_core.errors import MtlError

SCHEMA_LINE_NUMBER = 0  # of the column names in a format that has no header line, such as JSON

_ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_DELIMITERS = "\t;,|"
_DELIMITER_SAMPLE_SIZE = 200
# Spreadsheets delimit with `;` in locales that have a decimal comma, and with a tab in any locale.
_LOCALIZED_NUMBER_PATTERNS = {";": re.compile(r"[.,]\d{3}"), "\t": re.compile(r",\d{3}")}
_MAX_JSON_KEYS = 1000  # More keys are probably file names, and the sheet would have quadratic size.
_EXAMPLE_JSON_ROW = '{"path": "a.jpg", "y": "rat"}'
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type _CellRange = tuple[tuple[int, int], tuple[int, int]]  # the first and last cell, as (row, column)


class Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    lines: list[Line]  # without empty lines
    name: str = ""
    delimiter: str = ""  # set for delimited text, where a stray delimiter can shift cells
    is_label_studio_export: bool = False
    annotation_columns: tuple[str, ...] = ()  # the columns that a labelling tool marks as its labels
    notes: tuple[str, ...] = ()


def read_sheets(file: Path, encoding: str | None) -> list[Sheet]:
    """Read `file` in the format of its suffix, by default delimited text. A workbook has several sheets."""
    if is_staged_table(file):
        with file.open(encoding="ascii") as stream:
            return [Sheet(list(_strip_lines(enumerate(map(decode_row, stream)))))]
    suffix = file.suffix.lower()
    if suffix in _ARCHIVE_SUFFIXES:
        raise MtlError(
            f"{file} is not a zip or tar archive. Unpack it, and pass the table or directory in it."
        )
    if has_image_suffix(suffix):
        raise MtlError(f"{file} is a single image. Pass a table or a directory of images.")
    try:
        if (size := file.stat().st_size) > MAX_TABLE_BYTES:
            raise MtlError(
                f"{file} has {size:,} bytes; the limit for a table is 1 GB. Keep only paths and labels in it."
            )
        if suffix in _WORKBOOK_SUFFIXES:
            return _read_workbook(file)
        if suffix in {".parquet", ".pq"}:
            return [_read_parquet(file)]
        text = _read_text(file, encoding)
    except OSError as error:
        raise MtlError(f"{file} can't be read: {error.strerror or error}. Check the file.") from None
    if suffix in {".jsonl", ".ndjson", ".json"}:
        return [_parse_json(text, file)]
    with _override_field_size_limit():
        return [_parse_delimited_text(text, file)]


def convert_to_text(value: object) -> str:
    """Convert a typed value to cell text. A missing value becomes "", and a list or dict becomes JSON."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, list) and len(value) == 1 and has_image_suffix(str(value[0])):
        return str(value[0])
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        return value[:4096].decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, Real | Decimal) and not isinstance(value, Rational) and math.isfinite(value):
        return TypedNumber(value)
    return str(value)


def _strip_lines(lines: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Line]:
    """Strip whitespace from every cell, and drop the lines that are then empty."""
    for number, cells in lines:
        stripped_cells = [cell.strip() for cell in cells]
        if any(stripped_cells):
            yield Line(number, stripped_cells)


def _read_text(file: Path, encoding: str | None) -> str:
    content = file.read_bytes()
    fix = "Save it as CSV UTF-8, or pass its encoding: --encoding gbk, --encoding utf-16, --encoding cp1252."
    try:
        text = content.decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise MtlError(f"--encoding {encoding} is not a known encoding. Try gbk, utf-16 or cp1252.") from None
    except UnicodeError as error:
        line_number = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise MtlError(f"{file} line {line_number} is not {encoding or 'UTF-8'} text. {fix}") from None
    if "\0" in text[:4]:  # UTF-16 without a byte order mark may be valid UTF-8.
        raise MtlError(f"{file} line 1 is not {encoding or 'UTF-8'} text. {fix}")
    return text.removesuffix("\x1a")  # the DOS end-of-file marker


@contextmanager
def _override_field_size_limit() -> Iterator[None]:
    """Raise the csv module's field size limit temporarily: it is process-wide, and belongs to the caller."""
    previous_limit = csv.field_size_limit(MAX_TABLE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _parse_delimited_text(text: str, file: Path) -> Sheet:
    lines = [*io.StringIO(text, newline=""), "\n"]  # The extra line exposes an unclosed quote on the last.
    directive = re.match(r'"?sep=(.)"?\s', text)
    delimiter = directive[1] if directive and directive[1] in _DELIMITERS else _detect_delimiter(lines)
    if delimiter == " ":  # A trailing space does not start a cell.
        lines = [line.rstrip() + "\n" for line in lines]
    records = _iter_csv_records(lines, delimiter, file)
    rows = collect_rows(_strip_lines(records), file)
    if pattern := _LOCALIZED_NUMBER_PATTERNS.get(delimiter):
        for _, cells in rows:
            cells[:] = [LocalizedText(cell) if pattern.search(cell) else cell for cell in cells]
    return Sheet(rows, delimiter=delimiter)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the delimiter that yields the most image names and equal-width lines. Space is the fallback."""
    sample = list(islice((line for line in lines if line.strip()), _DELIMITER_SAMPLE_SIZE))

    def score_delimiter(delimiter: str) -> tuple[int, int, int]:
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in sample]
        rows = [row for row in rows if len(row) > 1]
        image_row_count = sum(any(has_image_suffix(cell.strip()) for cell in row) for row in rows)
        width_counts = Counter(map(len, rows))
        modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
        return image_row_count + width_counts[modal_width], width_counts[modal_width], modal_width

    delimiter = max(_DELIMITERS, key=score_delimiter)
    score, equal_width_count, _ = score_delimiter(delimiter)
    space_score, _, _ = score_delimiter(" ")
    return delimiter if 2 * score >= space_score or equal_width_count > len(sample) / 2 else " "


def _iter_csv_records(lines: list[str], delimiter: str, file: Path) -> Iterator[tuple[int, Iterable[str]]]:
    """Yield the first line number and the cells of each record."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start = 0
    for cells in reader:
        record_lines = lines[start : reader.line_num]
        if len(record_lines) > 1 and _has_unclosed_quote(record_lines, cells, delimiter):
            raise MtlError(
                f'{file} line {start + 1}: a quote (") is not closed, so the following rows are read as '
                "part of its cell. Close it, or remove it."
            )
        yield start + 1, map(unescape_cell, cells)
        start = reader.line_num


def _has_unclosed_quote(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Return whether a record spans `lines` because of a stray quote, and not a multi-line cell."""
    try:
        list(csv.reader(map(str.strip, lines), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    embedded_rows = [line for cell in cells for line in cell.splitlines()[1:] if delimiter in line]
    return any(has_image_suffix(field.strip()) for line in embedded_rows for field in line.split(delimiter))


def _parse_json(text: str, file: Path) -> Sheet:
    records = collect_rows(_iter_json_objects(text, file), file)
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    is_single_document = len(records) == 1 and all(
        isinstance(value, dict | list) for value in records[0][1].values()
    )
    if is_single_document or len(keys) > _MAX_JSON_KEYS or any(map(has_image_suffix, keys)):
        raise MtlError(
            f"{file} does not have one JSON object per image. Write rows as {_EXAMPLE_JSON_ROW}, "
            'as pandas does with to_json(orient="records").'
        )
    rows = [(number, [convert_to_text(record.get(key)) for key in keys]) for number, record in records]
    return Sheet(list(_strip_lines([(SCHEMA_LINE_NUMBER, keys), *rows])))


def _iter_json_objects(text: str, file: Path) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yield the line number and the value of each object, from JSON Lines or from one JSON array."""
    decoder = json.JSONDecoder(parse_float=TypedNumber, parse_int=str, strict=False)
    value_start_pattern = re.compile(r"[^\s,\[\]\ufeff]")
    line_number, previous_start, end = 1, 0, 0
    while match := value_start_pattern.search(text, end):
        start = match.start()
        line_number += text.count("\n", previous_start, start) or text.count("\r", previous_start, start)
        previous_start = start
        try:
            record, end = decoder.raw_decode(text, start)
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise MtlError(
                f"{file} line {line_number} is not a JSON object. Write rows as {_EXAMPLE_JSON_ROW}."
            )
        yield line_number, record


def _read_parquet(file: Path) -> Sheet:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as parquet_file:
            check_row_count(parquet_file.metadata.num_rows, file)
            table = parquet_file.read()
        columns = [map(convert_to_text, column.to_pylist()) for column in table.columns]
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise MtlError(f"{file} is not readable Parquet ({error}). Save it again, or as CSV.") from None
    rows = [table.column_names, *zip(*columns, strict=True)]
    return Sheet(list(_strip_lines(enumerate(rows, SCHEMA_LINE_NUMBER))))


def _read_workbook(file: Path) -> list[Sheet]:
    """Read the visible worksheets. A vertically merged cell is repeated in each of its rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    is_ods = file.suffix.lower() == ".ods"
    sheets = []
    try:
        with CalamineWorkbook.from_path(file) as workbook:
            ods_ranges = _read_ods_merged_ranges(file) if is_ods else {}
            for metadata in workbook.sheets_metadata:
                if metadata.visible != SheetVisibleEnum.Visible or metadata.typ != SheetTypeEnum.WorkSheet:
                    continue
                worksheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=not is_ods)
                rows = worksheet.to_python(skip_empty_area=False)
                merged_ranges = ods_ranges[metadata.name] if is_ods else worksheet.merged_cell_ranges
                for (top, column), (bottom, _) in merged_ranges:
                    for row in rows[top + 1 : bottom + 1]:
                        row[column : column + 1] = rows[top][column : column + 1]
                lines = _strip_lines(enumerate((map(convert_to_text, row) for row in rows), 1))
                sheets.append(Sheet(collect_rows(lines, file), metadata.name))
    except (CalamineError, ElementTree.ParseError, zipfile.BadZipFile, ValueError) as error:
        raise MtlError(f"{file} is not a readable workbook ({error}). Save it again, or as CSV.") from None
    return sheets


def _read_ods_merged_ranges(file: Path) -> dict[str, list[_CellRange]]:
    """Return the vertically merged ranges of each sheet, which calamine provides only for other formats."""
    ranges, sheet_name, row, column = defaultdict(list), "", 0, 0
    with zipfile.ZipFile(file) as archive, archive.open("content.xml") as content:
        for event, element in ElementTree.iterparse(content, ("start", "end")):
            match event, element.tag.removeprefix(_ODS_NAMESPACE):
                case "start", "table":
                    sheet_name, row = element.get(f"{_ODS_NAMESPACE}name", ""), 0
                case "end", "table-row":
                    row, column = row + _get_ods_count(element, "rows-repeated"), 0
                    element.clear()
                case "end", "table-cell" | "covered-table-cell":
                    if (height := _get_ods_count(element, "rows-spanned")) > 1:
                        ranges[sheet_name].append(((row, column), (row + height - 1, column)))
                    column += _get_ods_count(element, "columns-repeated")
    return ranges


def _get_ods_count(element: ElementTree.Element, attribute: str) -> int:
    return int(element.get(f"{_ODS_NAMESPACE}number-{attribute}", 1))
