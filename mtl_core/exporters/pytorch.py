"""Reconstruction of a logged model in PyTorch.

The graph holds every trained weight under its PyTorch name, and `network.json` describes the modules. The
frozen trunk's weights are folded and quantized in the graph, so they come from the backbone.
"""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from mtl_core.artifacts.settings import read_settings
from mtl_core.ensemble.model import FittedModel
from mtl_core.errors import MtlError
from mtl_core.experiment import run_logging
from mtl_core.models.backbones import Backbone, load_backbone
from mtl_core.models.depths import DEPTHS
from mtl_core.models.network import Network
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.whole_network import WholeNetwork
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import replace_settings, validate_settings
from mtl_core.settings.resolved import TrunkSpec
from mtl_core.tracking import store
from mtl_core.tracking.models import LoadedModel, load_model
from mtl_core.tracking.runs import Run
from mtl_core.tracking.verbosity import silence_mlflow
from mtl_core.training.defaults import resolve_trunk
from mtl_core.training.reproducibility import use_global_seed

_DESCRIPTION_FILE = "network.json"


def write_network_description(
    bundle: Path, settings: TrainSettings, backbone: Backbone, model: FittedModel
) -> None:
    description = {
        "settings": {"backbone": settings.backbone, "pretrained": settings.pretrained, "seed": settings.seed},
        "from_file": settings.backbone_file is not None,  # A model holds no path of this machine.
        "backbone_digest": backbone.digest,
        "members": [config.trunk.to_dict() for config in model.configs],
    }
    (bundle / _DESCRIPTION_FILE).write_text(json.dumps(description), encoding="utf-8")


@silence_mlflow()
def load_network(model_uri: str, backbone_file: str | Path | None = None) -> WholeNetwork:
    model = load_model(model_uri)
    if not (model.bundle_directory / _DESCRIPTION_FILE).is_file():
        return _load_format_1(model, backbone_file)
    partitions = _load_partitions(model, backbone_file)
    initializers = onnx.load(model.bundle_directory / "model.onnx").graph.initializer
    networks, ensemble_weights = [], []
    for index, partition in enumerate(partitions):
        prefix = f"tail{index}/"
        tensors = {
            tensor.name.removeprefix(prefix): torch.from_numpy(np.array(numpy_helper.to_array(tensor)))
            for tensor in initializers
            if tensor.name.startswith(prefix)
        }
        ensemble_weights.append(tensors.pop("shares"))
        networks.append(_create_network(partition, model))
        networks[-1].load_graph_weights(tensors, partition.example_features)
    return WholeNetwork(partitions, networks, torch.stack(ensemble_weights), model.decoder, model.intensity)


def _load_partitions(model: LoadedModel, backbone_file: str | Path | None) -> list[BackbonePartition]:
    description = json.loads((model.bundle_directory / _DESCRIPTION_FILE).read_bytes())
    if description["from_file"] and backbone_file is None:
        backbone_file = _find_backbone_file(model)
    specs = [TrunkSpec.from_dict(member) for member in description["members"]]
    overrides = {"backbone_file": backbone_file, "image_size": specs[0].image_size}
    settings = validate_settings(TrainSettings, description["settings"] | overrides)
    backbone = load_backbone(settings, settings.seed)
    # Where the whole backbone trained, the graph has every weight, and random ones may differ by machine.
    has_frozen_layers = DEPTHS[specs[0].depth].is_cached or specs[0].blocks
    if has_frozen_layers and backbone.digest != description["backbone_digest"]:
        raise MtlError(
            f"This model was trained on other weights of {backbone.name}: their digest is "
            f"{description['backbone_digest']}, not {backbone.digest}. Pass their file as backbone_file."
        )
    # No gradient passes through patches that are rounded to integers. The weights are the same either way.
    return [BackbonePartition(backbone, replace(spec, patch_precision="fp16")) for spec in specs]


def _load_format_1(model: LoadedModel, backbone_file: str | Path | None) -> WholeNetwork:
    """Load a model that has no description. It is always the checkpoint of one run."""
    try:
        run = _open_model_run(model)
    except MtlError as error:
        raise MtlError(f"A model of mtl-core 0.1 needs its run to become a network. {error}") from None
    settings = read_settings(run, TrainSettings)
    settings = replace_settings(settings, backbone_file=backbone_file or settings.backbone_file)
    backbone = load_backbone(settings, settings.seed)
    partition = BackbonePartition(backbone, resolve_trunk(settings, backbone, "cpu"))
    network = _create_network(partition, model)
    network.load_weights(run_logging.read_weights(run, partition))
    ensemble_weights = torch.ones(1, sum(model.decoder.output_widths))
    return WholeNetwork([partition], [network], ensemble_weights, model.decoder, model.intensity)


def _create_network(partition: BackbonePartition, model: LoadedModel) -> Network:
    with use_global_seed(
        0, torch.device("cpu")
    ):  # New layers would otherwise draw from the caller's generator.
        return Network(partition.create_tail(), model.decoder.output_widths)


def _find_backbone_file(model: LoadedModel) -> Path:
    with suppress(MtlError):
        path = read_settings(_open_model_run(model).get_study_run(), TrainSettings).backbone_file
        if path and path.is_file():
            return path
    raise MtlError(
        "This model's backbone was loaded from a file that can't be found. "
        "Pass it, as in mtl_core.load_network(model_uri, backbone_file='weights.safetensors')."
    )


def _open_model_run(model: LoadedModel) -> Run:
    store.prepare_store(must_exist=True, read_only=True)
    return Run.open(model.run_id)
