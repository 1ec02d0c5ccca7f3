from itertools import pairwise

import pytest

from mtl_core.runtime.chart_layout import Chart, build_linear_axis, compute_ticks

pytestmark = pytest.mark.filterwarnings("error")

CHARACTER_WIDTH = 7


def test_long_tick_labels_neither_overflow_nor_overlap():
    axis = build_linear_axis([0, 4e9], "{:,.0f}".format)
    *tick_labels, _ = Chart("", "", axis, axis, []).get_text_labels()
    assert all(x >= CHARACTER_WIDTH * len(text) for x, _, text, anchor in tick_labels if anchor == "end")
    x_extents = [
        (x - CHARACTER_WIDTH * len(text) / 2, x + CHARACTER_WIDTH * len(text) / 2)
        for x, _, text, anchor in tick_labels
        if anchor == "middle"
    ]
    assert len(x_extents) > 1
    assert all(right < next_left for (_, right), (next_left, _) in pairwise(x_extents))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 0), (1, 1), (0.5, 0.5), (0.005, 0.005), (0.9871, 1), (0, 1e30), (-3, -3)]
)
def test_ticks_cover_range_and_keep_fractions_in_unit_interval(low, high):
    ticks = compute_ticks(low, high)
    assert 2 <= len(ticks) <= 7
    assert ticks[0] <= low
    assert ticks[-1] > high or ticks[-1] == pytest.approx(high)
    if low >= 0 and high <= 1:
        assert 0 <= ticks[0] <= ticks[-1] <= 1
