"""A plan with the resources that one process needs to train it."""

import numpy as np

from mtl_core.artifacts.settings import read_settings
from mtl_core.errors import MtlError
from mtl_core.experiment.features import FeatureProvider
from mtl_core.experiment.partitions import PartitionCache
from mtl_core.experiment.plan import Plan, summarize_data
from mtl_core.inference.task import Indices
from mtl_core.models.backbones import Backbone, load_backbone
from mtl_core.models.depths import DEPTHS
from mtl_core.models.devices import select_device
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.resolved import ResolvedSettings, StoredDefaults, TrainingConfig
from mtl_core.tracking.runs import Run
from mtl_core.training.data import TrainingData
from mtl_core.training.defaults import resolve_training_config
from mtl_core.training.device_features import DeviceFeatureCache
from mtl_core.training.loaders import BatchLoader, CachedFeatureLoader, PixelLoader
from mtl_core.training.loss_weighting import check_weighting
from mtl_core.training.transforms import CustomTransform, list_transformed_views

_DEFAULT_VIEW_COUNT = 3


class ExperimentContext:
    """The device, the backbone and the features that the trials of one process share."""

    def __init__(self, plan: Plan, backbone: Backbone | None = None) -> None:
        self.plan = plan
        self.device = select_device(plan.settings.device, not DEPTHS[plan.config.trunk.depth].is_cached)
        self.backbone = backbone or load_backbone(plan.settings, plan.settings.seed)
        self.partitions = PartitionCache(plan, self.backbone)
        self.validate_config(plan.config)
        plan.select_rows()  # Too few groups for the folds are refused before a run exists.
        self.features = FeatureProvider(plan.dataset, self.partitions, self.device)
        self._transform = CustomTransform(plan.settings.transform) if plan.settings.transform else None
        if self._transform and DEPTHS[plan.config.trunk.depth].is_cached:
            self.features.transformed_views = list_transformed_views(
                self.features.views, self._transform, plan.settings.views or _DEFAULT_VIEW_COUNT
            )
        self._device_features = DeviceFeatureCache(self.device)

    def close(self) -> None:
        self.features.close()

    def validate_config(self, config: TrainingConfig) -> None:
        check_weighting(config.weighting)
        if self.partitions.get(config.trunk).depth.is_cached and config.augmentation in ("crop", "crop_flip"):
            raise MtlError(
                f"augmentation can't be {config.augmentation!r} at depth {config.trunk.depth}, which can't "
                "cache random crops. Use flip, or --depth partial."
            )

    def resolve_settings(
        self, settings: TrainSettings, stored: StoredDefaults, row_count: int
    ) -> ResolvedSettings:
        """Resolve a variation of the plan's settings for `row_count` training rows."""
        data = summarize_data(self.plan.dataset, row_count)
        config = resolve_training_config(settings, self.backbone, self.device.type, data, stored)
        return ResolvedSettings(settings, config)

    def read_settings(self, run: Run, settings_type: type[TrainSettings] = TrainSettings) -> ResolvedSettings:
        """Return the settings with which `run` trained."""
        settings = read_settings(run, settings_type)
        stored = StoredDefaults.from_settings(settings)
        return self.resolve_settings(settings, stored, stored.rows or self.plan.config.row_count)

    def create_training_data(
        self, config: TrainingConfig, train_rows: Indices, val_rows: Indices
    ) -> TrainingData:
        """Return the inputs and targets of these rows. Features that aren't cached yet are extracted."""
        plan, partition, views = self.plan, self.partitions.get(config.trunk), self.features.views
        inputs: BatchLoader
        if partition.depth.is_cached:
            store = self.features.load_store([config], train_rows, val_rows)
            view_offsets = self.features.list_view_offsets(config)
            indices = np.concatenate([val_rows, *(train_rows + offset for offset in view_offsets)])
            # A copy pays only for rows that are read in every epoch.
            resident = self._device_features.load(store, partition, indices) if len(train_rows) else {}
            inputs = CachedFeatureLoader(store, partition, self.device, view_offsets, resident)
        else:
            inputs = PixelLoader(partition, views, config.augmentation, self.device, self._transform)
        folds = plan.folds if len(train_rows) and len(val_rows) else ()
        oversampled_rows = train_rows.repeat(plan.repeat_counts[train_rows])
        return TrainingData(
            partition, inputs, plan.decoder, plan.dataset.targets, oversampled_rows, val_rows, folds
        )
