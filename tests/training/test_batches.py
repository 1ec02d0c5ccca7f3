"""Trials that train in one batch, with low-rank updates."""

from dataclasses import replace

import pytest
import torch

from mtl_core.errors import MtlError
from mtl_core.training import learner_batch
from mtl_core.training.trainer import can_share_step
from tests.training.conftest import train_to_end

OPTIONS = {"rank": 32, "precision": "fp32", "batch_size": 27}
TRIALS = [
    {"lr": 1e-3},
    {"lr": 3e-3, "weights": {"warmth": 1, "colour": 1, "shape": 8}},
    {"lr": 3e-4, "weight_decay": 0.5, "schedule": "constant"},
]


def assert_same_training(actual, expected):
    assert actual.history == [pytest.approx(metrics, abs=1e-4) for metrics in expected.history]
    torch.testing.assert_close(actual.validation_logits, expected.validation_logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("weighting", ["fixed", "uncertainty", "pcgrad"])
def test_trial_in_batch_equals_lone_trial(create_trainer, weighting):
    train_to_end(batch := create_trainer(trials=TRIALS, weighting=weighting, **OPTIONS))
    assert len({state.history[-1]["val_loss"] for state in batch.states}) == len(TRIALS)
    for trial, state in zip(TRIALS[1:], batch.states[1:], strict=True):
        lone_state = train_to_end(create_trainer(trials=[trial], weighting=weighting, **OPTIONS))
        assert_same_training(state, lone_state)


def test_removed_and_diverged_trials_leave_others_unchanged(create_trainer):
    options = OPTIONS | {"epochs": 3, "folds": 2}
    batch, indices_by_epoch = create_trainer(trials=[{"lr": 1e30}, *TRIALS[:2]], **options), []
    for states in batch.iter_epochs():
        indices_by_epoch.append(list(states))
        if len(indices_by_epoch) == 2:
            batch.remove_trial(1)
    assert indices_by_epoch == [[1, 2], [1, 2], [2]]
    assert_same_training(batch.states[2], train_to_end(create_trainer(trials=TRIALS[1:2], **options)))


@pytest.mark.parametrize("options", [{}, {"tail_start": 1, "blocks": 1, "patch_precision": "fp16"}])
def test_batch_in_bfloat16_approximates_float32(create_trainer, monkeypatch, options):
    train_to_end(expected := create_trainer(trials=TRIALS[::2], **OPTIONS, **options))
    monkeypatch.setattr(learner_batch, "select_training_dtype", lambda device, precision: torch.bfloat16)
    train_to_end(actual := create_trainer(trials=TRIALS[::2], **OPTIONS, **options))
    for state, expected_state in zip(actual.states, expected.states, strict=True):
        assert state.history != expected_state.history
        assert state.history[-1]["train_loss"] == pytest.approx(
            expected_state.history[-1]["train_loss"], abs=0.05
        )


def test_batch_raises_once_every_trial_has_diverged(create_trainer):
    with pytest.raises(MtlError, match="diverged"):
        train_to_end(create_trainer(trials=[{"lr": 1e30}, {"lr": 1e31}], **OPTIONS))


@pytest.mark.parametrize("options", [{}, {"tail_start": 1, "blocks": 3, "patch_precision": "fp16"}])
def test_merged_network_has_logits_of_low_rank_network(create_trainer, options):
    train_to_end(trainer := create_trainer(lr=1e-2, **OPTIONS, **options))
    network, data = trainer.learners[0].network.eval(), trainer.data
    features = next(data.loader.iter_batches([data.val]))
    merged = network.merge_updates(half=False).eval()
    torch.testing.assert_close(merged(*features), network(*features), atol=1e-4, rtol=1e-4)
    plain = data.create_network(replace(trainer.configs[0], rank=0))
    plain.load_weights(merged.copy_weights())
    assert not torch.equal(network.tail.up, torch.zeros_like(network.tail.up))


def test_untrained_low_rank_tail_approximates_pretrained_tail(create_trainer):
    data, (config,) = (trainer := create_trainer(**OPTIONS)).data, trainer.configs
    features = next(data.loader.iter_batches([data.val]))
    expected = data.partition.create_tail().compute_class_token(*features)

    def compute_error(fitted_data):
        tail = fitted_data.create_network(config).tail.eval()
        return (tail(*features)[:, : expected.shape[1]] - expected).norm()

    variation = (expected - expected.mean(dim=0)).norm()
    assert compute_error(data) < 0.2 * variation < compute_error(replace(data, train=data.train[:0]))


def test_only_low_rank_trials_with_same_batches_share_step(create_trainer):
    (config,) = create_trainer(**OPTIONS).configs
    assert can_share_step(config, replace(config, lr=1.0, loss_weights={}))
    for change in ({"seed": 1}, {"epochs": 9}, {"trunk": replace(config.trunk, tail_start=1)}):
        assert not can_share_step(config, replace(config, **change))
    assert not can_share_step(replace(config, rank=0), replace(config, rank=0))
