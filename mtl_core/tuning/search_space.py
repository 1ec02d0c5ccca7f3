"""What a study varies, and how Optuna's parameters become a trial's settings."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, get_args

import optuna

from mtl_core.errors import MtlError
from mtl_core.models.depths import DEPTHS, is_setting_applicable
from mtl_core.settings.commands import SEARCHABLE_SETTINGS, TuneSettings
from mtl_core.settings.loading import replace_settings, suggest_closest_match
from mtl_core.settings.resolved import ResolvedSettings, SearchConfig
from mtl_core.settings.types import SearchRange
from mtl_core.statistics.factors import WEIGHT_PREFIX
from mtl_core.training.trainer import OPTIMIZER_SETTINGS
from mtl_core.tuning.weight_dimensions import divide_remaining_weight, validate_weight_dimensions

# Each task draws an unnormalized loss weight from this range. The search treats every task alike, and
# can't starve one: with two tasks, the normalized weights stay between 1/11 and 10/11.
_LOSS_WEIGHT_RANGE = SearchRange(low=0.1, high=1.0, log=True)
_MAX_TAIL_START = 100
_IMAGE_SIZE_STRIDE = 32  # Most backbones accept any multiple of this.

type Dimension = SearchRange | list[Any]


@dataclass(frozen=True)
class ReferenceTrial:
    """A trial that is enqueued at the start of a study, and never pruned."""

    params: dict[str, Any]
    user_attrs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SearchSpace:
    settings: ResolvedSettings  # of the study
    search: SearchConfig
    dimensions: Mapping[str, Dimension]  # besides the loss weights
    weight_dimensions: Mapping[str, Dimension]  # the user's, by task: its fraction of the total weight

    @classmethod
    def from_settings(cls, settings: ResolvedSettings) -> Self:
        """Build the default dimensions, overridden by the user's. A value that is no valid setting raises."""
        search, config = settings.search, settings.config
        assert search is not None, "Only a study has a search space."
        factor = DEPTHS[config.trunk.depth].lr_search_factor
        dimensions: dict[str, Dimension] = {}
        if not search.is_grid:
            dimensions["lr"] = SearchRange(low=config.lr / factor, high=config.lr * factor, log=True)
        if len(search.tail_starts) > 1:
            dimensions["tail_start"] = list(search.tail_starts)
        dimensions |= {
            key: _validate_dimension(settings, key, dimension)
            for key, dimension in search.ranges.items()
            if not key.startswith(WEIGHT_PREFIX)
        }
        weight_dimensions = validate_weight_dimensions(search.ranges, list(config.loss_weights))
        space = cls(settings, search, dimensions, weight_dimensions)
        for key, values in space.all_dimensions.items():
            if search.is_grid and len(set(list_extremes(values))) < len(list_extremes(search.ranges[key])):
                raise MtlError(
                    f"search lists a value of {key} twice: {search.ranges[key]}. Use --repeats instead."
                )
        return space

    @property
    def all_dimensions(self) -> dict[str, Dimension]:
        """The dimensions by their keys in `search`, those of the loss weights included."""
        weights = {WEIGHT_PREFIX + task: dimension for task, dimension in self.weight_dimensions.items()}
        return {**self.dimensions, **weights}

    @cached_property
    def grid_blocks(self) -> list[list[ReferenceTrial]]:
        """A grid's trials after trial 0, seed by seed. Those of one block differ only in their optimizers."""
        values = {key: list_extremes(dimension) for key, dimension in self.all_dimensions.items()}
        inner_keys = [key for key in values if key in OPTIMIZER_SETTINGS or key.startswith(WEIGHT_PREFIX)]
        outer_keys = [key for key in values if key not in inner_keys]

        def list_combinations(keys: list[str]) -> list[dict[str, Any]]:
            products = itertools.product(*(values[key] for key in keys))
            return [dict(zip(keys, product, strict=True)) for product in products]

        return [
            [ReferenceTrial(outer | inner, {"repeat": repeat}) for inner in list_combinations(inner_keys)]
            for repeat in range(self.search.repeat_count)
            for outer in list_combinations(outer_keys)
        ]

    @property
    def baseline_params(self) -> dict[str, Any]:
        """The study's own settings, each clipped to its dimension."""
        values = self.settings.get_effective_values()
        return {key: _clip_to_dimension(values[key], dimension) for key, dimension in self.dimensions.items()}

    @property
    def tail_starts(self) -> list[int]:
        """The searched tail starts, trial 0's first. Empty if the start isn't searched."""
        starts = self.dimensions.get("tail_start")
        return (
            list(dict.fromkeys([self.baseline_params["tail_start"], *starts]))
            if isinstance(starts, list)
            else []
        )

    def list_reference_trials(self) -> list[ReferenceTrial]:
        """Return trials with equal weights, with the user's weights, and at each other tail start.

        Without the last, the sampler would converge on one start, and leave no diversity for the ensemble.
        A grid has the first, and then its combinations.
        """
        weights, middle = (
            self.settings.config.loss_weights,
            (_LOSS_WEIGHT_RANGE.low * _LOSS_WEIGHT_RANGE.high) ** 0.5,
        )
        equal = self.baseline_params | {_format_weight_key(index): middle for index in range(len(weights))}
        # Equal weights may lie outside the user's dimensions, so they aren't drawn from those.
        is_drawn = not (self.weight_dimensions or self.search.is_grid)
        attributes = {} if is_drawn else {"weights": dict.fromkeys(weights, 1 / len(weights))}
        trials = [ReferenceTrial(equal, attributes)]
        if self.search.is_grid:
            return [*trials, *itertools.chain.from_iterable(self.grid_blocks)]
        if len(set(weights.values())) > 1:
            trials.append(ReferenceTrial(self.baseline_params, {"weights": weights}))
        return trials + [
            ReferenceTrial(equal | {"tail_start": start}, attributes) for start in self.tail_starts[1:]
        ]

    def suggest_overrides(self, trial: optuna.Trial) -> dict[str, Any]:
        """Return the settings in which `trial` differs from the study."""
        config = self.settings.config
        overrides = {key: _suggest_value(trial, key, dimension) for key, dimension in self.dimensions.items()}
        if isinstance(sizes := self.dimensions.get("image_size"), SearchRange):
            overrides["image_size"] = _round_image_size(
                overrides["image_size"], sizes, self.settings.provided.image_size
            )
        if "weights" in trial.user_attrs:
            return overrides | {"weights": trial.user_attrs["weights"]}
        fractions = {
            task: _suggest_value(trial, WEIGHT_PREFIX + task, dimension)
            for task, dimension in self.weight_dimensions.items()
        }
        weights = (
            dict(config.loss_weights) if self.search.is_grid else dict.fromkeys(config.loss_weights, 1.0)
        )
        is_fixed = overrides.get("weighting", config.weighting) == "fixed"
        if len(weights) - len(fractions) > 1 and is_fixed and not self.search.is_grid:
            weights |= {
                task: _suggest_value(trial, _format_weight_key(index), _LOSS_WEIGHT_RANGE)
                for index, task in enumerate(weights)
                if task not in fractions
            }
        return overrides | {"weights": divide_remaining_weight(fractions, weights)}


