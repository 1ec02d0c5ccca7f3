import pytest

from mtl_core.errors import MtlError
from tests.data.splits.samples import (
    get_split_by_id,
    make_balanced_samples,
    make_sample,
    mark_selected,
    split_samples,
)


@pytest.mark.parametrize("seed", range(3))
def test_selected_rows_train_and_leave_draw_unchanged(seed):
    samples = [make_sample(index, "ab"[index % 2], subject=f"s{index}") for index in range(60)]
    selected = [mark_selected(make_sample(100 + index, "a", subject=f"s{index}")) for index in range(80)]
    expected = get_split_by_id(split_samples(samples, split_seed=seed))
    expected |= {100 + index: "train" for index in range(80) if expected.get(index, "train") == "train"}
    assert get_split_by_id(split_samples(samples + selected, split_seed=seed)) == expected


def test_random_picks_grow_held_out_splits():
    samples = [mark_selected(sample, "random") for sample in make_balanced_samples(200)]
    assert split_samples(samples).get_split_sizes() == {"train": 140, "val": 30, "test": 30}


def test_selected_row_in_predefined_test_split_is_moved_to_training():
    samples = [
        *make_balanced_samples(40),
        make_sample(40, "a", split="test"),
        mark_selected(make_sample(41, "b", split="test")),
    ]
    dataset = split_samples(samples)
    assert [get_split_by_id(dataset)[index] for index in (40, 41)] == ["test", "train"]
    assert [dataset.images[row].name for row in dataset.augmented_rows] == ["41.jpg"]


def test_only_selected_rows_are_rejected():
    with pytest.raises(MtlError, match="--random-fraction 1"):
        split_samples(list(map(mark_selected, make_balanced_samples(40))))
