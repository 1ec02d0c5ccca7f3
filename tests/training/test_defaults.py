from dataclasses import replace

import pytest
import timm
import torch

from mtl_core.errors import MtlError
from mtl_core.models.backbones import load_backbone
from mtl_core.models.depths import DEPTHS
from mtl_core.settings.commands import TrainSettings, TuneSettings
from mtl_core.settings.loading import parse_settings_yaml, replace_settings, validate_settings
from mtl_core.settings.model import DEFAULT_BACKBONE, ModelSettings
from mtl_core.settings.resolved import ResolvedSettings
from mtl_core.training.defaults import (
    DataSummary,
    resolve_search_config,
    resolve_training_config,
    resolve_trunk,
)


@pytest.fixture(scope="module")
def backbone(tiny):
    return load_backbone(ModelSettings(**tiny), 0)


def resolve_config(backbone, settings, row_count=1000, imbalanced_tasks=()):
    data = DataSummary(task_names=["a", "b"], row_count=row_count, imbalanced_tasks=imbalanced_tasks)
    return resolve_training_config(settings, backbone, "cpu", data)


def parse_settings(text):
    return validate_settings(TrainSettings, parse_settings_yaml(TrainSettings, text, "file"))


@pytest.mark.parametrize(
    ("name", "device", "options", "precision"),
    [
        (DEFAULT_BACKBONE, "cpu", {}, "int8"),
        (DEFAULT_BACKBONE, "cpu", {"trunk_precision": "fp32"}, "fp32"),
        (DEFAULT_BACKBONE, "cpu", {"depth": "neck"}, "fp32"),
        (DEFAULT_BACKBONE, "cuda", {}, "fp32"),
        ("another", "cpu", {}, "fp32"),
    ],
)
def test_trunk_is_int8_only_for_default_backbone_on_cpu(backbone, name, device, options, precision):
    trunk = resolve_trunk(ModelSettings(**options), replace(backbone, name=name), device)
    assert trunk.trunk_precision == precision


@pytest.mark.parametrize(
    ("depth", "row_count", "batch_size", "epochs"),
    [
        ("token", 5000, 64, 12),
        ("token", 240, 20, 12),
        ("token", 48, 8, 24),
        ("token", 8, 8, 48),
        ("neck", 5000, 64, 8),
    ],
)
def test_small_dataset_gets_smaller_batches_then_more_epochs(backbone, depth, row_count, batch_size, epochs):
    config = resolve_config(backbone, TrainSettings(depth=depth), row_count)
    assert (config.batch_size, config.epochs) == (batch_size, epochs)


@pytest.mark.parametrize(
    "overrides", [{"depth": "full"}, {"depth": "partial"}, {"optimizer": "sgd"}, {"batch_size": 500}, {}]
)
@pytest.mark.parametrize("options", [{}, {"lr": 0.5, "weights": "a=1,b=3"}])
def test_overridden_logged_settings_resolve_like_new_settings(backbone, options, overrides):
    settings = TrainSettings(backbone=backbone.name, **options)
    logged = parse_settings(ResolvedSettings(settings, resolve_config(backbone, settings)).to_yaml())
    expected = resolve_config(backbone, replace_settings(settings, **overrides))
    assert resolve_config(backbone, replace_settings(logged, **overrides)) == expected


def test_stored_default_is_kept_until_its_inputs_change(backbone):
    settings = TrainSettings(backbone=backbone.name)
    config = resolve_config(backbone, settings)
    earlier_config = replace(config, lr=0.25, epochs=3)
    logged = parse_settings(ResolvedSettings(settings, earlier_config).to_yaml())
    assert resolve_config(backbone, logged) == earlier_config
    assert resolve_config(backbone, logged, row_count=2000) == replace(config, lr=0.25, row_count=2000)


def test_format_1_defaults_are_kept_only_at_same_depth(backbone):
    logged = parse_settings(f"""
    {{format_version: 1, backbone: {backbone.name}, depth: token, blocks: 2, trunk_precision: fp32, lr: 0.003,
      head_lr_factor: 2.0, epochs: 9, weight_decay: 0.05, label_smoothing: 0.25, augmentation: none,
      optimizer: adamw}}""")
    token, full = (
        resolve_config(backbone, replace_settings(logged, depth=depth)) for depth in ("token", "full")
    )
    assert (token.lr, token.epochs) == (0.003, 9)
    assert (token.trunk.patch_precision, token.trunk.tail_start) == ("fp16", 4)
    assert (full.lr, full.augmentation, full.trunk.blocks) == (2e-5, "crop", 0)


@pytest.mark.parametrize(
    ("options", "row_count", "tail_starts", "sample_size"),
    [
        ({}, 8000, (4, 2, 3), None),
        ({}, 8001, (4, 2, 3), 4000),
        ({"sample": 9000}, 8001, (4, 2, 3), None),
        ({"folds": 5}, 8001, (4, 2, 3), None),
        ({"blocks": 3}, 100, (3, 2), None),
        ({"tail_start": 3}, 8001, (), None),
        ({"depth": "neck", "sample": 50}, 100, (), 50),
    ],
)
def test_search_resolves_tail_starts_and_sample_size(backbone, options, row_count, tail_starts, sample_size):
    settings = TuneSettings(**options)
    search = resolve_search_config(settings, backbone, resolve_trunk(settings, backbone, "cpu"), row_count)
    assert (search.tail_starts, search.sample_size) == (tail_starts, sample_size)


@pytest.mark.parametrize(
    ("options", "balanced_tasks", "metric"),
    [
        ({}, ("b",), "balanced_accuracy"),
        ({"score": "accuracy"}, (), "accuracy"),
        ({"score": "macro_f1"}, ("b",), "macro_f1"),
        ({"balance": False}, (), "balanced_accuracy"),
        ({"balance": True}, ("a", "b"), "balanced_accuracy"),
    ],
)
def test_imbalanced_task_is_balanced_by_default(backbone, options, balanced_tasks, metric):
    config = resolve_config(backbone, TrainSettings(**options), imbalanced_tasks=["b"])
    assert config.balanced_tasks == balanced_tasks
    assert config.ranking_metrics == {"a": options.get("score", "accuracy"), "b": metric}


def test_convolutional_learning_rates_scale_with_weight_magnitude():
    module = timm.create_model("test_resnet")
    convolutions = [layer for layer in module.modules() if isinstance(layer, torch.nn.Conv2d)]

    def get_learning_rates(depth, magnitude):
        for layer in convolutions:
            torch.nn.init.constant_(layer.weight, magnitude)
        return DEPTHS[depth].get_learning_rates(module.requires_grad_(False))

    assert get_learning_rates("partial", 0.01) == get_learning_rates("partial", 0.035) == (5e-4, 1e-3)
    assert get_learning_rates("partial", 0.1) == pytest.approx((1.5e-3, 3e-3))
    assert get_learning_rates("full", 10) == pytest.approx((1e-3, 5e-3))
    assert get_learning_rates("neck", 10) == (1e-3, 1e-3)


@pytest.mark.parametrize("threads", ["all", -1, 1.5])
def test_invalid_stored_thread_count_is_rejected(backbone, threads):
    settings = TrainSettings(filled_in={"depth": "token", "threads": threads})
    with pytest.raises(MtlError, match=f"threads.*filled_in.*{threads}"):
        resolve_config(backbone, settings)
