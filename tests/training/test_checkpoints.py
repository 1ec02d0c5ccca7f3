import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from mtl_core.errors import MtlError
from mtl_core.training.checkpoints import Checkpoint, TrainingState, read_checkpoint, read_state, serialize

TENSOR = torch.tensor([1.5])
CHECKPOINT = Checkpoint({"heads.0.bias": TENSOR}, "net", "abc", {"é": ["=1", "NA"]}, 3, ["pooled"])
STATE = TrainingState(
    [{"lr": 0.5}],
    1,
    0.25,
    {"a": TENSOR + 1},
    {"last": TENSOR + 2},
    {"a@1": TENSOR + 3},
    {},
    {"0.step": TENSOR},
    True,
)
FORMAT_1_CHECKPOINT_METADATA = {"backbone": '"net"', "backbone_digest": '"abc"', "labels": "{}", "epoch": "3"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def read_raw_file(path):
    with safe_open(path, "pt") as file:
        return set(file.keys()), file.metadata()


@pytest.mark.parametrize(
    ("value", "read"), [(CHECKPOINT, read_checkpoint), (STATE, read_state), (TrainingState(), read_state)]
)
def test_serialization_round_trips(path, value, read):
    path.write_bytes(serialize(value))
    assert read(path) == value


def test_checkpoint_has_format_2_keys(path):
    path.write_bytes(serialize(CHECKPOINT))
    tensor_keys, metadata = read_raw_file(path)
    assert tensor_keys == {"heads.0.bias"}
    assert metadata.keys() == {"format_version", "backbone", "backbone_digest", "labels", "epoch", "features"}


def test_state_has_format_2_keys(path):
    path.write_bytes(serialize(STATE))
    tensor_keys, metadata = read_raw_file(path)
    assert tensor_keys == {"best/a", "held_out/last", "latest/a@1", "optimizer/0.step"}
    assert metadata == {
        "format_version": "3",
        "history": '[{"lr": 0.5}]',
        "best_epoch": "1",
        "best_rank": "0.25",
        "cut_short": "true",
        "weighting": "{}",
    }


def test_format_1_checkpoint_is_read_without_feature_names(path):
    save_file({"a": TENSOR}, path, {"format_version": "1", **FORMAT_1_CHECKPOINT_METADATA})
    assert read_checkpoint(path) == Checkpoint({"a": TENSOR}, "net", "abc", {}, 3, ())


def test_format_1_state_is_read_without_validation_logits(path):
    metadata = {
        "format_version": "1",
        "history": "[]",
        "best_epoch": "0",
        "best_rank": "-1.0",
        "cut_short": "false",
    }
    save_file({"latest/a": TENSOR}, path, metadata | dict.fromkeys(["best", "weighting", "optimizer"], "{}"))
    assert read_state(path) == TrainingState([], 0, -1.0, {}, {}, {"a": TENSOR})


def test_missing_format_2_key_raises(path):
    save_file({"a": TENSOR}, path, {"format_version": "2", **FORMAT_1_CHECKPOINT_METADATA})
    with pytest.raises(MtlError, match=rf"{path.name}.*'features'"):
        read_checkpoint(path)


def test_newer_format_raises(path):
    save_file({}, path, {"format_version": "99"})
    with pytest.raises(MtlError, match=rf"{path.name}.* 99"):
        read_checkpoint(path)


def test_truncated_file_raises(path):
    path.write_bytes(serialize(CHECKPOINT)[:-2])
    with pytest.raises(MtlError, match=path.name):
        read_checkpoint(path)
