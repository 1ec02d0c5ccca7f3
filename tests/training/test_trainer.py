import hashlib
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mtl_core.data.image_ref import ImageRef
from mtl_core.errors import MtlError
from mtl_core.features.view import ImageView
from mtl_core.settings.training import WeightingName
from mtl_core.training.learner_batch import _compute_sample_weights, _split_evenly
from mtl_core.training.loaders import PixelLoader
from tests.training.conftest import are_weights_equal, assert_resumes_exactly, train_to_end

RESNET = {"backbone": "test_resnet", "backbone_file": None, "pretrained": False}
NO_UPDATES = {"lr": 1e-12, "weight_decay": 0, "hierarchy": "none", "precision": "fp32", "depth": "neck"}
# The smallest token tail, in the precision that every CPU computes natively.
SMALL_TAIL = {"blocks": 1, "precision": "fp32"}


def test_seed_determines_result_and_global_generator_is_unchanged(create_trainer):
    rng_state = torch.get_rng_state()
    first, repeated, other = (train_to_end(create_trainer(seed=seed, batch_size=27)) for seed in (1, 1, 2))
    assert first.history == repeated.history != other.history
    assert are_weights_equal(first.best_weights, repeated.best_weights)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize("split", ["train", "val"])
def test_logged_loss_covers_every_row_of_its_split(create_trainer, split):
    trainer = create_trainer(**NO_UPDATES, epochs=1, batch_size=8)
    (metrics,), data = train_to_end(trainer).history, trainer.data
    rows, tasks = getattr(data, split), data.decoder.tasks
    with torch.no_grad():
        logits = trainer.learners[0].network(*next(data.loader.iter_batches([rows])))
    logits_by_task = logits.split(data.decoder.output_widths, dim=1)
    expected = [
        F.cross_entropy(task_logits, torch.tensor(targets.values[rows])).item()
        for task_logits, targets in zip(logits_by_task, data.targets, strict=True)
    ]
    assert [metrics[f"{split}_loss/{task.name}"] for task in tasks] == pytest.approx(expected, abs=1e-5)
    assert metrics[f"{split}_loss"] == pytest.approx(np.mean(expected), abs=1e-5)


def test_best_weights_are_from_best_epoch_not_last(create_trainer):
    trainer, weights_by_epoch = create_trainer(epochs=3, batch_size=27), []
    (state,) = trainer.states
    for _ in trainer.iter_epochs():
        weights_by_epoch.append(trainer.learners[0].network.copy_weights(half=True))
        if len(state.history) == 2:
            for parameter in trainer.learners[0].network.heads.parameters():
                parameter.data *= -50
    assert state.best_epoch < 3
    assert state.best_weights
    assert are_weights_equal(state.best_weights, weights_by_epoch[state.best_epoch - 1])


def test_step_schedule_divides_learning_rate_by_ten(create_trainer):
    trainer = create_trainer(depth="neck", optimizer="sgd", schedule="step", step_epochs=2, epochs=5)
    learning_rates = [metrics["lr"] for metrics in train_to_end(trainer).history]
    assert learning_rates == pytest.approx([1e-2, 1e-2, 1e-3, 1e-3, 1e-4])


@pytest.mark.parametrize(("depth", "trained_layers"), [("neck", set()), ("partial", {"layer4"})])
def test_frozen_layers_keep_weights_and_batch_norm_statistics(create_trainer, depth, trained_layers):
    trainer = create_trainer(**RESNET, depth=depth, epochs=1, batch_size=27)
    backbone = (
        trainer.data.partition.trunk.backbone
        if depth == "neck"
        else trainer.learners[0].network.tail.backbone
    )
    initial = {key: tensor.clone() for key, tensor in backbone.state_dict().items()}
    best_weights = train_to_end(trainer).best_weights
    changed = {key for key, tensor in backbone.state_dict().items() if not torch.equal(tensor, initial[key])}
    assert {key.split(".")[0] for key in changed} == trained_layers
    assert {key.removeprefix("tail.backbone.") for key in best_weights if "backbone" in key} == changed


def test_head_trains_only_if_its_task_has_labels(create_trainer):
    def remove_labels(targets, data):
        targets[0].is_labeled[data.train] = False
        targets[2].is_labeled[data.train[6:]] = False

    trainer = create_trainer(remove_labels, **SMALL_TAIL, epochs=1, batch_size=4, weight_decay=0)
    initial = trainer.learners[0].network.copy_weights()
    state = train_to_end(trainer)
    assert np.isfinite(list(state.history[-1].values())).all()
    assert "train_loss/warmth" not in state.history[-1]
    trained_heads = {
        key.split(".")[1]
        for key in initial
        if "branches" in key and not torch.equal(initial[key], state.best_weights[key])
    }
    assert trained_heads == {"1", "2"}


