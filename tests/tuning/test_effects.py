from dataclasses import replace

import numpy as np
import pytest

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.tuning.effects import measure_trials
from mtl_core.tuning.trial_result import TrialResult

ROW_COUNT = 200
METRICS = {"skewed": "balanced_accuracy", "sparse": "accuracy", "unlabeled": "accuracy"}


@pytest.fixture
def dataset():
    cells = (
        tuple("y" if row % 10 == 0 else "x" for row in range(ROW_COUNT)),
        ("x",) + ("",) * (ROW_COUNT - 1),
        ("",) * ROW_COUNT,
    )
    return Dataset(
        name="set",
        tasks=tuple(Task(name, ("x", "y")) for name in METRICS),
        images=(ImageRef("image.png", ""),) * ROW_COUNT,
        cells=cells,
        splits=np.full(ROW_COUNT, "val"),
        groups=np.arange(ROW_COUNT),
    )


def measure(dataset, logits, metrics=METRICS):
    trials = [(TrialResult(number=0, state="complete"), logits)]
    return measure_trials(dataset, Decoder(dataset.tasks), trials, metrics, {})


def test_measurements_use_the_ranking_metric_of_each_labeled_task(dataset):
    measurements = measure(dataset, np.tile([np.log(3), 0], (ROW_COUNT, 3)))
    assert measurements.task_names == ["skewed", "sparse"]
    expected = [[0.5, -0.9 * np.log(0.75) - 0.1 * np.log(0.25)], [1, -np.log(0.75)]]
    np.testing.assert_allclose(measurements.values[0], expected)
    assert np.isfinite(measurements.deviations).all()


def test_sampling_variance_grows_when_errors_share_a_group(dataset):
    logits, metrics = np.tile([1.0, 0], (ROW_COUNT, 3)), dict.fromkeys(METRICS, "accuracy")
    independent, grouped = (
        np.square(measure(replace(dataset, groups=groups), logits, metrics).deviations[:, 0, 0, 0]).sum()
        for groups in (dataset.groups, dataset.groups % 20)
    )
    assert independent == pytest.approx(0.9 * 0.1 / ROW_COUNT, rel=0.6)
    assert grouped == pytest.approx(0.9 * 0.1 / 19)