def _format_weight_key(task_index: int) -> str:
    return f"share {task_index}"  # Stored studies have this name.


def _validate_dimension(settings: ResolvedSettings, key: str, dimension: Dimension) -> Dimension:
    depth = settings.config.trunk.depth
    if key not in SEARCHABLE_SETTINGS:
        keys = [*SEARCHABLE_SETTINGS, *(WEIGHT_PREFIX + task for task in settings.config.loss_weights)]
        raise MtlError(f"search can't vary {key!r}. {suggest_closest_match(key, keys)}")
    if not is_setting_applicable(key, depth):
        raise MtlError(f"search can't vary {key}: it has no effect at depth {depth}.")
    if key == "tail_start" and isinstance(dimension, SearchRange):
        dimension = list(range(int(dimension.low), min(int(dimension.high), _MAX_TAIL_START) + 1))
    values = [
        getattr(replace_settings(settings.provided, **{key: value}), key)
        for value in list_extremes(dimension)
    ]
    if isinstance(dimension, list):
        return list(dict.fromkeys(values))
    if isinstance(values[0], bool):
        raise MtlError(f"search can't give {key} a range. List its values, as in [true, false].")
    return dimension


def list_extremes(dimension: Dimension) -> list[Any]:
    """Return the bounds of a range, or every value of a list."""
    return dimension if isinstance(dimension, list) else [dimension.low, dimension.high]


def _suggest_value(trial: optuna.Trial, key: str, dimension: Dimension) -> Any:
    if isinstance(dimension, list):
        return trial.suggest_categorical(key, dimension)
    setting = TuneSettings.model_fields.get(key)
    if setting is not None and int in (setting.annotation, *get_args(setting.annotation)):
        return trial.suggest_int(key, int(dimension.low), int(dimension.high), log=dimension.log)
    return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)


def _clip_to_dimension(value: Any, dimension: Dimension) -> Any:
    if isinstance(dimension, list):
        return value if value in dimension else dimension[0]
    return min(max(value, dimension.low), dimension.high) if isinstance(value, int | float) else dimension.low


def _round_image_size(size: int, sizes: SearchRange, study_size: int | str) -> int:
    """Round to a bound of `sizes` or to one size between them, since each needs its own feature extraction.

    The size between them is the study's own, if it lies there.
    """
    low, high = int(sizes.low), int(sizes.high)
    middle = round((low + high) / 2 / _IMAGE_SIZE_STRIDE) * _IMAGE_SIZE_STRIDE
    interior = [option for option in (study_size, middle) if isinstance(option, int) and low < option < high]
    return min([low, *interior[:1], high], key=lambda option: abs(option - size))
