"""The registry of depths: how each builds its trunk and tail, and its default hyperparameters."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from mtl_core.models.backbones import Backbone
from mtl_core.models.fine_tuning import FineTuningTail, PixelTrunk
from mtl_core.models.neck import NeckTail, PooledTrunk
from mtl_core.models.token_tail import TokenTail, TokenTrunk
from mtl_core.settings.resolved import TrunkSpec

type Trunk = TokenTrunk | PooledTrunk | PixelTrunk
type Tail = TokenTail | NeckTail | FineTuningTail
type LearningRates = tuple[float, float]  # for AdamW: the tail's, and the heads'

_TYPICAL_WEIGHT_RMS = 0.035
_MAX_LEARNING_RATE_SCALE = 5


@dataclass(frozen=True, kw_only=True)
class Depth:
    """How much of a backbone trains, and the defaults that follow from that."""

    create_trunk: Callable[[Backbone, TrunkSpec], Trunk]
    create_tail: Callable[[Backbone, TrunkSpec], Tail]
    is_cached: bool  # whether trials train on cached features instead of pixels
    specific_settings: tuple[str, ...]  # settings that apply to this depth, but not to every depth
    get_default_blocks: Callable[[int], int] = lambda stage_count: 0
    learning_rates: LearningRates
    transformer_learning_rates: LearningRates  # Transformers forget their pretraining at the higher rates.
    lr_search_factor: int  # A study searches from lr / factor to lr * factor; wider where trials are cheap.
    epochs: int = 8
    label_smoothing: float = 0.1
    augmentation: str = "none"
    adam_beta2: float = 0.999

    def get_learning_rates(self, backbone: nn.Module) -> LearningRates:
        """Return the default learning rates of the tail and the heads for a pretrained backbone."""
        if any("Attention" in type(layer).__name__ for layer in backbone.modules()):
            return self.transformer_learning_rates
        if self.is_cached:
            return self.learning_rates
        scale = _estimate_learning_rate_scale(backbone)
        tail_rate, head_rate = self.learning_rates
        return scale * tail_rate, scale * head_rate


DEPTHS = {
    "token": Depth(
        create_trunk=TokenTrunk,
        create_tail=TokenTail,
        is_cached=True,
        specific_settings=("blocks", "tail_start", "rank", "trunk_precision", "patch_precision"),
        get_default_blocks=lambda stage_count: min(2, stage_count - 1),
        learning_rates=(1.2e-3, 2.4e-3),
        transformer_learning_rates=(1.2e-3, 2.4e-3),
        lr_search_factor=4,
        epochs=12,
        label_smoothing=0.25,
        adam_beta2=0.95,  # With few steps and 0.999, the large early gradients would damp every update.
    ),
    "neck": Depth(
        create_trunk=PooledTrunk,
        create_tail=NeckTail,
        is_cached=True,
        specific_settings=("neck", "neck_width"),
        learning_rates=(1e-3, 1e-3),
        transformer_learning_rates=(1e-3, 1e-3),
        lr_search_factor=4,
    ),
    "partial": Depth(
        create_trunk=PixelTrunk,
        create_tail=FineTuningTail,
        is_cached=False,
        specific_settings=("blocks",),
        get_default_blocks=lambda stage_count: max(stage_count // 3, 1),
        learning_rates=(5e-4, 1e-3),
        transformer_learning_rates=(1e-4, 1e-3),
        lr_search_factor=3,
        augmentation="crop",
    ),
    "full": Depth(
        create_trunk=PixelTrunk,
        create_tail=FineTuningTail,
        is_cached=False,
        specific_settings=(),
        learning_rates=(2e-4, 1e-3),
        transformer_learning_rates=(2e-5, 1e-3),
        lr_search_factor=3,
        augmentation="crop",
    ),
}


def is_setting_applicable(setting: str, depth: str) -> bool:
    """Return whether a setting has an effect at a depth. One that no depth lists applies to all."""
    return setting in DEPTHS[depth].specific_settings or all(
        setting not in other_depth.specific_settings for other_depth in DEPTHS.values()
    )


def _estimate_learning_rate_scale(backbone: nn.Module) -> int:
    """Return the median RMS of the convolution weights relative to the typical one, or 1 without batch norm.

    Batch norm makes a convolution scale-invariant, so larger weights need proportionally larger steps.
    """
    layers = list(backbone.modules())
    weight_rms = [
        float(layer.weight.square().mean().sqrt()) for layer in layers if isinstance(layer, nn.Conv2d)
    ]
    if not weight_rms or not any(isinstance(layer, nn.BatchNorm2d) for layer in layers):
        return 1
    return min(max(round(statistics.median(weight_rms) / _TYPICAL_WEIGHT_RMS), 1), _MAX_LEARNING_RATE_SCALE)
