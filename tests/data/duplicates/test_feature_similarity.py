import numpy as np
import pytest

from mtl_core.data.dataset import Dataset
from mtl_core.data.duplicates.feature_similarity import find_similar_pairs


def make_dataset(splits, groups) -> Dataset:
    return Dataset(name="set", tasks=(), images=(), cells=(), splits=np.array(splits), groups=groups)


@pytest.mark.parametrize("seed", range(3))
def test_similar_pairs_cross_splits_and_groups(seed):
    rng = np.random.default_rng(seed)
    features = 3 * rng.normal(size=(3, 64))[np.arange(150) % 3] + rng.normal(size=(150, 64)) + 50
    for row, source_row, noise in [(100, 0, 0.3), (149, 101, 0.1), (148, 2, 0.2), (4, 3, 0.1), (147, 5, 0.1)]:
        features[row] = features[source_row] + rng.normal(0, noise, 64)
    groups = np.arange(150)
    groups[147] = groups[5]
    pairs = find_similar_pairs(features, make_dataset(["train"] * 100 + ["val"] * 25 + ["test"] * 25, groups))
    assert [(pair.row, pair.neighbor_row) for pair in pairs] == [(149, 101), (148, 2), (100, 0)]


@pytest.mark.parametrize("splits", [["train", "val"], ["train", "train", "test"]])
def test_constant_features_give_no_similar_pairs(splits):
    assert find_similar_pairs(np.ones((len(splits), 4)), make_dataset(splits, np.arange(len(splits)))) == []
