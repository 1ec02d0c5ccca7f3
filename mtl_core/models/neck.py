"""Depth `neck`: one trainable shared layer on any backbone's pooled features."""

from torch import Tensor, nn

from mtl_core.models.backbones import Backbone
from mtl_core.models.layers import NormalizeImages, Standardize
from mtl_core.settings.resolved import TrunkSpec


class PooledTrunk(nn.Module):
    """The entire frozen backbone, with its pooled embedding as the only output."""

    output_names = ("embedding",)
    tail_input_names = ("embedding",)
    grid = (0, 0)

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        super().__init__()
        self.normalise = NormalizeImages(backbone)
        self.backbone = backbone.module

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.backbone(self.normalise(images)),)


class NeckTail(nn.Sequential):
    """A linear layer. The `nonlinear` neck standardizes its input and applies GELU to its output."""

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        linear = nn.Linear(backbone.width, spec.neck_width)
        layers = [Standardize(backbone.width), linear, nn.GELU()] if spec.neck == "nonlinear" else [linear]
        super().__init__(*layers)
        self.widths = (spec.neck_width,)
