import numpy as np
import pytest

from mtl_core.statistics.pareto import find_pareto_front


@pytest.mark.parametrize("objective_count", [1, 2, 4])
def test_pareto_front_matches_brute_force_with_ties(objective_count):
    scores = np.random.default_rng(0).integers(5, size=(60, objective_count)).astype(float)
    expected = [
        index
        for index, row in enumerate(scores)
        if not any((other >= row).all() and (other > row).any() for other in scores)
    ]
    assert sorted(find_pareto_front(scores)) == expected
