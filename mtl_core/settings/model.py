"""The settings of the network's architecture and initial weights."""

from typing import Any, Literal

from pydantic import Field

from mtl_core.settings.types import ImageSize, LocalPath, SettingsGroup

DepthName = Literal["token", "neck", "partial", "full"]
DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
LARGER_BACKBONE = "vit_base_patch14_dinov2.lvd142m"


class ModelSettings(SettingsGroup):
    filled_in: dict[str, Any] = Field({}, description="What an earlier run filled in. Only files hold it.")
    backbone: str = Field(DEFAULT_BACKBONE, description="A timm or torchvision model name.")
    backbone_file: LocalPath | None = Field(
        None, description="The backbone's weights, in place of a download."
    )
    pretrained: bool = Field(True, description="Start from the backbone's weights, not from random ones.")
    depth: DepthName | None = Field(
        None, description="What trains. By default token for plain ViTs, else neck."
    )
    blocks: int | None = Field(
        None, ge=1, description="Blocks or stages that train. By default 2 for token, a third for partial."
    )
    tail_start: int | None = Field(
        None,
        ge=1,
        description="The block, from 0, at which a token tail begins. By default a study searches it.",
    )
    rank: int | None = Field(
        None,
        ge=0,
        le=256,
        description="A token tail's update rank; 0 trains whole matrices. By default 32 for trials, else 0.",
    )
    patch_precision: Literal["int8", "fp16"] | None = Field(
        None, description="How a token tail's patches are cached and served. By default int8."
    )
    trunk_precision: Literal["int8", "fp32"] | None = Field(
        None, description="The trunk's arithmetic. By default int8 for the default model on a CPU, else fp32."
    )
    image_size: ImageSize = Field(224, description="What images are resized to: a side, or height x width.")
    normalise: bool = Field(True, description="Apply the backbone's own mean and deviation to the pixels.")
    neck: Literal["nonlinear", "linear"] = Field("nonlinear", description="The shared layer of depth neck.")
    neck_width: int = Field(512, ge=1, le=16384, description="The width of that layer.")