def test_task_with_zero_loss_weight_does_not_affect_tail(create_trainer):
    def reverse_labels(targets, data):
        targets[2].values[data.train] = targets[2].values[data.train[::-1]]

    def train_tail(shape_weight, modify_targets=None):
        weights = {"warmth": 1, "colour": 1, "shape": shape_weight}
        trainer = create_trainer(modify_targets, **SMALL_TAIL, weights=weights, epochs=1, batch_size=27)
        train_to_end(trainer)
        return trainer.learners[0].network.tail.state_dict()

    assert are_weights_equal(train_tail(0), train_tail(0, reverse_labels))
    assert not are_weights_equal(train_tail(1), train_tail(1, reverse_labels))


def test_micro_batches_give_same_weights_as_full_batch(create_trainer):
    full_batch, accumulated = (
        create_trainer(depth="neck", precision="fp32", batch_size=27, optimizer="sgd") for _ in range(2)
    )
    accumulated.folds[0].micro_batch_size = 5
    torch.testing.assert_close(train_to_end(full_batch).best_weights, train_to_end(accumulated).best_weights)


def test_divergence_raises(create_trainer):
    with pytest.raises(MtlError, match="diverged"):
        train_to_end(create_trainer(**SMALL_TAIL, lr=1e30, optimizer="sgd"))


def test_stopped_epoch_is_scored_and_last(create_trainer):
    (state,) = [states[0] for states in create_trainer(depth="neck").iter_epochs(lambda: True)]
    assert (len(state.history), state.best_epoch, state.timed_out) == (1, 1, True)


def test_balanced_labels_have_equal_total_weight(create_trainer):
    data = create_trainer(depth="neck").data
    weights = _compute_sample_weights(data, ["warmth"])[data.train, 0]
    labels = data.targets[0].values[data.train]
    assert np.bincount(labels).tolist() == [36, 18]
    assert np.bincount(labels, weights) == pytest.approx([27, 27])


def test_validation_logits_are_out_of_fold(create_trainer):
    trainer = create_trainer(folds=3, epochs=3, depth="neck")
    rows, logits_by_epoch = trainer.data.val, []
    assert len(rows) == 72
    for fold in trainer.folds:
        assert sorted([*fold.data.train, *fold.data.val]) == list(rows)
    for _ in trainer.iter_epochs():
        logits_by_row = {
            row: logits
            for fold in trainer.folds
            for row, logits in zip(fold.data.val, fold.validate()[0], strict=True)
        }
        logits_by_epoch.append(torch.stack([logits_by_row[row] for row in rows]))
    state = trainer.states[0]
    assert torch.equal(state.validation_logits["logits"], logits_by_epoch[state.best_epoch - 1])


def test_folds_resume_exactly(create_trainer, tmp_path):
    uninterrupted, resumed = (create_trainer(folds=3, epochs=3, depth="neck") for _ in range(2))
    assert_resumes_exactly(uninterrupted, resumed, tmp_path / "snapshot")


@pytest.mark.parametrize("method", get_args(WeightingName))
def test_weighting_method_learns_and_resumes_exactly(create_trainer, tmp_path, method):
    def remove_labels(targets, data):
        targets[0].is_labeled[data.train[4:]] = False

    uninterrupted, resumed = (
        create_trainer(remove_labels, **SMALL_TAIL, weighting=method, batch_size=14, lr=2e-3)
        for _ in range(2)
    )
    assert_resumes_exactly(uninterrupted, resumed, tmp_path / "snapshot")
    history = uninterrupted.states[0].history
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert uninterrupted.learners[0].network.tail.up.any()


@pytest.mark.parametrize(("augmentation", "is_flipped"), [(None, False), ("crop_flip", True)])
def test_default_augmentation_does_not_flip(create_partition, tmp_path, augmentation, is_flipped):
    Image.linear_gradient("L").rotate(90).save(file := tmp_path / "dark on the left.png")
    view = ImageView(ImageRef(str(file), hashlib.sha256(file.read_bytes()).hexdigest()))
    partition = create_partition(depth="full")
    loader = PixelLoader(partition, [view], augmentation or partition.depth.augmentation, torch.device("cpu"))
    ((pixels,),) = loader.iter_batches([np.zeros(20, int)], np.random.default_rng(0))
    assert (pixels[..., 0].mean((1, 2)) > pixels[..., -1].mean((1, 2))).any() == is_flipped


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 500), st.integers(2, 80))
def test_batches_partition_rows_and_have_at_least_two(row_count, max_size):
    batches = _split_evenly(np.arange(row_count), max_size)
    assert np.concatenate(batches).tolist() == list(range(row_count))
    assert all(2 <= len(batch) <= max(max_size, 3) for batch in batches)
