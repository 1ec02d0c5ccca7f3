"""Checkpoints and resume states as safetensors files. Fields other than tensors are JSON in the metadata."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mtl_core.errors import MtlError
from mtl_core.runtime.format_version import check_format_version

FORMAT_VERSION = 3

type StateDict = dict[str, Tensor]
type _Metadata = dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    """The trainable weights as they were scored, and the identity of the frozen backbone that they need."""

    weights: StateDict
    backbone: str
    backbone_digest: str
    labels: dict[str, list[str]]
    epoch: int
    feature_names: Sequence[str] = ()  # the tail's inputs; empty if read from format 1


@dataclass
class TrainingState:
    """A training run at an epoch boundary. Generators are seeded per epoch, so their state isn't stored."""

    history: list[dict[str, float]] = field(default_factory=list)  # each epoch's metrics
    best_epoch: int = 0  # counted from 1
    best_objective_value: float = -math.inf
    best_weights: StateDict = field(default_factory=dict)
    validation_logits: StateDict = field(
        default_factory=dict
    )  # "logits" of the best epoch, and "last" of the latest
    latest: StateDict = field(default_factory=dict)  # the network's weights after the latest epoch
    weighting: StateDict = field(default_factory=dict)
    optimizer: StateDict = field(default_factory=dict)
    timed_out: bool = False


def serialize(value: Checkpoint | TrainingState) -> bytes:
    """Return the content of the safetensors file for a checkpoint or a resume state."""
    tensors, metadata = _encode_checkpoint(value) if isinstance(value, Checkpoint) else _encode_state(value)
    metadata = {"format_version": FORMAT_VERSION} | metadata
    return save(tensors, {key: json.dumps(item) for key, item in metadata.items()})


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint. A corrupt file or a newer format raises `MtlError`."""
    return _read_file(path, _decode_checkpoint)


def read_state(path: Path) -> TrainingState:
    """Read a resume state. A corrupt file or a newer format raises `MtlError`."""
    return _read_file(path, _decode_state)


def _encode_checkpoint(checkpoint: Checkpoint) -> tuple[StateDict, _Metadata]:
    return checkpoint.weights, {
        "backbone": checkpoint.backbone,
        "backbone_digest": checkpoint.backbone_digest,
        "labels": checkpoint.labels,
        "epoch": checkpoint.epoch,
        "features": checkpoint.feature_names,
    }


def _decode_checkpoint(tensors: StateDict, metadata: _Metadata) -> Checkpoint:
    return Checkpoint(
        weights=tensors,
        backbone=metadata["backbone"],
        backbone_digest=metadata["backbone_digest"],
        labels=metadata["labels"],
        epoch=metadata["epoch"],
        feature_names=metadata["features"],
    )


def _encode_state(state: TrainingState) -> tuple[StateDict, _Metadata]:
    groups = {
        "best": state.best_weights,
        "held_out": state.validation_logits,
        "latest": state.latest,
        "weighting": state.weighting,
        "optimizer": state.optimizer,
    }
    tensors = {f"{name}/{key}": tensor for name, group in groups.items() for key, tensor in group.items()}
    metadata = {
        "history": state.history,
        "best_epoch": state.best_epoch,
        "best_rank": state.best_objective_value,
        "cut_short": state.timed_out,
    }
    # The format lists an empty group in the metadata.
    return tensors, metadata | {name: {} for name, group in groups.items() if not group}


def _decode_state(tensors: StateDict, metadata: _Metadata) -> TrainingState:
    groups: defaultdict[str, StateDict] = defaultdict(dict)
    for stored_key, tensor in tensors.items():
        name, _, key = stored_key.partition("/")
        groups[name][key] = tensor

    def get_group(name: str) -> StateDict:
        return groups[name] or dict(metadata[name])

    return TrainingState(
        history=metadata["history"],
        best_epoch=metadata["best_epoch"],
        best_objective_value=metadata["best_rank"],
        best_weights=get_group("best"),
        validation_logits=get_group("held_out"),
        latest=get_group("latest"),
        weighting=get_group("weighting"),
        optimizer=get_group("optimizer"),
        timed_out=metadata["cut_short"],
    )


def _upgrade_format_1(metadata: Mapping[str, Any]) -> _Metadata:
    """Add the keys that format 1 doesn't have: a checkpoint's inputs, and a state's validation logits."""
    return {"features": (), "held_out": {}, **metadata}


def _read_file[T](path: Path, decode: Callable[[StateDict, _Metadata], T]) -> T:
    try:
        with safe_open(path, "pt") as file:
            stored_metadata = file.metadata() or {}
            version = int(stored_metadata["format_version"])
            check_format_version(path.name, version, FORMAT_VERSION)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = {key: json.loads(value) for key, value in stored_metadata.items()}
        return decode(tensors, _upgrade_format_1(metadata) if version == 1 else metadata)
    except SafetensorError as error:
        raise MtlError(f"{path.name} is corrupt: {error}. Train that run again.") from None
    except KeyError as error:
        raise MtlError(f"{path.name} is corrupt: key {error} is missing. Train that run again.") from None
