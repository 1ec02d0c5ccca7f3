import numpy as np
import pytest

from mtl_core.data.dataset import Dataset
from mtl_core.data.oversampling import compute_repeat_counts
from mtl_core.inference.task import Task


@pytest.mark.parametrize(
    ("rare_count", "is_one_group", "expected_repeats"),
    [(4, False, 25), (2, False, 1), (4, True, 1), (40, False, 1)],
)
def test_only_rare_recurring_label_pair_is_oversampled(rare_count, is_one_group, expected_repeats):
    rows = [("circle", "blue")] * rare_count + [("circle", "red")] * 100 + [("square", "blue")] * 100
    groups = np.arange(len(rows))
    if is_one_group:
        groups[:rare_count] = 0
    dataset = Dataset(
        name="",
        tasks=(Task("shape", ("circle", "square")), Task("color", ("blue", "red"))),
        images=(None,) * len(rows),
        cells=tuple(zip(*rows, strict=True)),
        splits=np.full(len(rows), "train"),
        groups=groups,
    )
    assert compute_repeat_counts(dataset).tolist() == [expected_repeats] * rare_count + [1] * 200
