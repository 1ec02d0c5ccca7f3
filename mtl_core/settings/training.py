"""The settings of the trainer: losses, optimizer, schedule and validation score."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from mtl_core.settings.extensions import Extensions, ExtensionSettings
from mtl_core.settings.types import Device, WeightsByTask

BUILT_IN_SCORES = ("accuracy", "balanced_accuracy", "macro_f1")

WeightingName = Literal[
    "fixed",
    "uncertainty",
    "upgrad",
    "pcgrad",
    "cagrad",
    "mgda",
    "dualproj",
    "aligned_mtl",
    "imtl_g",
    "config",
    "graddrop",
    "fairgrad",
    "gradvac",
    "nash_mtl",
]


class TrainingSettings(ExtensionSettings):
    views: int | None = Field(
        None,
        ge=1,
        le=100,
        description="Cached views of each training image from the transform. By default 3.",
    )
    callbacks: Extensions = Field(
        (),
        description="Code to call before and after training and after each epoch, as my_module:MyCallback.",
    )
    weights: WeightsByTask = Field(
        {}, description="The tasks' loss weights, as a=0.1,b=0.9. By default equal."
    )
    importance: WeightsByTask = Field(
        {}, description="How much tasks count in ranking, blending and promotion, as a=3. By default 1 each."
    )
    weighting: WeightingName = Field(
        "fixed", description="How the tasks' losses are combined. From upgrad on, it needs TorchJD."
    )
    lr: float | None = Field(None, gt=0, description="The tail's learning rate. By default set by the depth.")
    head_lr_factor: float | None = Field(
        None,
        gt=0,
        description="The heads' rate as a multiple of the tail's. By default set by the depth.",
    )
    epochs: int | None = Field(
        None,
        ge=1,
        le=10_000,
        description="Passes over the data. By default 12 for token, else 8; more on a small set.",
    )
    batch_size: int | None = Field(
        None, ge=2, description="Images in a step. By default 64, or fewer on a small set."
    )
    optimizer: Literal["adamw", "sgd"] = Field("adamw", description="The optimiser.")
    momentum: float = Field(0.9, ge=0, lt=1, description="SGD's momentum, or AdamW's first beta.")
    weight_decay: float | None = Field(
        None, ge=0, description="The pull on weights towards 0. By default 0.05 for adamw and 0 for sgd."
    )
    schedule: Literal["one_cycle", "step", "constant"] = Field("one_cycle", description="How the rate moves.")
    step_epochs: int = Field(7, ge=1, description="The step schedule divides the rate by ten this often.")
    label_smoothing: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="The share of a target spread over all labels. By default set by the depth.",
    )
    balance: bool | None = Field(
        None,
        description="Weigh rows so that rare labels count. By default where one label has 90% of a task.",
    )
    augmentation: Literal["none", "flip", "crop", "crop_flip"] | None = Field(
        None,
        description="Random flips, crops, or both. By default crop for labels at depths partial and full.",
    )
    score: str | None = Field(
        None,
        description="What ranks epochs and trials: a name from metrics, or for single labels accuracy, "
        "balanced_accuracy or macro_f1. By default accuracy, balanced where one label has 90% of a task.",
    )
    precision: Literal["auto", "fp32"] = Field(
        "auto", description="With auto, training uses bfloat16 where the hardware has it."
    )
    device: Device = "auto"

    @field_validator("score", mode="before")
    @classmethod
    def _resolve_score_name(cls, score: Any, info: ValidationInfo) -> Any:
        """Return the name of a built-in score, or of the metric that has this name, path or object."""
        if score is None or score in BUILT_IN_SCORES:
            return score
        metrics = info.data.get("metrics", ())
        for metric in metrics:
            if score in (metric.name, metric.record.path, metric.target):
                return metric.name
        names = ", ".join([*BUILT_IN_SCORES, *(metric.name for metric in metrics)])
        raise ValueError(f"expected one of {names}. To rank by another metric, also pass it in metrics")
