"""Training on a real CUDA device. Without one, these tests are skipped."""

import pandas as pd
import pytest
import torch

import mtl_core
from mtl_core.models.depths import DEPTHS
from mtl_core.training import device_features, learner_batch
from mtl_core.training.metrics import MetricAccumulator
from tests.training.conftest import assert_resumes_exactly, train_to_end

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a CUDA device")

OPTIONS = {"device": "cuda", "rank": 32, "batch_size": 8, "epochs": 3}
TRIALS = [{"lr": 1e-3}, {"lr": 3e-3}, {"lr": 3e-4}]


def train_and_prune(trainer):
    next(trainer.iter_epochs())
    trainer.remove_trial(1)
    train_to_end(trainer)
    return [state.history for state in trainer.states]


@pytest.mark.parametrize("options", [{}, {"precision": "fp32", "weighting": "uncertainty", "folds": 2}])
def test_captured_steps_equal_eager_steps(create_trainer, monkeypatch, options):
    captured = train_and_prune(trainer := create_trainer(trials=TRIALS, **OPTIONS, **options))
    assert not any(fold._step._has_failed for fold in trainer.folds)
    monkeypatch.setattr(learner_batch, "supports_capture", lambda device: False)
    assert captured == train_and_prune(create_trainer(trials=TRIALS, **OPTIONS, **options))
    assert captured[0][-1]["train_loss"] < captured[0][0]["train_loss"]


def test_invalidated_capture_falls_back_to_eager_steps(create_trainer, monkeypatch):
    expected, backpropagate = train_to_end(create_trainer(**OPTIONS)).history, learner_batch.backpropagate

    def backpropagate_and_synchronize(*arguments):
        backpropagate(*arguments)
        torch.cuda.current_stream().synchronize()

    monkeypatch.setattr(learner_batch, "backpropagate", backpropagate_and_synchronize)
    assert train_to_end(create_trainer(**OPTIONS)).history == expected


def test_features_on_device_equal_features_from_host(create_trainer, monkeypatch):
    expected = train_to_end(create_trainer(augmentation="flip", **OPTIONS)).history
    monkeypatch.setattr(device_features, "get_memory_budget", lambda device: 0)
    assert train_to_end(create_trainer(augmentation="flip", **OPTIONS)).history == expected


def test_epoch_does_not_wait_for_device(create_trainer):
    next((trainer := create_trainer(trials=TRIALS, **OPTIONS)).iter_epochs())  # captures the graphs
    metrics = MetricAccumulator(trainer.data.decoder, trainer.data.targets, "train")
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.folds[0].train_epoch(1, metrics, lambda: False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(metrics.compute_metrics())


@pytest.mark.parametrize("options", [{}, {"rank": 0}, {"depth": "neck"}, {"weighting": "pcgrad"}])
def test_training_resumes_exactly(create_trainer, tmp_path, options):
    assert_resumes_exactly(*(create_trainer(**OPTIONS | options) for _ in range(2)), tmp_path / "snapshot")


@pytest.mark.parametrize("depth", DEPTHS)
def test_study_learns_every_task_type(client, writable_shapes, tiny, depth):
    table = pd.read_csv(writable_shapes)
    table = table.assign(tags=table.warmth + "|" + table.colour, size=table.index % 3 * 1.5)
    table.to_csv(writable_shapes, index=False)
    options = tiny | {"tasks": "colour,tags:set,size:number", "depth": depth, "epochs": 8, "lr": 1e-3}
    result = mtl_core.tune(writable_shapes, trials=7, device="cuda", **options)
    assert result.trials["failed"] == 0
    assert min(result.test["colour"].accuracy, result.test["tags"].map) > 0.8
    assert result.test["size"].mae < 0.8
