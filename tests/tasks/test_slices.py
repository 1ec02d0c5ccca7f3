import json

import numpy as np
import pytest

from mtl_core.inference.decoder import Decoder
from mtl_core.reports.slices import format_slice_lines
from mtl_core.tasks import get_task_type_by_name
from mtl_core.tasks.scoring import calibrate_decoder
from mtl_core.tasks.slices import (
    MAX_SLICES,
    MISSING_SLICE,
    OTHER_SLICE,
    SliceColumn,
    assign_slices,
    build_slice_metrics,
    score_slices,
)


def list_slices(values):
    return {value: rows.tolist() for value, rows in assign_slices(values).items()}


def test_assign_slices_orders_values_naturally_with_missing_last():
    slices = list_slices([("s10",), (), ("s2", "s10"), ("s2",)])
    assert list(slices.items()) == [("s2", [2, 3]), ("s10", [0, 2]), (MISSING_SLICE, [1])]


def test_assign_slices_bins_many_numbers_by_quantile():
    slices = list_slices([(str(number),) for number in range(-50, 50)])
    assert list(slices) == ["-50 to -31", "-30 to -11", "-10 to 9", "10 to 29", "30 to 49"]
    assert slices["-10 to 9"] == list(range(40, 60))


@pytest.mark.parametrize("seed", range(3))
def test_assign_slices_partitions_rows_and_keeps_frequent_values(seed):
    numbers = np.random.default_rng(seed).zipf(1.2, 2000)
    slices = list_slices([(f"site{number}",) for number in numbers])
    assert (len(slices), list(slices)[-1]) == (MAX_SLICES, OTHER_SLICE)
    assert sorted(row for rows in slices.values() for row in rows) == list(range(2000))
    assert slices["site1"] == np.flatnonzero(numbers == 1).tolist()


@pytest.mark.parametrize(
    ("type_name", "cells"),
    [("label", ["a", "b"]), ("set", ['["a"]', '["a", "b"]', "[]"]), ("number", ["1.0", "2.0", "5.0"])],
)
def test_score_slices_gives_finite_scores_for_single_rows(type_name, cells):
    task_type, cells = get_task_type_by_name(type_name), [*(cells * 15)[:20], ""]
    task = task_type.create_task("task", cells)
    decoder, targets = Decoder((task,), ()), [task_type.build_targets(task, cells)]
    logits = np.random.default_rng(0).normal(size=(21, sum(decoder.output_widths))).astype(np.float32)
    column = SliceColumn("site", [(f"s{row}",) for row in range(21)])

    slices = score_slices(column, calibrate_decoder(decoder, logits, targets), logits, targets, np.arange(21))

    assert list(slices.scores) == [f"s{row}" for row in range(20)]  # The last row has no label.
    json.dumps([vars(scores["task"]) for scores in slices.scores.values()], allow_nan=False)
    assert len(build_slice_metrics("test", slices)) == 20
    assert len(format_slice_lines(slices)) == 15
