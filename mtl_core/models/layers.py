"""Parameter-free layers that trunks and tails share. Buffer names are checkpoint and ONNX keys."""

import torch
from torch import Tensor, nn

from mtl_core.models.backbones import Backbone


class NormalizeImages(nn.Module):
    """Converts uint8 (B, height, width, 3) to float (B, 3, height, width), with the backbone's statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(backbone.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images.permute(0, 3, 1, 2).float() - self.mean) / self.std


class Standardize(nn.Module):
    """Scales each feature to zero mean and about unit variance over the training images."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def fit(self, features: Tensor) -> None:
        """Estimate the statistics from (rows, width) features."""
        std, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        # The offset bounds the gain of a feature that is nearly constant in training, but not on new images.
        self.std.copy_(std + 0.1 * std.mean() + 1e-12)

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


class Dropout(nn.Module):
    """Dropout that samples from an assigned `generator`, so that concurrent trials share no random state."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.generator: torch.Generator | None = None

    def forward(self, features: Tensor) -> Tensor:
        if not self.training:
            return features
        samples = torch.rand(features.shape, generator=self.generator, device=features.device)
        return features * (samples >= self.probability) / (1 - self.probability)
