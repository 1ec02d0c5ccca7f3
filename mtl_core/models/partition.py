"""The partition of a backbone into a frozen trunk and a trainable tail."""

import hashlib
import json
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from mtl_core.errors import MtlError
from mtl_core.inference.images import PREPROCESSING_VERSION
from mtl_core.models.backbones import Backbone
from mtl_core.models.depths import DEPTHS, Tail, is_setting_applicable
from mtl_core.models.fine_tuning import list_stages
from mtl_core.settings.resolved import TrunkSpec

# Increment when a trunk's outputs or a tail's graph change, to invalidate the cache.
TRUNK_VERSION = 4


class BackbonePartition:
    """A backbone's frozen trunk, and the factory for tails that read it.

    The trunk maps uint8 (B, height, width, 3) images to a tuple of named outputs. The tail is the trainable
    part that all tasks share, and reads the subset `feature_names` of those outputs.
    """

    def __init__(self, backbone: Backbone, spec: TrunkSpec) -> None:
        self.spec = spec
        self.depth = DEPTHS[spec.depth]
        self.is_int8 = spec.trunk_precision == "int8"  # applies to the exported trunk only, not to `trunk`
        if self.is_int8 and not is_setting_applicable("trunk_precision", spec.depth):
            raise MtlError(
                f"trunk_precision int8 requires depth token, but depth is {spec.depth}. "
                "Pass --trunk-precision fp32."
            )
        if spec.blocks >= (stage_count := len(list_stages(backbone.module))):
            raise MtlError(
                f"blocks is {spec.blocks}; expected at most {stage_count - 1}, since {backbone.name} has "
                f"{stage_count} and the first stays frozen. Lower --blocks, or pass --depth full."
            )
        if not spec.normalise:
            backbone = replace(backbone, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))
        self.backbone = backbone
        self.trunk = self.depth.create_trunk(backbone, spec).eval()
        self.feature_names: tuple[str, ...] = self.trunk.tail_input_names

    def create_tail(self) -> Tail:
        """Create an untrained tail, which maps the features to (B, sum of its branches' widths)."""
        return self.depth.create_tail(self.backbone, self.spec)

    @cached_property
    def cache_key(self) -> str:
        """A hash of everything that affects the trunk's outputs. Partitions with one key share a cache."""
        identity = [
            TRUNK_VERSION,
            PREPROCESSING_VERSION,
            self.backbone.name,
            self.backbone.digest,
            self.backbone.mean,
            self.backbone.std,
            self.spec.image_size,
            self.is_int8,
            self.trunk.output_names,
        ]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:20]

    @cached_property
    def example_image(self) -> Tensor:
        """A batch of one black image."""
        return torch.zeros(1, *self.spec.image_size, 3, dtype=torch.uint8)

    @cached_property
    def example_outputs(self) -> dict[str, Tensor]:
        """The trunk's outputs for `example_image`, which give their shapes and dtypes."""
        return dict(zip(self.trunk.output_names, self.trunk(self.example_image), strict=True))

    @property
    def example_features(self) -> list[Tensor]:
        """The tail's inputs for `example_image`."""
        return [self.example_outputs[name].contiguous() for name in self.feature_names]
