"""Frozen, typed configs in which every default is resolved. `training.defaults` builds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError

from mtl_core.errors import MtlError
from mtl_core.extensions.extension import Extension
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import dump_settings_yaml, replace_settings
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.types import SearchRange, SettingsGroup


@dataclass(frozen=True, kw_only=True)
class TrunkSpec:
    """The partition of a backbone into trunk and tail, and the shape of the tail."""

    backbone: str
    depth: str
    blocks: int  # 0 at a depth where the setting has no effect
    tail_start: int  # 0 likewise
    trunk_precision: str
    patch_precision: str
    image_size: tuple[int, int]  # height, width
    normalise: bool
    neck: str
    neck_width: int

    def to_dict(self) -> dict[str, Any]:
        return {
            "backbone": self.backbone,
            "depth": self.depth,
            "blocks": self.blocks,
            "tail_start": self.tail_start,
            "trunk_precision": self.trunk_precision,
            "patch_precision": self.patch_precision,
            "image_size": list(self.image_size),
            "normalise": self.normalise,
            "neck": self.neck,
            "neck_width": self.neck_width,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            backbone=values["backbone"],
            depth=values["depth"],
            blocks=values["blocks"],
            tail_start=values["tail_start"],
            trunk_precision=values["trunk_precision"],
            patch_precision=values["patch_precision"],
            image_size=tuple(values["image_size"]),
            normalise=values["normalise"],
            neck=values["neck"],
            neck_width=values["neck_width"],
        )


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The hyperparameters of one network."""

    trunk: TrunkSpec
    rank: int  # of a token tail's updates; 0 if its whole matrices train, and at other depths
    loss_weights: Mapping[str, float]  # loss weights by task; they sum to 1
    importance: Mapping[str, float]  # by task; 1 for a task that is absent
    weighting: str
    lr: float
    head_lr_factor: float
    epochs: int
    batch_size: int
    optimizer: str
    momentum: float
    weight_decay: float
    schedule: str
    step_epochs: int
    label_smoothing: float
    balanced_tasks: tuple[str, ...]  # the tasks whose loss is weighted by inverse class frequency
    augmentation: str
    ranking_metrics: Mapping[str, str]  # by task: the metric that ranks it; a built-in only if multiclass
    folds: int  # 1 for a plain validation split
    precision: str
    seed: int  # the setting plus `repeat`. Splits, folds and samples use the setting alone.
    repeat: int = 0
    threads: int | None  # It decides the order of sums, so a trial records it. None uses every core.
    row_count: int  # the training rows for which `batch_size` and `epochs` were resolved
    imbalanced_tasks: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The settings of a study that no single trial has."""

    trial_count: int
    ranges: Mapping[str, SearchRange | list[Any]]  # the user's own search dimensions
    tail_starts: tuple[int, ...]  # searched by default, trial 0's first; empty if the user chose
    sample_size: int | None  # the training rows of a trial, if not all
    prune: bool
    timeout: float | None
    worker_count: int | None
    ray_address: str | None
    sampler: Extension
    pruner: Extension | None
    repeat_count: int  # the seeds on which each combination of a grid trains
    objectives: str

    @property
    def is_grid(self) -> bool:
        return self.sampler.record.path == "grid"


class StoredDefaults(SettingsGroup):
    """The `filled_in` section of a settings file: what an earlier run resolved, and from which inputs.

    The field names are the YAML keys. A field is None where the file doesn't have it.
    """

    model_config = ConfigDict(extra="ignore")

    backbone: str | None = None
    pretrained: bool | None = None
    depth: str | None = None
    blocks: int | None = None
    tail_start: int | None = None
    rank: int | None = None
    patch_precision: str | None = None
    trunk_precision: str | None = None
    optimizer: str | None = None
    rows: int | None = None
    batch_size: int | None = None
    epochs: int | None = None
    lr: float | None = None
    head_lr_factor: float | None = None
    weight_decay: float | None = None
    label_smoothing: float | None = None
    augmentation: str | None = None
    threads: int | None = Field(None, ge=1)
    repeat: int | None = Field(None, ge=0)
    weights: dict[str, float] | None = None
    lopsided: list[str] | None = None
    starts: list[int] | None = None
    sample: int | None = None

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        try:
            return cls.model_validate(settings.filled_in)
        except ValidationError as error:
            detail = error.errors()[0]
            raise MtlError(
                f"{detail['loc'][0]} under filled_in can't be {detail['input']!r}: "
                f"{detail['msg'].lower()}. Correct the value, or remove the key."
            ) from None


@dataclass(frozen=True)
class ResolvedSettings:
    """The settings that the user provided, with the configs that they resolve to."""

    provided: TrainSettings
    config: TrainingConfig
    search: SearchConfig | None = None  # of a study

    @property
    def defaults(self) -> StoredDefaults:
        config, trunk, search = self.config, self.config.trunk, self.search
        return StoredDefaults(
            backbone=self.provided.backbone,
            pretrained=self.provided.pretrained,
            depth=trunk.depth,
            blocks=trunk.blocks,
            tail_start=trunk.tail_start,
            rank=config.rank,
            patch_precision=trunk.patch_precision,
            trunk_precision=trunk.trunk_precision,
            optimizer=config.optimizer,
            rows=config.row_count,
            batch_size=config.batch_size,
            epochs=config.epochs,
            lr=config.lr,
            head_lr_factor=config.head_lr_factor,
            weight_decay=config.weight_decay,
            label_smoothing=config.label_smoothing,
            augmentation=config.augmentation,
            threads=config.threads,
            repeat=config.repeat or None,
            weights=dict(config.loss_weights),
            lopsided=list(config.imbalanced_tasks),
            starts=list(search.tail_starts) if search else None,
            sample=search.sample_size if search else None,
        )

    def get_effective_values(self) -> dict[str, Any]:
        """Return the value of every setting by its public name, whether it was provided or resolved."""
        provided = self.provided.model_dump(mode="json", exclude={"filled_in"})
        if self.search:
            provided["trials"] = self.search.trial_count
        return provided | {"sample": None} | self.defaults.model_dump(exclude_none=True)

    def to_yaml(self) -> str:
        """Return a settings file that repeats the run, even after a default has changed."""
        return dump_settings_yaml(
            replace_settings(self.provided, filled_in=self.defaults.model_dump(exclude_none=True))
        )
