import random

import pyarrow
import pyarrow.parquet
import pytest

from mtl_core.data.readers.cell_text import LocalizedText, TypedNumber, decode_row, encode_row
from mtl_core.data.readers.number_parsing import parse_number_cells
from mtl_core.errors import MtlError


def parse_cells(cells):
    return parse_number_cells("n", cells, lambda cell: f"row {cells.index(cell)}")[0]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["060Y", "007Y", "58", "NA"], [60, 7, 58, None]),
        (["1,200", "950", "1,234,567.5", "12,34,567"], [1200, 950, 1234567.5, 1234567]),
        (["$1,200.50", "-$3", "$ 4"], [1200.5, -3, 4]),
        (["1,5 kg", "0,125kg", "2 KG"], [1.5, 0.125, 2]),
        (["1.200,5", "1.300", "7"], [1200.5, 1300, 7]),
        (["1 200", "1'300", "−.5", "1e-05", "-0"], [1200, 1300, -0.5, 1e-5, 0]),
        (["1 year", "2 years"], [1, 2]),
        (["1,200"], [1200]),
        (["1,200", "950"], [1200, 950]),
        (["1.125", "2"], [1.125, 2]),
        (["1,125", "2,5", "3"], [1.125, 2.5, 3]),
        (["1.250.000 €", "125.000 €", "950 €"], [1250000, 125000, 950]),
        (["1,125E+03", "2"], [1125, 2]),
        (["5 m²", "７ m2", "3 m²."], [5, 7, 3]),
    ],
)
def test_parse_numbers_accepts_units_and_separators(cells, numbers):
    assert parse_cells(cells) == ["" if number is None else repr(float(number)) for number in numbers]


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        (["1,5", "1,200"], "row 1: n .*'1,200'.*'1,5'"),
        (["1,5", "2.5"], "row 1: n .*'2.5'.*'1,5'"),
        (["950", "1.200"], "row 1: n .*'1.200'.*'950'"),
        (["060Y", "011M"], "row 1: n .*'060Y'.*'011M'"),
        (["900", "1.2k"], "row 1: n .*'900'.*'1.2k'"),
        (["$4", "€5"], r"row 1: n .*'\$4'.*'€5'"),
        (["4", ">90", "10-20", "inf", "1.2.3"], "row 1: n .*'>90', '10-20', 'inf', '1.2.3'.*n:label"),
        (["2", "1,125"], r"row 1: n .*'1,125'.*1\.125 or 1125"),
        (["950 €", "125.000 €"], r"row 1: n .*'125.000 €'.*125\.0 or 125000"),
        (["125.000", "99.000"], "row 0: n .*'125.000'"),
        (["2.5", "1,125"], "row 1: n .*'1,125'"),
        (["4", "10³", "①", "1₂", "-$-3"], r"row 1: n .*'10³', '①', '1₂', '-\$-3'"),
        (["5 mW", "7 MW"], "row 1: n .*'5 mW'.*'7 MW'"),
        (["5 Mb", "7 MB"], "row 1: n .*'5 Mb'.*'7 MB'"),
        (["$900", "$1.2k"], r"row 1: n .*'\$900'.*'\$1.2k'"),
        (["4", "1e999"], "row 1: '1e999'"),
    ],
)
def test_parse_numbers_rejects_ambiguous_or_invalid_cell(cells, pattern):
    with pytest.raises(MtlError, match=pattern):
        parse_cells(cells)


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_delimiter_makes_three_decimal_commas_ambiguous(tmp_path, read_task_cells, delimiter):
    (tmp_path / "t.csv").write_text("path;n\n0.jpg;1,125\n1.jpg;2,250".replace(";", delimiter))
    with pytest.raises(MtlError, match=r"line 3: n .*2\.25 or 2250"):
        read_task_cells(tmp_path / "t.csv", tasks="n:number")


@pytest.mark.parametrize("file_name", ["t.json", "t.parquet"])
def test_typed_float_column_is_not_ambiguous(tmp_path, read_task_cells, file_name):
    (tmp_path / "t.json").write_text('[{"path": "0.jpg", "n": 1.125}, {"path": "1.jpg", "n": 950}]')
    table = pyarrow.table({"path": ["0.jpg", "1.jpg"], "n": [1.125, 950.0]})
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert read_task_cells(tmp_path / file_name, tasks="n:number") == {"n:number": ["1.125", "950.0"]}


def test_typed_number_survives_row_serialization():
    cells = decode_row(encode_row([TypedNumber("1.125"), "1.125", "é"]).decode("ascii"))
    assert [(cell, type(cell)) for cell in cells] == [("1.125", TypedNumber), ("1.125", str), ("é", str)]


@pytest.mark.parametrize("decimal_mark", ".,")
def test_formatted_column_round_trips_or_is_rejected(decimal_mark):
    generator, accepted_count = random.Random(0), 0
    for _ in range(600):
        decimals, digit_count = generator.randint(0, 4), generator.randint(1, 7)
        grouping = generator.choice(["", " ", "'", "," if decimal_mark == "." else "."])
        template, trims_zeros = generator.choice(["{}", "{} kg", "{} €"]), generator.random() < 0.5
        values = [round(generator.uniform(-1, 1) * 10**digit_count, decimals) + 0.0 for _ in range(8)]
        texts = [f"{value:,.{decimals}f}" for value in values]
        if decimals and trims_zeros:
            texts = [text.rstrip("0").rstrip(".") for text in texts]
        cells = [template.format(text.translate({44: grouping, 46: decimal_mark})) for text in texts]
        try:  # Locales with a decimal comma delimit with semicolons.
            actual = parse_cells(list(map(LocalizedText, cells)) if decimal_mark == "," else cells)
        except MtlError:
            continue
        accepted_count += 1
        assert actual == list(map(repr, values)), cells
    assert accepted_count > 540
