import pytest
import yaml

from mtl_core.errors import MtlError
from mtl_core.settings.commands import TrainSettings, TuneSettings
from mtl_core.settings.loading import dump_settings_yaml, load_settings, parse_settings_yaml

FORMAT_1_DEFAULTS = {
    "blocks": None,
    "trunk_precision": "fp32",
    "augmentation": "crop",
    "label_smoothing": 0.1,
    "lr": 0.003,
    "head_lr_factor": 2.0,
    "epochs": 9,
    "weight_decay": 0.05,
}


@pytest.fixture
def write_config(tmp_path):
    def write(text):
        path = tmp_path / "settings.yaml"
        path.write_text(text, encoding="utf-8")
        return path

    return write


def test_options_override_file_and_file_overrides_defaults(write_config):
    settings = load_settings(TuneSettings, write_config("epochs: 3\nlr: 1e-3"), {"epochs": "5", "lr": None})
    assert (settings.epochs, settings.lr, settings.trials) == (5, 0.001, 30)


def test_explicit_null_selects_default(write_config):
    settings = load_settings(TuneSettings, write_config("data: null\ntrials: ~\ntasks: {dx: }"), {})
    assert (settings.data, settings.trials, settings.tasks) == (None, 30, ("dx",))


def test_config_paths_are_relative_to_config_file(write_config, tmp_path):
    assert load_settings(TuneSettings, write_config("data: a/b.csv"), {}).data == tmp_path / "a" / "b.csv"


def test_config_accepts_bom_crlf_and_hyphenated_keys(write_config):
    assert load_settings(TuneSettings, write_config("\ufeffbatch-size: 16\r\n"), {}).batch_size == 16


def test_train_config_ignores_search_keys(write_config):
    assert load_settings(TrainSettings, write_config("trials: 5\nepochs: 2"), {}).epochs == 2


def test_string_options_are_parsed_into_collections():
    settings = load_settings(TuneSettings, None, {"tasks": 'a, "b,c"', "weights": "a=0.1, x=y=0.9"})
    assert (settings.tasks, settings.weights) == (("a", "b,c"), {"a": 0.1, "x=y": 0.9})


def test_settings_round_trip_through_yaml(write_config):
    options = {
        "data": "x.csv",
        "weights": {"no": 1 / 3, "007": 2 / 3},
        "tasks": ["no", "007"],
        "lr": 1e-5,
        "search": "{lr: {low: 1e-5, high: 0.1, log: true}, batch_size: [8, 16]}",
        "label_names": {"007": {0: "yes"}},
    }
    settings = load_settings(TuneSettings, None, options)
    assert load_settings(TuneSettings, write_config(dump_settings_yaml(settings)), {}) == settings


def test_logged_format_1_file_is_migrated():
    architecture = {"backbone": "resnet18", "depth": "full", "optimizer": "sgd"}
    logged = {"format_version": 1, "gallery": True, "search": {"augmentation": ["none", "crop"]}}

    values = parse_settings_yaml(
        TuneSettings, yaml.safe_dump(logged | architecture | FORMAT_1_DEFAULTS), "file"
    )

    filled_in = values.pop("filled_in")
    assert values == architecture | {"search": {"augmentation": ["none", "crop_flip"]}, "blend": False}
    assert filled_in == FORMAT_1_DEFAULTS | architecture | {
        "rank": 0,
        "blocks": 0,
        "augmentation": "crop_flip",
        "patch_precision": "fp16",
        "lopsided": [],
        "starts": [],
    }


def test_handwritten_format_1_file_is_not_migrated():
    assert parse_settings_yaml(TuneSettings, "format_version: 1\nlr: 0.5", "file") == {"lr": 0.5}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("epoch: 3", "'epoch'.*'epochs'"),
        ("optimiser: sgd", "'optimiser'.*'optimizer'"),
        ("epochs: 0", "epochs=0"),
        ("lr: .nan", "lr=nan"),
        ("data: ''", "data in .*settings.yaml.*empty"),
        ("epochs: 2\ndata:", "data in .*settings.yaml line 2"),
        ("search:\n#  lr: [0.1]\nepochs: 2", "search in .*settings.yaml line 1"),
        ("depth: deep", "'token', 'neck', 'partial' or 'full'"),
        ("weights: a", "name=value"),
        ("weights: {a: -1}", "weights={'a': -1}"),
        ("search: {lr: {low: 2, high: 1}}", "search=.*: low .* high"),
        ("image_size: 224x", "224x448"),
        ("image_size: 8x224", "16 to 2048"),
        ("- a", "key: value"),
        ("a: [", "settings.yaml .*YAML"),
        ("format_version: new", "format_version='new'"),
        ("format_version: 99", "settings.yaml .* 99.* 3"),
    ],
)
def test_invalid_config_error_names_cause(write_config, text, pattern):
    with pytest.raises(MtlError, match=pattern):
        load_settings(TuneSettings, write_config(text), {})
