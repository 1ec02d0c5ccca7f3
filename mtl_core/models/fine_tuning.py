"""Depths `partial` and `full`: fine-tuning the backbone's stages on pixels."""

import copy
from typing import Self

from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.models.backbones import Backbone
from mtl_core.models.layers import NormalizeImages
from mtl_core.settings.resolved import TrunkSpec


class PixelTrunk(nn.Module):
    """A trunk that only normalizes images, since nothing after the augmentation can be cached."""

    output_names = ("pixels",)
    tail_input_names = ("pixels",)
    grid = (0, 0)

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        super().__init__()
        self.normalise = NormalizeImages(backbone)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.normalise(images),)


class FineTuningTail(nn.Module):
    """A copy of the backbone in which the last `spec.blocks` stages train, or all layers if that is 0."""

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(backbone.module).requires_grad_(True)
        self.widths = (backbone.width,)
        if spec.blocks:
            for layer in _list_frozen_layers(self.backbone, spec):
                for parameter in layer.parameters(recurse=False):
                    parameter.requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Frozen layers stay in evaluation mode, so their batch norm statistics are fixed."""
        super().train(mode)
        for layer in self.backbone.modules():
            parameters = list(layer.parameters())
            if parameters and not any(parameter.requires_grad for parameter in parameters):
                layer.eval()
        return self

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.backbone(pixels)
        return features


def list_stages(module: nn.Module) -> list[str]:
    """Return the paths of a ViT's blocks, or of the last layer of each stage of a convolutional network."""
    if feature_info := getattr(module, "feature_info", None):
        return [stage["module"] for stage in feature_info]
    body, prefix = (
        (module.get_submodule("features"), "features.") if hasattr(module, "features") else (module, "")
    )
    return [prefix + path for path, layer in body.named_children() if list(layer.parameters())]


def _list_frozen_layers(module: nn.Module, spec: TrunkSpec) -> list[nn.Module]:
    stage_paths = list_stages(module)
    frozen_count = len(stage_paths) - spec.blocks
    last_frozen_path = stage_paths[frozen_count - 1]
    layers = list(module.modules())
    layers_by_path = dict(module.named_modules(remove_duplicate=False))
    if (last_frozen_stage := layers_by_path.get(last_frozen_path)) is not None:
        return layers[: layers.index(list(last_frozen_stage.modules())[-1]) + 1]

    # timm's feature_info has wrong paths for some networks. Their stages are the items of one container, or
    # of several parallel ones.
    containers = {
        path: layer
        for path, layer in layers_by_path.items()
        if isinstance(layer, nn.ModuleList | nn.Sequential) and len(layer) == len(stage_paths)
    }
    if not containers or not last_frozen_path.endswith(f".{frozen_count - 1}"):
        raise MtlError(
            f"blocks is {spec.blocks}, but {spec.backbone} has no layer {last_frozen_path} to freeze up to. "
            "Lower --blocks, or pass --depth full."
        )
    min_nesting = min(path.count(".") for path in containers)
    outermost = [container for path, container in containers.items() if path.count(".") == min_nesting]
    frozen_stages = [stage for container in outermost for stage in list(container)[:frozen_count]]
    stem_layers = layers[: layers.index(outermost[0])]
    return stem_layers + [layer for stage in frozen_stages for layer in stage.modules()]
