"""The contracts of losses, transforms and callbacks."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from mtl_core.experiment.callbacks import CallbackRunner
from mtl_core.extensions import ExtensionError
from mtl_core.extensions.parsing import parse_extension
from mtl_core.inference.task import Task
from mtl_core.tasks import get_task_type
from mtl_core.training.custom_losses import CustomLoss
from mtl_core.training.trainer import Trainer
from mtl_core.training.transforms import CustomTransform
from tests.training.conftest import train_to_end

MULTICLASS = Task("a", ("x", "y", "z"), "label")
MULTILABEL = Task("a", ("x", "y", "z", "w"), "set", (0.5, -1.0, 0.0, 2.0))
REGRESSION = Task("a", (), "number", (0, 0, 0, 1, -9, 9))


def parse(setting, value):
    return parse_extension(setting, value, ())


@pytest.mark.parametrize("weights", [[1, 0, 1, 1, 0, 1], [2, 0, 2, 0.5, 0.5, 3], [0] * 6])
@pytest.mark.parametrize(
    ("task", "loss", "scale"),
    [
        (MULTICLASS, "torch.nn:CrossEntropyLoss", 1),
        (MULTICLASS, cross_entropy, 1),
        (MULTICLASS, lambda outputs, targets: cross_entropy(outputs, targets), 1),
        (MULTICLASS, {"path": "torch.nn:CrossEntropyLoss", "args": {"weight": [1, 1, 1]}}, 1),
        (MULTICLASS, {"path": "focal", "args": {"gamma": 0}}, 1),
        (MULTILABEL, nn.BCEWithLogitsLoss(), 2),
        (MULTILABEL, {"path": "focal", "args": {"gamma": 0}}, 1),
        (REGRESSION, nn.HuberLoss(), 1),
    ],
)
def test_equivalent_loss_has_default_gradient(task, loss, scale, weights):
    generator, weights = torch.Generator().manual_seed(0), torch.tensor(weights, dtype=torch.float32)
    logits = torch.randn(6, len(task.labels) or 1, 2, generator=generator, requires_grad=True)
    targets = {
        "label": torch.randint(3, (6,), generator=generator),
        "set": torch.randint(2, (6, 4), generator=generator).float(),
        "number": torch.randn(6, generator=generator),
    }[task.type_name]
    custom = CustomLoss(parse("loss", loss), task, torch.device("cpu"))
    losses = scale * custom.compute_row_losses(logits, targets, weights)
    expected = get_task_type(task).compute_loss(task, logits, targets, 0.0).sum(1)
    torch.testing.assert_close(*(torch.autograd.grad(item @ weights, logits) for item in (losses, expected)))


def test_focal_loss_scales_cross_entropy():
    loss = parse("loss", "focal").create()(torch.tensor([[0.8, 0.2]]).log(), torch.tensor([0]))
    assert loss.item() == pytest.approx(-(0.2**2) * np.log(0.8), rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda outputs, targets: 1.0, "returned float"),
        (lambda outputs, targets: outputs.detach().sum(), "no gradient"),
        (lambda outputs, targets: outputs.flatten(), r"shape \(6,\)"),
        (nn.Bilinear(3, 1, 1), "trainable parameters"),
    ],
)
def test_invalid_loss_is_rejected(loss, message):
    arguments = torch.zeros(2, 3, 1, requires_grad=True), torch.zeros(2, dtype=torch.long), torch.ones(2)
    with pytest.raises(ExtensionError, match=message):
        CustomLoss(parse("loss", loss), MULTICLASS, torch.device("cpu")).compute_row_losses(*arguments)


def compute_bounded_loss(outputs, targets):
    if outputs.abs().max() > 1e3:
        raise OverflowError("large logits")
    return cross_entropy(outputs, targets)


def test_loss_error_fails_only_its_trial(create_trainer):
    source = create_trainer(trials=[{}, {"lr": 1e3}], epochs=1, batch_size=27)
    losses = [parse("loss", compute_bounded_loss)]
    batch, alone = (Trainer(source.data, configs, losses) for configs in (source.configs, source.configs[:1]))
    assert train_to_end(batch).history[0] == pytest.approx(train_to_end(alone).history[0], rel=0.02)
    assert list(batch.errors) == [1]
    assert 'raise OverflowError("large logits")' in str(batch.errors[1])


def test_callback_sees_each_epoch_and_adds_metrics(create_trainer):
    trainer, events = create_trainer(depth="neck"), []

    def record_event(event):
        events.append((event.trial, event.epoch, event.epoch_count, "val_score" in event.metrics))
        return {"doubled": 2 * event.epoch}

    runner = CallbackRunner([parse("callbacks", record_event)], trainer, 0, "run", 7)
    runner.notify("on_train_start")
    for _ in trainer.iter_epochs():
        runner.notify("on_epoch_end")
    assert events == [(7, 1, 2, True), (7, 2, 2, True)]
    assert [metrics["doubled"] for metrics in trainer.states[0].history] == [2, 4]
    with pytest.raises(ExtensionError, match="'doubled', which is taken"):
        runner.notify("on_epoch_end")


IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8))


@pytest.mark.parametrize(
    "transform",
    [
        {"path": "torchvision.transforms.v2:RandomRotation", "args": {"degrees": 90}},
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomErasing(1)]),
        lambda image: image.rotate(random.uniform(0, 90)),
        lambda image: np.roll(np.asarray(image), np.random.randint(1000)),
    ],
)
def test_transform_depends_only_on_seed(transform):
    transform, state = CustomTransform(parse("transform", transform)), torch.get_rng_state()
    first, repeated, other = (transform.apply(IMAGE, (16, 24), seed) for seed in (0, 0, 1))
    assert (first.shape, first.dtype) == ((16, 24, 3), np.uint8)
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_normalizing_transform_is_rejected():
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
    with pytest.raises(ExtensionError, match="Remove any Normalize"):
        CustomTransform(parse("transform", v2.Compose(steps))).apply(IMAGE, (16, 16), 0)
