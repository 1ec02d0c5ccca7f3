import pytest

from mtl_core.runtime.text_normalization import get_common_prefix_length


@pytest.mark.parametrize(
    ("sequences", "expected"),
    [
        ([], 0),
        (["seg_train"], 9),
        (["seg_train", "seg_test"], 5),
        (["seg", "seg_test"], 3),
        (["a_train", "b_train"], 0),
        ([("data", "train", "a"), ("data", "test", "a")], 1),
    ],
)
def test_common_prefix_length_stops_at_first_difference(sequences, expected):
    assert get_common_prefix_length(sequences) == expected
