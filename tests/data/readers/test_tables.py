import csv
import json
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mtl_core.data.readers import limits
from mtl_core.data.readers.sources import LabelledRows, read_for_training
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings

HEADER = ["path", "type", "code"]
ROWS = [["a.jpg", "NA", "007"], ["b.jpg", "None", "7"], ["c.jpg", "NA", ""], ["d.jpg", "None", "7"]]
CSV_HEADER = ",".join(HEADER) + "\n"
CSV_BODY = "".join(",".join(row) + "\n" for row in ROWS)
CSV_TEXT = CSV_HEADER + CSV_BODY
INDEXED_BODY = "".join(f"{index},{line}\n" for index, line in enumerate(CSV_BODY.split()))

CSV_VARIANTS = {
    "plain": CSV_TEXT,
    "semicolons": CSV_TEXT.replace(",", ";"),
    "tabs": CSV_TEXT.replace(",", "\t"),
    "pipes": CSV_TEXT.replace(",", "|"),
    "spaces": CSV_TEXT.replace(",", " "),
    "padded": CSV_TEXT.replace(",", " , "),
    "BOM and CRLF": "\ufeff" + CSV_TEXT.replace("\n", "\r\n"),
    "CR": CSV_TEXT.replace("\n", "\r"),
    "sep directive": "sep=;\n" + CSV_TEXT.replace(",", ";"),
    "title": "Photos, 2024\nBy:,me\n\n" + CSV_TEXT,
    "two-row header": "File,Labels,Labels\n" + CSV_TEXT,
    "empty rows": CSV_TEXT.replace("\n", "\n\n,,\n"),
    "trailing delimiter": CSV_TEXT.replace("\n", ",\n"),
    "trailing delimiter on rows": CSV_HEADER + CSV_BODY.replace("\n", ",\n"),
    "omitted last delimiter": CSV_TEXT.replace(",\n", "\n"),
    "no header": CSV_BODY,
    "title and no header": "Photos\n" + CSV_BODY,
    "unrecognized header": CSV_TEXT.replace("path", "图片"),
    "non-data lines": CSV_TEXT.replace("c.jpg", f"# later\n---,---,---\n{CSV_HEADER}c.jpg") + "Total,4,\n",
    "pandas index": "," + CSV_HEADER + INDEXED_BODY,
    "R row names": CSV_HEADER + INDEXED_BODY,
    "no path header": "4\ntype code \n" + CSV_BODY.replace(",\n", ',""\n').replace(",", "  "),
    "path last": "".join(f"{label},{code},{path}\n" for path, label, code in [HEADER, *ROWS]),
    "image ids": CSV_TEXT.replace(".jpg", ""),
}
FUZZ_TOKENS = [
    *("a.jpg", "b", "path", "split", "augmented_from", "train", "val", "1", "~", "/", "..", "#", "---", "\0"),
    *',,,,\n\n\n\r;\t "',
]


@pytest.fixture
def table(create_files, tmp_path):
    """The path of a CSV table that is not yet written, next to the images of ROWS."""
    create_files(*(row[0] for row in ROWS))
    return tmp_path / "t.csv"


def read_file(file, **options) -> LabelledRows:
    return read_for_training(DataSettings(data=file, **options))


def read_content(file, content, **options) -> LabelledRows:
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_file(file, **options)


def get_cells(labelled: LabelledRows):
    assert not labelled.errors
    return [[row.path.name, *row.labels] for row in labelled.rows]


def write_workbook(file, merged_range=None, **rows_by_sheet):
    workbook = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged_range:
        sheet.merge_cells(merged_range)
    workbook.save(file)
    return file


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_yield_same_rows(table, variant):
    assert get_cells(read_content(table, CSV_VARIANTS[variant])) == ROWS


def test_parquet_and_json_yield_same_rows(table):
    records = [dict(zip(HEADER, [cell or None for cell in row], strict=True)) for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), table.with_suffix(".parquet"))
    assert get_cells(read_file(table.with_suffix(".parquet"))) == ROWS
    assert get_cells(read_content(table.with_suffix(".jsonl"), "\n".join(map(json.dumps, records)))) == ROWS
    assert get_cells(read_content(table.with_suffix(".json"), json.dumps(records, indent=1))) == ROWS


def test_workbook_rows_keep_their_spreadsheet_line_numbers(table):
    file = write_workbook(
        table.with_suffix(".XLSX"), about=[["Read me"]], labels=[["Title"], [], HEADER, *ROWS]
    )
    labelled = read_file(file)
    assert get_cells(labelled) == ROWS
    assert [row.line for row in labelled.rows] == [4, 5, 6, 7]


