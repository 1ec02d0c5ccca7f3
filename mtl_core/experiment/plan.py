"""Everything that a run decides before it trains: its data, its name and its resolved settings."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from mtl_core.artifacts.dataset import build_run_data, read_run_data
from mtl_core.artifacts.in_memory_tables import restore_tables
from mtl_core.artifacts.serialization import RunData
from mtl_core.artifacts.settings import read_settings
from mtl_core.artifacts.split_history import load_split_history, resolve_model_name
from mtl_core.data.dataset import Dataset
from mtl_core.data.demo import use_demo_by_default
from mtl_core.data.heic import check_heic_decoder
from mtl_core.data.hierarchy import describe_hierarchy
from mtl_core.data.oversampling import compute_repeat_counts
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.errors import MtlError, StoreError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Indices
from mtl_core.models.backbones import Backbone, load_backbone
from mtl_core.models.depths import DEPTHS
from mtl_core.models.devices import select_device
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list
from mtl_core.settings.commands import TrainSettings, TuneSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.resolved import ResolvedSettings, StoredDefaults, TrainingConfig
from mtl_core.tasks import get_task_type
from mtl_core.tracking.runs import Run
from mtl_core.training.defaults import (
    DataSummary,
    resolve_search_config,
    resolve_training_config,
    resolve_trunk,
)
from mtl_core.training.folds import assign_folds
from mtl_core.training.threads import get_threads_per_trial, get_trial_concurrency

NO_ROWS: Indices = np.zeros(0, np.int64)

_INHERITED_TRUNK_KEYS = {"backbone", "depth", "blocks", "tail_start", "rank", "patch_precision"}


@dataclass(frozen=True)
class Plan:
    """Holds no tensor or open resource, so it can be sent to a worker."""

    resolved: ResolvedSettings
    name: str  # of the registered model
    data: RunData
    backbone_digest: str

    @property
    def settings(self) -> TrainSettings:
        """The settings as the user provided them."""
        return self.resolved.provided

    @property
    def config(self) -> TrainingConfig:
        return self.resolved.config

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def is_synthetic(self) -> bool:
        return self.settings.data is None

    @property
    def sample_size(self) -> int | None:
        """The number of training rows that a study's trials get, if not all."""
        return self.resolved.search.sample_size if self.resolved.search else None

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.dataset.tasks, self.data.hierarchy_edges)

    @cached_property
    def scored_dataset(self) -> Dataset:
        """The dataset as it is scored. With folds, every original outside the test split is validation."""
        if self.config.folds == 1:
            return self.dataset
        splits = np.where(self.dataset.splits == "test", "test", "val").astype("U5")
        splits[list(self.dataset.augmented_rows)] = "train"
        return replace(self.dataset, splits=splits)

    @cached_property
    def folds(self) -> tuple[Indices, ...]:
        """The rows of each cross-validation fold, in whole groups. Empty without folds."""
        if self.config.folds == 1:
            return ()
        groups = self.dataset.groups
        folds = assign_folds(
            self.dataset, self.scored_dataset.get_split_rows("val"), self.config.folds, self.settings.seed
        )
        return tuple(np.flatnonzero(np.isin(groups, groups[fold])) for fold in folds)

    @cached_property
    def repeat_counts(self) -> Indices:
        """How often each row occurs in an epoch. Rare label combinations are oversampled by default."""
        return (
            compute_repeat_counts(self.dataset)
            if self.settings.balance is None
            else np.ones(len(self.dataset.images), int)
        )

    def select_rows(self, sample_size: int | None = None) -> tuple[Indices, Indices]:
        """Return the training rows, or a seeded sample of them, and the validation rows."""
        val_rows = self.scored_dataset.get_split_rows("val")
        if self.folds:
            return np.flatnonzero(self.dataset.splits != "test"), val_rows
        shuffled = np.random.default_rng(self.settings.seed).permutation(self.dataset.get_split_rows("train"))
        return np.sort(shuffled[:sample_size]), val_rows


def create_plan(settings: TrainSettings, data_run: Run | None = None) -> tuple[Plan, Backbone]:
    """Load the data and the backbone, and resolve the settings.

    The rows, splits and hierarchy are those that `data_run` or the run in `start_from` stored, or else new.
    """
    stored = StoredDefaults.from_settings(settings)
    if data_run is None and settings.start_from:
        data_run = Run.open(settings.start_from)
        source = StoredDefaults.from_settings(read_settings(data_run, TrainSettings))
        # The weights fit only the tail that they were trained in.
        keys = {"rank"} if settings.tail_start else _INHERITED_TRUNK_KEYS
        stored = stored.model_copy(update=source.model_dump(include=keys, exclude_none=True))
    return create_plan_for_data(settings, load_run_data(settings, data_run), stored)


