import json
import random

import numpy as np
import pytest

from mtl_core.data.readers.tag_parsing import find_malformed_cells, parse_list, split_tags
from mtl_core.errors import MtlError

WORDS = ["a", "hot dog", "兔", "7", "é", "it's"]
LITERAL_WORDS = [*WORDS, "d|e", "f, g", '"h"', "[i]", "j: k", "l\\m", "'\"", "None", "(n", "o..."]
LITERAL_FORMATTERS = {
    "json": json.dumps,
    "list": repr,
    "tuple": lambda tags: repr(tuple(tags)),
    "set": lambda tags: repr(set(tags)),
    "frozenset": lambda tags: repr(frozenset(tags)),
    "numpy": lambda tags: str(np.array(tags, dtype=object)),
    "numpy_repr": lambda tags: repr(np.array(tags, dtype=object)),
    "numpy_scalars": lambda tags: repr(list(np.array(tags))),
}


def assert_round_trip(tag_lists, format_cell):
    cells = list(map(format_cell, tag_lists))
    tags_by_cell = split_tags(cells)
    assert not find_malformed_cells(tags_by_cell, ())
    assert [set(tags_by_cell[cell]) for cell in cells] == list(map(set, tag_lists)), cells


@pytest.mark.parametrize("format_name", LITERAL_FORMATTERS)
def test_collection_literals_round_trip(format_name):
    generator = random.Random(0)
    for _ in range(50):
        tag_lists = [generator.sample(LITERAL_WORDS, generator.randint(0, 4)) for _ in range(5)]
        assert_round_trip(tag_lists, LITERAL_FORMATTERS[format_name])


@pytest.mark.parametrize("separators", ["|", "｜", ";；", ",，", "，", "、", "،", "\n"])
def test_joined_tags_round_trip(separators):
    generator = random.Random(0)
    for _ in range(50):
        tag_lists = [generator.sample(WORDS, count) for count in (1, 2, generator.randint(1, 4))]
        assert_round_trip(
            tag_lists, lambda tags: (generator.choice(separators) + generator.choice(["", " "])).join(tags)
        )


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize("length", [2, 3, 40])
def test_indicator_vectors_decode_to_positions(dtype, length):
    vectors = np.random.default_rng(0).integers(0, 2, (8, length)).astype(dtype)
    for format_cell in (str, lambda row: str(row.tolist()), lambda row: " ".join(map(str, row))):
        cells = list(map(format_cell, vectors))
        tags_by_cell = split_tags(cells)
        assert [tags_by_cell[cell] for cell in cells] == [
            list(map(str, np.flatnonzero(row))) for row in vectors
        ]


@pytest.mark.parametrize("cell", ["(none)", "(a) or (b)", "[a]|[b]", "vitamin c(2)"])
def test_text_with_brackets_is_not_a_list(cell):
    assert parse_list(cell) is None


@pytest.mark.parametrize(
    "cells",
    [
        ["a", "{'a': 1, 'b': 0}"],
        ["a", "['a', 'b'"],
        ["a", '[["a"], ["b"]]'],
        ["a", "[0 0 ... 1 0]"],
        ["[1, 0]", "[1, 0, 0]"],
    ],
)
def test_malformed_multilabel_cell_is_rejected_with_its_line(write_columns, read_task_cells, cells):
    with pytest.raises(MtlError, match=r"t\.csv line 3: t "):
        read_task_cells(write_columns({"t": cells}), tasks="t:set")