def test_merged_xlsx_cell_labels_all_its_rows(table):
    rows = [HEADER[:2], ["a.jpg", 1], ["b.jpg"], ["c.jpg", 2.0]]
    file = write_workbook(table.with_suffix(".xlsx"), "B2:B3", labels=rows)
    assert get_cells(read_file(file)) == [["a.jpg", "1"], ["b.jpg", "1"], ["c.jpg", "2"]]


def test_merged_ods_cell_labels_all_its_rows(table):
    def format_row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def format_cell(text, row_span=1):
        attributes = f'table:number-rows-spanned="{row_span}" office:value-type="string"'
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    empty_cells = '<table:table-cell table:number-columns-repeated="2"/>'
    rows = [
        f'<table:table-row table:number-rows-repeated="3">{empty_cells}</table:table-row>',
        format_row(empty_cells, format_cell("path"), format_cell("type")),
        format_row(empty_cells, format_cell("a.jpg"), format_cell("x", 2)),
        format_row(empty_cells, format_cell("b.jpg"), "<table:covered-table-cell/>"),
        format_row(empty_cells, format_cell("c.jpg")),
        format_row(empty_cells, format_cell("d.jpg"), format_cell("y")),
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    body = f'<table:table table:name="s">{"".join(rows)}</table:table>'
    file = table.with_suffix(".ods")
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml", f"<office:document-content {namespaces}>{body}</office:document-content>"
        )
    assert get_cells(read_file(file)) == [["a.jpg", "x"], ["b.jpg", "x"], ["c.jpg", ""], ["d.jpg", "y"]]


def test_sheet_names_assign_splits(table):
    file = write_workbook(table.with_suffix(".xlsx"), Train=[HEADER, *ROWS[:3]], Valid=[HEADER, ROWS[3]])
    assert [row.split for row in read_file(file).rows] == ["train"] * 3 + ["val"]


def test_several_sheets_without_split_names_are_rejected(table):
    file = write_workbook(table.with_suffix(".xlsx"), old=[HEADER, *ROWS], new=[HEADER, *ROWS])
    with pytest.raises(MtlError, match=r"t\.xlsx .*old, new"):
        read_file(file)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16", "utf-16-le"])
def test_non_utf8_table_requires_encoding_option(table, encoding):
    content = CSV_TEXT.replace("NA", "兔子").encode(encoding)
    with pytest.raises(MtlError, match=r"t\.csv line \d .*UTF-8.*--encoding"):
        read_content(table, content)
    assert get_cells(read_content(table, content, encoding=encoding))[0] == ["a.jpg", "兔子", "007"]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (CSV_TEXT.replace("b.jpg,None", "b.jpg,big, red"), r"line 3: 4 \D*3"),
        (CSV_TEXT.replace("c.jpg,NA", "c.jpg,big, red"), r"line 4: 4 \D*3"),
        (CSV_TEXT.replace("\n", ",\n").replace("None,7,", "big,red,7", 1), r"line 3: 4 \D*3"),
        ("path,type\n" + CSV_BODY, r"line 2, 3, 5: 3 \D*2"),
        (CSV_TEXT.replace("c.jpg,NA,", "c.jpg,7"), r"line 4: 2 \D*3\D*'7'"),
        (CSV_TEXT.replace("b.jpg,", 'b.jpg,"'), r'line 3: .*\("\)'),
        (CSV_TEXT.replace("d.jpg,", 'd.jpg,"'), r'line 5: .*\("\)'),
        (CSV_TEXT.replace("b.jpg,", 'b.jpg,"').replace("c.jpg,NA", 'c.jpg,NA"'), r'line 3: .*\("\)'),
        (CSV_TEXT.replace("code", "Type"), r"t\.csv .*'type'"),
        ("left,mask,type\na.jpg,b.jpg,x\nc.jpg,d.jpg,y\n", r"(?s)left, mask.*--path-column"),
        ("path,type,split\na.jpg,x,train\nb.jpg,y,trian\n", r"line 3: 'trian' .*split"),
        ("id,type\n1,x\n2,y\n", "--root"),
        ("path\na.jpg\nb.jpg\n", "no labels.*--tasks"),
        ("path,type\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_malformed_table_is_rejected_with_its_cause(table, content, pattern):
    with pytest.raises(MtlError, match=pattern):
        read_content(table, content)


@pytest.mark.parametrize("file_name", ["t.xlsx", "t.parquet", "t.jsonl"])
def test_corrupt_file_is_named_in_error(table, file_name):
    with pytest.raises(MtlError, match=file_name):
        read_content(table.with_name(file_name), CSV_TEXT)


@pytest.mark.parametrize(
    ("file_name", "content", "pattern"),
    [
        ("t.zip", b"PK\x03\x04\xff", r"t\.zip .*zip or tar"),
        ("t.JPG", b"\xff\xd8\xff", r"t\.JPG .*single image"),
        ("t.json", '{"a.jpg": "rat", "b.jpg": "hen"}', 'orient="records"'),
        ("t.json", '{"path": {"0": "a.jpg"}, "type": {"0": "rat"}}', 'orient="records"'),
    ],
)
def test_non_table_file_is_identified_in_error(table, file_name, content, pattern):
    with pytest.raises(MtlError, match=pattern):
        read_content(table.with_name(file_name), content)


def test_first_row_with_invalid_path_is_not_header(table):
    labelled = read_content(table, CSV_BODY.replace("a.jpg", "a.jpgg"))
    assert (len(labelled.rows), list(labelled.errors)) == (4, [0])


def test_first_row_with_unresolved_id_is_not_header(table):
    labelled = read_content(table, "code,animal\nx1,emu\na,rat\nb,hen\nc,rat\nd,hen\n")
    assert (labelled.task_names, len(labelled.rows), list(labelled.errors)) == (("animal",), 5, [0])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        (" Split ", "Training TRAIN dev train"),
        ("use", "train train Valid train"),
        ("is_valid", "0 False True 0"),
        ("is_validation_img", "0 0 1 0"),
    ],
)
def test_split_column_is_detected_in_any_spelling(table, name, values):
    lines = zip(CSV_TEXT.split(), [name, *values.split()], strict=True)
    labelled = read_content(table, "".join(f"{line},{value}\n" for line, value in lines))
    assert [row.split for row in labelled.rows] == ["train", "train", "val", "train"]
    assert labelled.task_names == ("type", "code")