def create_plan_for_data(
    settings: TrainSettings, data: RunData, stored: StoredDefaults | None = None
) -> tuple[Plan, Backbone]:
    """Load the backbone, and resolve the settings. `stored` defaults to the settings' `filled_in`."""
    stored = stored or StoredDefaults.from_settings(settings)
    backbone, name = load_backbone(settings, settings.seed), resolve_model_name(settings, data.dataset.name)
    settings = replace_settings(settings, backbone=backbone.name, name=name)
    plan = Plan(_resolve_settings(settings, stored, backbone, data.dataset), name, data, backbone.digest)
    if settings.balance is None and plan.config.balanced_tasks:
        progress.log_info(
            f"One label has 90% or more of {format_list(plan.config.balanced_tasks)}, so its rare labels "
            "count as much."
        )
    return plan, backbone


def summarize_data(dataset: Dataset, row_count: int) -> DataSummary:
    pairs = zip(dataset.tasks, dataset.get_split_targets("train"), strict=True)
    return DataSummary(
        task_names=[task.name for task in dataset.tasks],
        row_count=row_count,
        imbalanced_tasks=[task.name for task, targets in pairs if get_task_type(task).is_imbalanced(targets)],
        allows_crop=not any(get_task_type(task).requires_full_image for task in dataset.tasks),
    )


def load_run_data(settings: TrainSettings, data_run: Run | None = None) -> RunData:
    """Return the data that `data_run` stored, or else read and split the data that `settings` name."""
    _validate_combination(settings)
    restore_tables(settings)
    data_settings = use_demo_by_default(settings)
    if data_run:
        data = read_run_data(data_run.get_study_run(), data_settings)
        check_heic_decoder(data.dataset.images)
    else:
        data = build_run_data(data_settings, partial(_load_split_history, settings))
    if settings.data is None:
        data = replace(data, dataset=replace(data.dataset, name="demo"))
    dataset = data.dataset
    counts = ", ".join(f"{count:,} {split}" for split, count in dataset.get_split_sizes().items())
    for line in (
        *dataset.notes,
        *describe_hierarchy(data.hierarchy_edges, dataset.tasks),
        f"Images: {counts}.",
    ):
        progress.log_info(line)
    return data


def _load_split_history(settings: TrainSettings, data_name: str) -> SplitHistory:
    try:
        return load_split_history(resolve_model_name(settings, data_name), settings.experiment)
    except StoreError as error:
        if settings.register:
            raise
        progress.log_info(f"{error}\nSo this run, which needs no registry, inherits no splits.")
        return EMPTY_SPLIT_HISTORY


def _resolve_settings(
    settings: TrainSettings, stored: StoredDefaults, backbone: Backbone, dataset: Dataset
) -> ResolvedSettings:
    device, row_count, search = (
        select_device(settings.device).type,
        len(dataset.get_split_rows("train")),
        None,
    )
    if isinstance(settings, TuneSettings):
        trunk = resolve_trunk(settings, backbone, device, stored)
        search = resolve_search_config(settings, backbone, trunk, row_count)
        row_count = search.sample_size or row_count
    config = resolve_training_config(settings, backbone, device, summarize_data(dataset, row_count), stored)
    if search:
        config = replace(
            config,
            threads=get_threads_per_trial(
                get_trial_concurrency(DEPTHS[config.trunk.depth].is_cached, device)
            ),
        )
    return ResolvedSettings(settings, config, search)


def _validate_combination(settings: TrainSettings) -> None:
    if settings.promote and not settings.register:
        raise MtlError("--promote needs a model version, and --no-register creates none. Omit one of them.")
    if settings.folds and isinstance(settings, TuneSettings) and settings.sample:
        raise MtlError(
            f"--folds {settings.folds} predicts every row, and --sample {settings.sample} excludes rows. "
            "Omit one of them."
        )
    if settings.folds and settings.start_from:
        raise MtlError(
            f"--folds {settings.folds} can't be combined with --start-from {settings.start_from}: "
            "those weights were trained on the folds' validation rows."
        )
