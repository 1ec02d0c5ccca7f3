from collections import Counter

import pytest

from mtl_core.data.readers.label_normalization import check_label_count, merge_spellings
from mtl_core.data.readers.limits import MAX_LABELS
from mtl_core.errors import MtlError


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Rat", "rat", "Rat", "RAT."], ["Rat"] * 4),
        (["1.0", "1", "2.0", ""], ["1", "1", "2", ""]),
        (["1.0", "1.5"], ["1.0", "1.5"]),
        (["007", "7", "NA", "None", "nan"], ["007", "7", "NA", "None", "nan"]),
        (["café", "cafe\u0301", "cafe"], ["café", "café", "cafe"]),
        (["brown\u00a0 rat", "brown rat"], ["brown rat"] * 2),
        (["#N/A", "rat"], ["", "rat"]),
    ],
)
def test_merge_spellings_is_independent_of_row_order(cells, expected):
    assert merge_spellings("species", cells)[0] == expected
    assert merge_spellings("species", cells[::-1])[0] == expected[::-1]


def test_merge_spellings_reports_merged_variants():
    _, [note] = merge_spellings("species", ["Rat", "rat", "rat"])
    assert "species: 'rat' = 'Rat'" in note


@pytest.mark.parametrize(
    ("counts", "expected_labels", "note_fragment"),
    [
        ({"A": 9, "a": 9, "B": 9, "b ": 8, "b": 9, "C": 9, "c": 1}, "A B C a b c", "--label-case merge"),
        ({"Δ": 2, "δ": 2, "Rat": 2, "rat ": 1, "7": 2}, "7 Rat Δ δ", "--label-case merge"),
        ({"A": 50, "a": 2, "B": 50, "b": 1}, "A B", "'A' = 'a'"),
        ({"Y": 9, "y": 8, "N": 9, "n": 8}, "N Y", "'Y' = 'y'"),
        ({"True": 9, "TRUE": 8, "False": 9}, "False True", "'True' = 'TRUE'"),
        ({"Rat": 50, "rat": 3, "hen": 9}, "Rat hen", "'Rat' = 'rat'"),
    ],
)
def test_case_sensitivity_is_inferred_from_training_cells(counts, expected_labels, note_fragment):
    cells = list(Counter(counts).elements())
    merged, notes = merge_spellings("species", cells, training_cells=cells)
    assert sorted(set(merged)) == expected_labels.split()
    assert note_fragment in notes[-1]
    assert merge_spellings("species", cells[::-1], training_cells=cells[::-1]) == (merged[::-1], notes)


@pytest.mark.parametrize(("known_labels", "expected"), [("AaB", "AaBb"), ("AB", "AABB")])
def test_case_sensitivity_is_inferred_from_known_labels(known_labels, expected):
    cells = list("AaBb")
    assert merge_spellings("species", cells, list(known_labels), cells)[0] == list(expected)


def test_frequent_case_variants_require_label_case():
    cells = list(Counter({"AA": 9, "Aa": 18, "aa": 8, "aa ": 1}).elements())
    with pytest.raises(MtlError, match=r"(?s)'Aa' and 'AA' and 'aa'.*--label-case keep.*--label-case merge"):
        merge_spellings("genotype", cells, training_cells=cells)
    for label_case, expected in (("keep", {"AA", "Aa", "aa"}), ("merge", {"Aa"})):
        assert (
            set(merge_spellings("genotype", cells, training_cells=cells, label_case=label_case)[0])
            == expected
        )


def test_label_case_keep_still_merges_rare_variants():
    cells = ["Rat"] * 20 + ["rat", "hen"]
    assert set(merge_spellings("species", cells, training_cells=cells, label_case="keep")[0]) == {
        "Rat",
        "hen",
    }


def test_case_is_preserved_only_where_known_labels_differ_by_it():
    assert merge_spellings("species", ["aa", "Aa ", "RAT"], ["Aa", "aa", "rat"])[0] == ["aa", "Aa", "rat"]


def test_check_label_count_rejects_more_than_limit():
    labels = [str(index) for index in range(MAX_LABELS)]
    check_label_count("species", [*labels, ""])
    with pytest.raises(MtlError, match=r"20,001 .*20,000"):
        check_label_count("species", [*labels, "more"])
