import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.data.readers.tables import read_table
from mtl_core.data.spreadsheet import unescape_cell, write_csv
from mtl_core.settings.data import SourceSettings


def format_row(*cells):
    stream = io.StringIO(newline="")
    write_csv(stream, ["x"], [cells])
    return stream.getvalue().removeprefix("x\n")


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-1+2", "@SUM(A1)", "\t=1", " =1", "-"])
def test_formula_is_escaped(formula):
    assert next(csv.reader([format_row(formula)])) == ["'" + formula]


def test_numbers_and_plain_text_are_not_escaped():
    row = format_row(-1, "-1", -0.5, np.float32(0.25), -1e-9, "it's", "'tis")
    assert row == "-1,-1,-0.5,0.25,-1e-09,it's,'tis\n"


def test_missing_values_are_empty_and_other_delimiters_are_quoted():
    assert format_row(None, float("nan"), "a;=1") == ',,"a;=1"\n'


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("'=+-@1.e \t\r\n\",;鼠"), min_size=2, max_size=4))
def test_escaping_round_trips(cells):
    (row,) = csv.reader(io.StringIO(format_row(*cells), newline=""), skipinitialspace=True)
    assert [unescape_cell(cell) for cell in row] == cells


def test_table_reader_unescapes_labels_headers_and_paths(tmp_path):
    labels = ["=1+1", "'=1+1", "-1", "'-1", "@home", 'a "b", c', "two\nlines"]
    with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as stream:
        write_csv(stream, ["path", "=kind"], [("-a.jpg", label) for label in labels])
    listing = read_table(tmp_path / "t.csv", SourceSettings())
    assert listing.columns == {"=kind": labels}
    assert listing.entries[0].raw_path == "-a.jpg"
