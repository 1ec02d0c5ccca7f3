import numpy as np
import pytest

from mtl_core.statistics.kernel_ridge import KernelRidge, normalize_features


@pytest.mark.parametrize(("landmark_count", "group_size"), [(1500, 1), (1500, 7), (10, 25)])
def test_predictions_of_group_are_independent_of_its_targets(landmark_count, group_size):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(100, 8)), rng.integers(2, size=(100, 2)).astype(float)
    groups = rng.permutation(100) // group_size

    def predict(values):
        predictions = np.full((100, 2), np.nan)
        probe = KernelRidge(
            normalize_features(features), values.__getitem__, landmark_count=landmark_count, batch_size=30
        )
        for rows, batch_predictions in probe.iter_held_out_predictions(groups):
            predictions[rows] = batch_predictions
        return predictions

    in_group = groups == 0
    flipped_targets = np.where(in_group[:, None], 1 - targets, targets)
    differences = np.abs(predict(flipped_targets) - predict(targets))
    assert differences[in_group].max() < 1e-4
    assert differences[~in_group].max() > 0.05