@pytest.mark.parametrize("labels", [("train", "bus"), ("freight train", "blood test")])
def test_labels_that_resemble_split_names_remain_labels(table, labels):
    assert read_content(table, f"path,what\na.jpg,{labels[0]}\nb.jpg,{labels[1]}\n").task_names == ("what",)


def test_row_limit_is_enforced(table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 4)
    assert len(read_content(table, CSV_TEXT).rows) == 4
    for extra_row_count in (1, 500):
        with pytest.raises(MtlError, match=r"t\.csv .* 4 rows"):
            read_content(table, CSV_TEXT + "a.jpg,NA,7\n" * extra_row_count)


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.sampled_from(FUZZ_TOKENS), max_size=30))
def test_arbitrary_text_is_read_or_raises_mtl_error(table, tokens):
    try:
        labelled = read_content(table, "".join(tokens))
    except MtlError as error:
        assert "t.csv" in str(error)
    else:
        assert all(len(row.labels) == len(labelled.task_names) > 0 for row in labelled.rows)


def test_space_delimited_table_requires_quotes_around_multiword_label(table):
    with pytest.raises(MtlError, match=r"line 2: 2 \D*line 1 \D*3"):
        read_content(table, "a.jpg hot dog\nb.jpg cat\nc.jpg hot dog\n")
    labelled = read_content(table, 'a.jpg "hot dog"\nb.jpg cat\n')
    assert get_cells(labelled) == [["a.jpg", "hot dog"], ["b.jpg", "cat"]]


@pytest.mark.parametrize("prefix", ["C:\\Users\\me\\pets\\", "/content/drive/My Drive/", "/"])
def test_root_rebases_absolute_paths_from_another_machine(table, tmp_path, prefix):
    content = CSV_HEADER + "".join(f"{prefix}{line}\n" for line in CSV_BODY.split())
    assert len(read_content(table, content).errors) == 4
    labelled = read_content(table, content, root=tmp_path)
    assert get_cells(labelled) == ROWS
    assert "--root" in labelled.notes[0]
    assert list(read_content(table, f"{content}/other/prefix/a.jpg,NA,7", root=tmp_path).errors) == [4]


@pytest.mark.parametrize(("train_label", "expected"), [("0", ""), ("-1", "-1")])
def test_test_split_placeholder_is_missing_unless_it_occurs_in_training(table, train_label, expected):
    content = f"path,y,split\na.jpg,{train_label},train\nb.jpg,1,train\nc.jpg,-1,test\nd.jpg,-1,test"
    assert [row.labels[0] for row in read_content(table, content).rows] == [
        train_label,
        "1",
        expected,
        expected,
    ]


def test_long_cell_is_read_without_changing_csv_field_size_limit(table):
    default_limit = 131_072
    labelled = read_content(table, f"path,type,notes\na.jpg,x,{'z' * (default_limit + 1)}\nb.jpg,y,\n")
    assert (len(labelled.rows), csv.field_size_limit()) == (2, default_limit)
