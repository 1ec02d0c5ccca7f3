"""Resolution of the settings that the user omitted, from the backbone, the depth and the data.

A default that an earlier run stored is kept while every input that it depends on is unchanged. A logged
settings file therefore repeats its run, and with another depth it gets that depth's learning rate.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mtl_core.errors import MtlError
from mtl_core.models.backbones import Backbone
from mtl_core.models.depths import DEPTHS, is_setting_applicable
from mtl_core.models.fine_tuning import list_stages
from mtl_core.models.low_rank import supports_low_rank
from mtl_core.models.token_tail import is_plain_vit
from mtl_core.settings.commands import TrainSettings, TuneSettings
from mtl_core.settings.loading import replace_settings, suggest_closest_match
from mtl_core.settings.model import DEFAULT_BACKBONE, ModelSettings
from mtl_core.settings.resolved import SearchConfig, StoredDefaults, TrainingConfig, TrunkSpec
from mtl_core.settings.training import BUILT_IN_SCORES
from mtl_core.settings.types import parse_image_size

_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 64
_MIN_STEPS_PER_EPOCH, _MAX_EPOCH_FACTOR = 12, 4
_TAIL_START_FRACTIONS = (4 / 12, 6 / 12, 8 / 12)  # of a backbone's blocks; the last blocks are searched too
_DEFAULT_SAMPLE_SIZE = 4000
_DEFAULT_RANK = 32
_MAX_GRID_SIZE = 10_000
_RANDOM_INITIALIZATION_LRS, _SGD_LRS = (1e-3, 1e-3), (1e-2, 1e-2)  # of the tail and of the heads


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """The properties of the training rows on which defaults depend."""

    task_names: Sequence[str]
    row_count: int
    imbalanced_tasks: Sequence[str] = ()
    allows_crop: bool = True


class _Resolver:
    """Chooses each value by precedence: the provided one, a stored default that is still valid, ours."""

    def __init__(self, settings: ModelSettings, stored: StoredDefaults, **inputs: object) -> None:
        self._settings, self._stored, self._values = settings, stored, inputs

    def resolve[T](self, key: str, default: T, *, depends_on: Sequence[str]) -> T:
        value: T | None = getattr(self._settings, key)
        if value is None and (stored := getattr(self._stored, key)) not in (None, default):
            inputs = {name: self._values[name] for name in depends_on}
            if _matches_inputs(self._stored, inputs):  # The file may have been edited, so validate.
                value = getattr(replace_settings(self._settings, **{key: stored}), key)
        self._values[key] = value = default if value is None else value
        return value


def resolve_trunk(
    settings: ModelSettings, backbone: Backbone, device: str, stored: StoredDefaults | None = None
) -> TrunkSpec:
    """Resolve the settings that shape the network. `stored` defaults to the settings' `filled_in`."""
    stored = stored or StoredDefaults.from_settings(settings)
    resolve = _Resolver(settings, stored, backbone=backbone.name, pretrained=settings.pretrained).resolve
    cached_depth = "token" if is_plain_vit(backbone.module) else "neck"
    default_depth = cached_depth if settings.pretrained else "full"
    depth = resolve("depth", default_depth, depends_on=["backbone", "pretrained"])
    stage_count, blocks, tail_start, patch_precision = len(list_stages(backbone.module)), 0, 0, "fp16"
    if is_setting_applicable("blocks", depth):
        blocks = resolve(
            "blocks", DEPTHS[depth].get_default_blocks(stage_count), depends_on=["backbone", "depth"]
        )
    if is_setting_applicable("tail_start", depth):
        tail_start = resolve("tail_start", stage_count - blocks, depends_on=["backbone", "depth", "blocks"])
        patch_precision = resolve("patch_precision", "int8", depends_on=["depth"])
    # int8 only where it was measured to cost no accuracy. On a GPU, feature extraction is fast in fp32.
    is_measured = backbone.name == DEFAULT_BACKBONE and settings.pretrained and device == "cpu"
    precision = "int8" if is_measured and is_setting_applicable("trunk_precision", depth) else "fp32"
    return TrunkSpec(
        backbone=backbone.name,
        depth=depth,
        blocks=blocks,
        tail_start=tail_start,
        trunk_precision=resolve("trunk_precision", precision, depends_on=["backbone", "pretrained", "depth"]),
        patch_precision=patch_precision,
        image_size=parse_image_size(settings.image_size),
        normalise=settings.normalise,
        neck=settings.neck,
        neck_width=settings.neck_width,
    )


