"""The settings of a study that no single trial has."""

from typing import Literal

from pydantic import Field

from mtl_core.settings.extensions import OptionalExtension
from mtl_core.settings.types import SearchRanges, SettingsGroup


class SearchSettings(SettingsGroup):
    preset: Literal["default", "best"] | None = Field(
        None, description="With best, the study also selects the backbone and the image size."
    )
    trials: int = Field(
        30, ge=1, le=100_000, description="How many trials the study has, unless it is a grid."
    )
    search: SearchRanges = Field(
        {}, description="Ranges: {lr: {low: 0.0001, high: 0.01, log: true}, batch_size: [32, 64]}."
    )
    sampler: OptionalExtension = Field(
        "tpe",
        validate_default=True,
        description="One of tpe, random and grid, or an Optuna sampler, as optuna.samplers:GPSampler.",
    )
    repeats: int = Field(1, ge=1, le=100, description="The seeds on which each combination of a grid trains.")
    objectives: Literal["mean", "tasks"] = Field(
        "mean", description="Search the tasks' mean score, or each task's score as an objective of its own."
    )
    blend: bool = Field(True, description="Make the model a blend of several trials, not the best one alone.")
    prune: bool = Field(True, description="Stop trials that fall behind.")
    pruner: OptionalExtension = Field(
        None, description="An Optuna pruner in place of the default, as optuna.pruners:MedianPruner."
    )
    timeout: float | None = Field(None, gt=0, description="End the search after this many seconds.")
    sample: int | None = Field(
        None,
        ge=10,
        description="Search on this many training rows, then train on all. "
        "By default 4,000, if a search of the starts has over 8,000.",
    )
    workers: int | None = Field(
        None,
        ge=1,
        le=256,
        description="Processes that run trials. By default this one, or one for each Ray node.",
    )
    ray: str | None = Field(None, description="The address of a Ray cluster to run on.")
