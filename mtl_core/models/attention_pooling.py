"""The token tail's second branch: attention pooling of color histograms.

The class token retains little color and texture, since backbones are trained to be invariant to them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtl_core.models.layers import Dropout, Standardize

_BINS_PER_AXIS = 5
COLOR_BIN_COUNT = _BINS_PER_AXIS**3
_SAMPLES_PER_PATCH_EDGE = 4

_QUERY_COUNT = 8
_HIDDEN_WIDTH = 512
# A histogram's square root has norm 1, while each standardized feature has a magnitude of about 1.
_HISTOGRAM_SCALE = 25


class AttentionPooling(nn.Module):
    """Pools the patches' color histograms with learned queries over late patches, which locate the subject.

    The pooled histograms and the mean-pooled trunk features then share one hidden layer. Submodule and
    parameter names are checkpoint and ONNX keys.
    """

    def __init__(self, patch_width: int, pooled_width: int, hidden_width: int = _HIDDEN_WIDTH) -> None:
        super().__init__()
        self.queries = nn.Parameter(0.3 * torch.randn(_QUERY_COUNT, patch_width))
        self.standardise = Standardize(pooled_width)
        self.dropout = Dropout(0.3)
        combined_width = pooled_width + _QUERY_COUNT * COLOR_BIN_COUNT
        self.hidden = nn.Sequential(nn.Linear(combined_width, hidden_width), nn.GELU())
        self.width = combined_width + hidden_width

    def forward(self, patches: Tensor, scales: Tensor | None, histograms: Tensor, pooled: Tensor) -> Tensor:
        """Return (B, width) features.

        `patches` is (B, N, patch_width), with quantization `scales` of (B, patch_width). `histograms` is
        (B, N, COLOR_BIN_COUNT), and `pooled` is (B, pooled_width).
        """
        combined = self._pool(self.queries[None], patches, scales, histograms, pooled)[0]
        return torch.cat([combined, self.hidden(combined)], dim=1)

    @staticmethod
    def run_stacked(poolings: Sequence[AttentionPooling], *inputs: Any) -> Tensor:
        """Return the (T, B, width) features of T copies of one module. They share one dropout mask."""
        combined = poolings[0]._pool(torch.stack([pooling.queries for pooling in poolings]), *inputs)
        weight, bias = (
            torch.stack([pooling.hidden[0].get_parameter(name) for pooling in poolings])
            for name in ("weight", "bias")
        )
        hidden = poolings[0].hidden[1](torch.baddbmm(bias[:, :, None], weight, combined.mT).mT)
        return torch.cat([combined, hidden], dim=2)

    def _pool(
        self, queries: Tensor, patches: Tensor, scales: Tensor | None, histograms: Tensor, pooled: Tensor
    ) -> Tensor:
        """Return the hidden layer's (T, B, width) input for each of T sets of `queries`."""
        scaled = (
            queries.flatten(0, 1) / 10 if scales is None else queries.flatten(0, 1) / 10 * scales[:, None]
        )
        pooled_histograms = (scaled @ patches.transpose(1, 2)).softmax(dim=2) @ histograms
        by_trial = pooled_histograms.reshape(-1, queries.shape[0], _QUERY_COUNT * COLOR_BIN_COUNT).transpose(
            0, 1
        )
        color_features = _HISTOGRAM_SCALE / 2 * (by_trial.float() + 1e-4).sqrt()
        standardized = self.dropout(self.standardise(pooled)) / 2
        return torch.cat([standardized.expand(queries.shape[0], -1, -1), color_features], dim=2)


def compute_color_histograms(images: Tensor, grid: tuple[int, int]) -> Tensor:
    """Compute each patch's color histogram, normalized to sum to 1.

    `images` is uint8 (B, height, width, 3). The result is (B, patches, COLOR_BIN_COUNT), in row-major order.
    """
    pixels = images.permute(0, 3, 1, 2).float() / 255
    sample_size = [patch_count * _SAMPLES_PER_PATCH_EDGE for patch_count in grid]
    red, green, blue = F.interpolate(pixels, sample_size, mode="bilinear").unbind(1)
    lightness = _assign_soft_bins((red + green + blue) * 2 / 3 - 1)
    # tanh makes the opponent axes finest near gray, where beige, cream and silver are close together.
    red_green, yellow_blue = (
        _assign_soft_bins((4 * axis).tanh()) for axis in (red - green, (red + green) / 2 - blue)
    )
    joint = lightness[:, :, None, None] * red_green[:, None, :, None] * yellow_blue[:, None, None]
    return F.avg_pool2d(joint.flatten(1, 3), _SAMPLES_PER_PATCH_EDGE).flatten(2).transpose(1, 2)


def _assign_soft_bins(values: Tensor) -> Tensor:
    """Split (B, H, W) values in [-1, 1] linearly between their two nearest bins, giving (B, bins, H, W)."""
    positions = (values[:, None] + 1) * (_BINS_PER_AXIS - 1) / 2
    return (1 - (positions - torch.arange(_BINS_PER_AXIS, device=values.device).view(-1, 1, 1)).abs()).relu()