def resolve_training_config(
    settings: TrainSettings,
    backbone: Backbone,
    device: str,
    data: DataSummary,
    stored: StoredDefaults | None = None,
) -> TrainingConfig:
    """Resolve every setting of one network. `stored` defaults to the settings' `filled_in`."""
    validate_importance(settings.importance, data.task_names)
    _validate_extensions(settings, data.task_names)
    stored = stored or StoredDefaults.from_settings(settings)
    trunk = resolve_trunk(settings, backbone, device, stored)
    depth = DEPTHS[trunk.depth]
    lr_inputs = {
        "backbone": backbone.name,
        "pretrained": settings.pretrained,
        "depth": trunk.depth,
        "optimizer": settings.optimizer,
    }
    resolve = _Resolver(settings, stored, rows=data.row_count, **lr_inputs).resolve

    # A small dataset gets enough steps from smaller batches first, and then from more epochs.
    batch_size = min(max(data.row_count // _MIN_STEPS_PER_EPOCH, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
    batch_size = resolve("batch_size", batch_size, depends_on=["rows"])
    epochs = math.ceil(depth.epochs * _MIN_STEPS_PER_EPOCH / math.ceil(data.row_count / batch_size))
    epochs = min(max(epochs, depth.epochs), _MAX_EPOCH_FACTOR * depth.epochs)

    lr, head_lr = (
        depth.get_learning_rates(backbone.module) if settings.pretrained else _RANDOM_INITIALIZATION_LRS
    )
    if settings.optimizer == "sgd":
        lr, head_lr = _SGD_LRS
    weight_decay = 0.05 if settings.optimizer == "adamw" else 0.0
    augmentation = depth.augmentation if data.allows_crop else "none"
    augmentation = (
        "none" if settings.transform else resolve("augmentation", augmentation, depends_on=["depth"])
    )

    # Accuracy can't rank models on an imbalanced task, so it is used there only if the user asks for it.
    imbalanced = () if settings.score == "accuracy" else data.imbalanced_tasks
    return TrainingConfig(
        trunk=trunk,
        rank=_resolve_rank(settings, backbone, trunk, resolve),
        loss_weights=_normalize_weights(settings.weights, data.task_names),
        importance=settings.importance,
        weighting=settings.weighting,
        lr=resolve("lr", lr, depends_on=list(lr_inputs)),
        head_lr_factor=resolve("head_lr_factor", head_lr / lr, depends_on=list(lr_inputs)),
        epochs=resolve("epochs", epochs, depends_on=["depth", "rows", "batch_size"]),
        batch_size=batch_size,
        optimizer=settings.optimizer,
        momentum=settings.momentum,
        weight_decay=resolve("weight_decay", weight_decay, depends_on=["optimizer"]),
        schedule=settings.schedule,
        step_epochs=settings.step_epochs,
        label_smoothing=resolve("label_smoothing", depth.label_smoothing, depends_on=["depth"]),
        balanced_tasks=tuple({None: imbalanced, True: data.task_names, False: ()}[settings.balance]),
        augmentation=augmentation,
        ranking_metrics={
            task: _resolve_score(settings, task, task in imbalanced) for task in data.task_names
        },
        folds=settings.folds or 1,
        precision=settings.precision,
        seed=(settings.seed + (stored.repeat or 0)) % 2**32,
        repeat=stored.repeat or 0,
        threads=stored.threads if stored.depth == trunk.depth else None,
        row_count=data.row_count,
        imbalanced_tasks=tuple(data.imbalanced_tasks),
    )


def resolve_search_config(
    settings: TuneSettings, backbone: Backbone, trunk: TrunkSpec, row_count: int
) -> SearchConfig:
    """Resolve the settings of a study whose trial 0 has `trunk`, for `row_count` training rows."""
    is_grid = settings.sampler.record.path == "grid"
    if settings.repeats > 1 and not is_grid:
        raise MtlError(f"repeats is {settings.repeats}, but only a grid is repeated. Add --sampler grid.")
    # Pruning goes by the mean score, and so would remove the ends of a Pareto front.
    should_prune = settings.prune and not is_grid and settings.objectives == "mean"
    if settings.pruner and not should_prune:
        raise MtlError(
            f"{settings.pruner} has no effect with --no-prune, --sampler grid or --objectives tasks. Omit it."
        )
    tail_starts = () if is_grid else _resolve_tail_starts(settings, backbone, trunk)
    # Only a search of the tail starts caches more features than its final model needs.
    should_sample = tail_starts and row_count > 2 * _DEFAULT_SAMPLE_SIZE and not settings.folds
    sample_size = settings.sample or (_DEFAULT_SAMPLE_SIZE if should_sample else row_count)
    return SearchConfig(
        trial_count=1 + _count_grid_trials(settings) if is_grid else settings.trials,
        ranges=settings.search,
        tail_starts=tail_starts,
        sample_size=sample_size if sample_size < row_count else None,
        prune=should_prune,
        timeout=settings.timeout,
        worker_count=settings.workers,
        ray_address=settings.ray,
        sampler=settings.sampler,
        pruner=settings.pruner,
        repeat_count=settings.repeats,
        objectives=settings.objectives,
    )


def _count_grid_trials(settings: TuneSettings) -> int:
    trial_count = settings.repeats
    for key, values in settings.search.items():
        if not isinstance(values, list):
            raise MtlError(
                f"search gives {key} a range, and a grid needs a list, such as [{values.low}, {values.high}]."
            )
        trial_count *= len(values)
    if not settings.search and settings.repeats == 1:
        raise MtlError(
            "A grid varies only what search lists. Pass, for example, --search '{lr: [0.001, 0.003]}'."
        )
    if trial_count > _MAX_GRID_SIZE:
        raise MtlError(f"The grid has {trial_count:,} trials; expected at most {_MAX_GRID_SIZE:,}.")
    return trial_count


def _resolve_score(settings: TrainSettings, task_name: str, is_imbalanced: bool) -> str:
    custom_names = [metric.name for metric in settings.metrics if metric.applies_to(task_name)]
    if settings.score and settings.score in (*BUILT_IN_SCORES, *custom_names):
        return settings.score
    return "balanced_accuracy" if is_imbalanced else "accuracy"


def _validate_extensions(settings: TrainSettings, task_names: Sequence[str]) -> None:
    for extension in (*settings.loss, *settings.metrics):
        _validate_task_names(extension.setting, extension.record.tasks, task_names)
    loss_counts = Counter(task for loss in settings.loss for task in loss.record.tasks or ["all tasks"])
    if repeated := [task for task, count in loss_counts.items() if count > 1]:
        raise MtlError(f"loss has {loss_counts[repeated[0]]} values for {repeated[0]}; expected one.")
    if settings.views and not settings.transform:
        raise MtlError(f"views is {settings.views}, but there is no transform to draw them. Add --transform.")
    if settings.transform and settings.augmentation not in (None, "none"):
        raise MtlError(
            f"augmentation can't be {settings.augmentation!r}, as {settings.transform} replaces it. Omit it."
        )


def _resolve_rank(
    settings: TrainSettings, backbone: Backbone, trunk: TrunkSpec, resolve: Callable[..., int]
) -> int:
    if not is_setting_applicable("rank", trunk.depth):
        return 0
    is_supported = supports_low_rank(backbone.module)
    if settings.rank and not is_supported:
        raise MtlError(
            f"rank can't be {settings.rank}: {backbone.name} is no ViT with plain MLPs. Pass --rank 0."
        )
    is_batched = is_supported and isinstance(settings, TuneSettings)  # A lone low-rank tail saves little.
    return resolve("rank", _DEFAULT_RANK if is_batched else 0, depends_on=["backbone", "depth"])


def _resolve_tail_starts(settings: TuneSettings, backbone: Backbone, trunk: TrunkSpec) -> tuple[int, ...]:
    is_provided = (
        settings.tail_start or settings.start_from or {"blocks", "tail_start"} & set(settings.search)
    )
    if is_provided or not trunk.tail_start:
        return ()
    stored = StoredDefaults.from_settings(settings)
    inputs = {"backbone": trunk.backbone, "depth": trunk.depth, "blocks": trunk.blocks}
    if stored.starts is not None and _matches_inputs(stored, inputs):
        return tuple(stored.starts)
    starts = (round(fraction * len(list_stages(backbone.module))) for fraction in _TAIL_START_FRACTIONS)
    return tuple(
        dict.fromkeys([trunk.tail_start, *(start for start in starts if 0 < start < trunk.tail_start)])
    )


def _matches_inputs(stored: StoredDefaults, inputs: Mapping[str, Any]) -> bool:
    return all(getattr(stored, name) in (None, value) for name, value in inputs.items())


def _validate_task_names(setting: str, names: Iterable[str], task_names: Sequence[str]) -> None:
    for name in names:
        if name not in task_names:
            raise MtlError(
                f"{setting} names {name!r}, which is not a task. {suggest_closest_match(name, task_names)}"
            )


def validate_importance(importance: Mapping[str, float], task_names: Sequence[str]) -> None:
    """Raise `MtlError` if `importance` names an unknown task, or is 0 for every task."""
    _validate_task_names("importance", importance, task_names)
    if not any(importance.get(name, 1) for name in task_names):
        raise MtlError(f"importance is 0 for every task: {importance}. Give at least one a value above 0.")


def _normalize_weights(weights: Mapping[str, float], task_names: Sequence[str]) -> dict[str, float]:
    weights = weights or dict.fromkeys(task_names, 1.0)
    _validate_task_names("weights", weights, task_names)
    if missing := [name for name in task_names if name not in weights]:
        raise MtlError(f"weights has no value for {', '.join(missing)}. Give every task one, or use --tasks.")
    total = sum(weights.values())
    if total == 0:
        raise MtlError(f"weights is 0 for every task: {weights}. Give at least one a value above 0.")
    # Weights that already sum to 1 keep every bit, so that a logged settings file repeats its run.
    return {name: weights[name] / (1 if math.isclose(total, 1) else total) for name in task_names}
