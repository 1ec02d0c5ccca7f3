import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from mtl_core.reports.abbreviation import abbreviate_names

FRAGMENTS = st.sampled_from(["long shared words ", "a", "b", "-", " ", "猫", "…", "1", "x" * 30])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(FRAGMENTS, max_size=6).map("".join), max_size=30), st.integers(6, 36))
def test_abbreviations_are_distinct_and_within_max_width(names, max_width):
    abbreviations = abbreviate_names(names, max_width)
    assert set(abbreviations) == set(names)
    assert len(set(abbreviations.values())) == len(abbreviations)
    assert all(cell_len(abbreviation) <= max_width for abbreviation in abbreviations.values())


@pytest.mark.parametrize("infixes", [("left", "right"), ("12", "13", "7"), ("猫", "犬")])
def test_abbreviation_keeps_differing_substring(infixes):
    names = {infix: f"inspection of the {infix} side as seen from above" for infix in infixes}
    abbreviations = abbreviate_names([*names.values(), "rat"], 16)
    assert all(infix in abbreviations[name] for infix, name in names.items())
    assert abbreviations["rat"] == "rat"
