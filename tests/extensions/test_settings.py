import pickle
import sys
from functools import partial

import optuna
import pytest
import torch
from torchvision.transforms import v2

from mtl_core import MtlError
from mtl_core.experiment.extension_checks import require_available
from mtl_core.extensions import ExtensionError
from mtl_core.extensions.identity import compute_source_digest
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.extensions import remove_extensions
from mtl_core.settings.loading import (
    dump_settings_yaml,
    load_settings,
    parse_settings_yaml,
    replace_settings,
    validate_settings,
)

SOURCE = """
SCALE = 2
def scale(value):
    return SCALE * value
def metric(y_true, y_pred):
    return scale(1)
def unrelated():
    return 3
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Write the module `user_code` to the working directory, as a new process would find it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_module(source=SOURCE):
        sys.modules.pop("user_code", None)
        (tmp_path / "user_code.py").write_text(source)

    yield write_module
    sys.modules.pop("user_code", None)


def load(config=None, **options):
    return load_settings(TuneSettings, config, options)


def read_as_stored(settings):
    values = parse_settings_yaml(TuneSettings, dump_settings_yaml(settings), "settings.yaml")
    return validate_settings(TuneSettings, values)


@pytest.mark.parametrize(
    "loss",
    [
        "a=focal,b=torch.nn:L1Loss",
        "{a: focal, b: 'torch.nn:L1Loss'}",
        {"a": "focal", "b": {"path": "torch.nn:L1Loss"}},
        [{"path": "focal", "tasks": "a"}, {"path": "torch.nn:L1Loss", "tasks": ["b"]}],
    ],
)
def test_loss_syntaxes_are_equivalent(loss):
    losses = load(loss=loss).loss
    assert [(item.record.tasks, type(item.create()).__name__) for item in losses] == [
        (("a",), "FocalLoss"),
        (("b",), "L1Loss"),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "focl"}, "expected focal, or an import path"),
        ({"loss": 3}, "expected an import path"),
        ({"sampler": {"path": "grid", "args": {"a": 1}}}, "grid takes no args"),
        ({"sampler": {"path": "optuna.samplers:TPESampler", "kwargs": {"a": 1}}}, "unknown key 'kwargs'"),
        ({"pruner": "no_such_module:Pruner"}, "there is no module no_such_module"),
        ({"pruner": "optuna.pruners:Missing"}, "doesn't define Missing"),
        ({"metrics": "math:dist,a=math:dist"}, "two metrics are named dist"),
        ({"score": "kappa"}, "also pass it in metrics"),
    ],
)
def test_invalid_extension_is_rejected(options, message):
    with pytest.raises(MtlError, match=message):
        load(**options)


def test_import_error_shows_user_traceback(write_module):
    write_module("import missing_dependency")
    with pytest.raises(ExtensionError, match=r'(?s)ModuleNotFoundError.*user_code.py", line 1'):
        load(metrics="user_code:metric")


def test_stored_import_path_is_not_imported(write_module):
    write_module()
    settings = load(metrics="user_code:metric", score="user_code:metric", loss="focal")
    write_module()
    stored = read_as_stored(settings)
    assert (stored, stored.score, stored.loss[0].is_available) == (settings, "metric", True)
    with pytest.raises(MtlError, match="--metrics user_code:metric"):
        require_available(pickle.loads(pickle.dumps(stored)))
    assert "user_code" not in sys.modules


def test_settings_without_extensions_can_be_pickled():
    settings = load(metrics={"path": lambda y_true, y_pred: 1, "name": "one"}, score="one", epochs=3)
    assert replace_settings(pickle.loads(pickle.dumps(remove_extensions(settings)))) == load(epochs=3)


def test_logged_file_is_imported_as_config(write_module, tmp_path):
    write_module()
    (tmp_path / "logged.yaml").write_text(dump_settings_yaml(load(metrics="user_code:metric")))
    write_module()
    assert load(tmp_path / "logged.yaml").metrics[0].create()(0, 0) == 2


def test_logged_instance_is_not_recreated_from_config(tmp_path):
    settings = load(loss=torch.nn.HuberLoss(delta=2.0))
    assert settings.loss[0].record.args["delta"] == 2.0
    (tmp_path / "logged.yaml").write_text(dump_settings_yaml(settings))
    with pytest.raises(MtlError, match="was a Python object"):
        load(tmp_path / "logged.yaml")


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("scale(1)", "scale(10)", True),
        ("SCALE * value", "value", True),
        ("= 2", "= 20", True),
        ("3", "30", False),
    ],
)
def test_digest_covers_only_reachable_source(write_module, old, new, is_changed):
    write_module()
    original = load(metrics="user_code:metric")
    write_module(SOURCE.replace(old, new))
    assert (load(metrics="user_code:metric") != original) == is_changed


@pytest.mark.parametrize(
    "create",
    [
        lambda value: torch.nn.CrossEntropyLoss(torch.tensor([1.0, value])),
        lambda value: v2.Compose([v2.RandomRotation(value), v2.RandomHorizontalFlip()]),
        lambda value: partial(torch.nn.functional.huber_loss, delta=value),
        lambda value: lambda image: image.rotate(value),
    ],
)
def test_digest_of_object_follows_its_state(create):
    digests = [compute_source_digest(create(value), include_state=True) for value in (2.0, 2.0, 3.0)]
    assert digests[0] == digests[1] != digests[2]


def test_sampler_identity_ignores_its_use():
    sampler = optuna.samplers.TPESampler(n_startup_trials=3)
    before = load(sampler=sampler)
    optuna.create_study(sampler=sampler).ask().suggest_float("x", 0, 1)
    assert before == load(sampler=sampler) != load(sampler=optuna.samplers.TPESampler(n_startup_trials=4))
