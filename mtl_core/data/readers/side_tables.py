"""Read side files, and align their rows with a listing's images, directly or through an id."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mtl_core.data.readers.batch_columns import SELECTED_BY_COLUMN, has_batch_columns
from mtl_core.data.readers.image_paths import has_image_suffix
from mtl_core.data.readers.image_references import ImageIndex
from mtl_core.data.readers.limits import MAX_TABLE_BYTES
from mtl_core.data.readers.listing import Listing
from mtl_core.data.readers.side_files import TEXT_SUFFIXES, UNSUPPORTED_TABLE_SUFFIXES, list_side_files
from mtl_core.data.readers.table_formats import SCHEMA_LINE_NUMBER, Line, read_sheets
from mtl_core.errors import MtlError
from mtl_core.runtime.text_normalization import normalize_name, parse_split_name, split_words

_SAMPLE_SIZE = 300
_HEAD_BYTES = 1 << 20
_DOCUMENT_SUFFIXES = {".xml", ".yaml", ".yml"}
_TOKEN_PATTERN = re.compile(r"""(?<=")[^"\n<>]+(?=")|[^\s"'<>,;|:=\[\]{}]+""")
_ID_HEADER_PATTERN = re.compile(r"(image|img|file|photo|picture)?(id|name)|image|img|file")
_PREDICTION_HEADERS = {"path", "unfamiliar", "error"}  # of the output of `mtl predict`


@dataclass(frozen=True)
class SideTable:
    """What one file says about the images."""

    path: Path
    images: Collection[int]  # the indices of the images that it names
    row_count: int
    columns: dict[str, dict[int, str]] = field(default_factory=dict)  # name -> image index -> cell
    is_parsed: bool = True  # False for a document, such as XML, of which only the references are known
    has_split_names: bool = False  # whether such a document mentions train and another split


def read_side_tables(
    listing: Listing, encoding: str | None, excluded_names: Collection[str]
) -> tuple[list[SideTable], list[int]]:
    """Return the side files that name some images, and the image index of each entry of `listing`."""
    index_by_path: dict[Path, int] = {}
    entry_images = [index_by_path.setdefault(entry.path, len(index_by_path)) for entry in listing.entries]
    missing_paths = {entry.path for entry in listing.entries if entry.error}
    files = list_side_files(
        listing, [path for path in index_by_path if path not in missing_paths], excluded_names
    )
    # The ids of one split's table may restart in the next.
    columns = {
        name: dict(zip(entry_images, cells, strict=True))
        for name, cells in listing.columns.items()
        if files and not name.startswith("Unnamed: ") and not list_named_splits(listing.source)
    }
    source = SideTable(listing.source, (), len(entry_images), columns)
    return match_side_files(files, ImageIndex(list(index_by_path)), encoding, [source]), entry_images


def match_side_files(
    files: Sequence[Path], index: ImageIndex, encoding: str | None, sources: Sequence[SideTable] = ()
) -> list[SideTable]:
    """Return a table for each file that names images, or ids that another file or a source maps to them."""
    tables, unmatched_files = [], []
    for file in files:
        try:
            table = _read_direct_table(file, index, encoding)
        except OSError:
            continue
        if table:
            tables.append(table)
        else:
            unmatched_files.append(file)
    for table in [*sources, *tables]:
        if image_by_id := _find_id_column(table, len(index)):
            for file in [file for file in unmatched_files if file.is_relative_to(table.path.parent)]:
                if joined := _join_by_id(file, image_by_id, encoding):
                    tables.append(joined)
                    unmatched_files.remove(file)
    return tables


def list_named_splits(file: Path) -> list[str]:
    """Return the splits in a file's name, as in `trainImages.txt`, `testlist01.txt` or `train_val.csv`."""
    words = (re.sub(r"(list|files?|ids?|imgs)?\d*$", "", word) for word in split_words(file.stem))
    return list(filter(None, map(parse_split_name, words)))


def _read_direct_table(file: Path, index: ImageIndex, encoding: str | None) -> SideTable | None:
    suffix = file.suffix.lower()
    if suffix in UNSUPPORTED_TABLE_SUFFIXES:
        return SideTable(file, (), 0, is_parsed=False)
    if suffix in TEXT_SUFFIXES:
        with file.open("rb") as stream:  # Most unrelated files are rejected without being parsed.
            tokens = _split_tokens(stream.read(_HEAD_BYTES), encoding)
        if SELECTED_BY_COLUMN in tokens:  # A batch, or Label Studio's export of one, is read only as --data.
            return None
        if suffix != ".json" and all(index.find_image(token) is None for token in tokens):
            return None
    if lines := _read_lines(file, encoding):
        if _PREDICTION_HEADERS.issubset(lines[0].cells) or has_batch_columns(lines[0].cells):
            return None
        allows_counters = len(list_named_splits(file)) == 1
        table = _align_rows(
            file, lines, index.find_image, lambda cell: not allows_counters and index.is_counter_value(cell)
        )
        if table or suffix != ".json":
            return table
    if suffix not in TEXT_SUFFIXES or file.stat().st_size > MAX_TABLE_BYTES:
        return None
    tokens = _split_tokens(file.read_bytes(), encoding)
    images = {
        image
        for token in tokens
        if (image := index.find_image(token)) is not None and not index.is_counter_value(token)
    }
    if not images:
        return None
    splits = {parse_split_name(token) for token in tokens if token[:1].isalpha() and len(token) < 20} - {None}
    has_split_names = "train" in splits and len(splits) > 1
    return SideTable(file, images, len(tokens), is_parsed=False, has_split_names=has_split_names)


def _split_tokens(content: bytes, encoding: str | None) -> set[str]:
    try:
        text = content.decode(encoding or "utf-8-sig", "replace")
    except LookupError:  # The reader of the data reports an unknown encoding.
        return set()
    return {*_TOKEN_PATTERN.findall(text), *map(str.strip, re.split(r"[\n,;\t]", text[:_HEAD_BYTES]))}


def _read_lines(file: Path, encoding: str | None) -> list[Line]:
    """Return the rows of the file's longest sheet without comments, or none if it is not a table."""
    if file.suffix.lower() in _DOCUMENT_SUFFIXES:
        return []
    try:
        lines = max((sheet.lines for sheet in read_sheets(file, encoding)), key=len, default=[])
    except MtlError:
        return []
    return [line for line in lines if not line.cells[0].startswith("#")]


def _align_rows(
    file: Path,
    lines: list[Line],
    find_image: Callable[[str], int | None],
    is_coincidence: Callable[[str], bool] = lambda _: False,
) -> SideTable | None:
    """Key the rows by the column that names the most distinct images. Of repeated rows, keep the first."""
    sample = lines[:: len(lines) // _SAMPLE_SIZE + 1]
    first_cells = lines[0].cells
    width = len(sample[-1].cells)

    def find_images(column: int, rows: Iterable[Line]) -> list[int | None]:
        is_id = column < len(first_cells) and _ID_HEADER_PATTERN.fullmatch(
            normalize_name(first_cells[column])
        )
        cells = (line.cells[column] if column < len(line.cells) else "" for line in rows)
        return [find_image(cell) if cell and (is_id or not is_coincidence(cell)) else None for cell in cells]

    counts = [len(set(find_images(column, sample)) - {None}) for column in range(width)]
    if not any(counts):  # The listing may be a small part of the file.
        counts = [len(set(find_images(column, lines)) - {None}) for column in range(min(width, 3))]
    if not any(counts):
        return None
    key_column = counts.index(max(counts))
    images = find_images(key_column, lines)
    cells_by_image = {
        image: line.cells
        for image, line in zip(reversed(images), reversed(lines), strict=True)
        if image is not None
    }
    key_header = "".join(first_cells[key_column : key_column + 1])
    has_header = lines[0].number == SCHEMA_LINE_NUMBER or (
        images[0] is None and len(first_cells) == width and not re.search(r"[\d/\\]", key_header)
    )
    columns = {}
    for column in (column for column in range(width) if column != key_column):
        name = file.name if width == 2 else f"{file.name}#{column + 1}"
        columns[(has_header and first_cells[column]) or name] = {
            image: cells[column]
            for image, cells in cells_by_image.items()
            if column < len(cells) and cells[column]
        }
    return SideTable(file, cells_by_image.keys(), len(lines) - has_header, columns)


def _find_id_column(table: SideTable, image_count: int) -> dict[str, int]:
    """Return {id: image index} from the first column that has a distinct value for most images."""
    for cells in table.columns.values():
        if 2 * len(cells) > image_count and len(set(cells.values())) == len(cells):
            return {cell: image for image, cell in cells.items()}
    return {}


def _join_by_id(file: Path, image_by_id: dict[str, int], encoding: str | None) -> SideTable | None:
    """Join a table that has most of the ids, or a split's list. Fewer integers may be ids of classes."""
    if file.suffix.lower() in UNSUPPORTED_TABLE_SUFFIXES or not (lines := _read_lines(file, encoding)):
        return None
    if any(map(has_image_suffix, lines[-1].cells)):  # Its ids are those of other images.
        return None
    table = _align_rows(file, lines, image_by_id.get)
    if table is None:
        return None
    is_split_list = len(list_named_splits(file)) == 1 and not table.columns
    return table if is_split_list or 2 * len(table.images) > len(image_by_id) else None
