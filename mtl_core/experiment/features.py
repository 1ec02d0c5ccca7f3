"""The cached features of a plan's images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from mtl_core.data.dataset import Dataset
from mtl_core.experiment.partitions import PartitionCache
from mtl_core.experiment.prefetch import cache_trunk_graph
from mtl_core.features.extraction import get_trunk_graph, has_trunk_graph
from mtl_core.features.store import FeatureExtractor, FeatureStore
from mtl_core.features.view import ImageView
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.inference.task import Indices
from mtl_core.models.token_tail import is_plain_vit
from mtl_core.runtime.background_call import BackgroundCall
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.extensions import remove_extensions
from mtl_core.settings.resolved import TrainingConfig, TrunkSpec
from mtl_core.storage.cache import Lease

_MAX_BACKGROUND_EXPORT_BYTES = 3 * 2**29
_MIN_BACKGROUND_EXPORT_CPUS = 4  # The process has to import torch and load the backbone again.


class FeatureProvider:
    """Extracts features on first use, and protects them from eviction until it is closed.

    In its stores, row `i` is at index `i`, and its augmented views follow in steps of `len(views)`: those
    of `transformed_views`, or else its horizontal flip.
    """

    def __init__(self, dataset: Dataset, partitions: PartitionCache, device: torch.device) -> None:
        self.views = [ImageView(image, intensity=dataset.intensity) for image in dataset.images]
        self.transformed_views: Sequence[ImageView] = ()  # set before the first store is loaded
        self._partitions, self._device, self._lease = partitions, device, Lease()
        self._store: FeatureStore | None = None
        self._trunk_export: BackgroundCall | None = None

    def close(self) -> None:
        if self._trunk_export:
            self._trunk_export.close()
        self._lease.close()

    def try_background_export(self, settings: TrainSettings, spec: TrunkSpec) -> bool:
        """Export the trunk in another process while this one trains, and return whether its graph is assured.

        Any backbone but a plain ViT within protobuf's size limit may fail, so must be exported beforehand.
        """
        partition = self._partitions.get(spec)
        weight_bytes = sum(parameter.nbytes for parameter in partition.trunk.parameters())
        if not is_plain_vit(partition.backbone.module) or weight_bytes > _MAX_BACKGROUND_EXPORT_BYTES:
            return False
        if get_usable_cpu_count() < _MIN_BACKGROUND_EXPORT_CPUS:
            return False
        if not (self._trunk_export or has_trunk_graph(partition)):
            self._trunk_export = BackgroundCall(cache_trunk_graph, remove_extensions(settings), spec)
        return True

    def get_trunk_graph(self, spec: TrunkSpec) -> bytes:
        """Return the trunk's graph. An unfinished background export is slower than one here, so is killed."""
        if self._trunk_export:
            self._trunk_export.close()
        return get_trunk_graph(self._partitions.get(spec))

    def list_view_offsets(self, config: TrainingConfig) -> range:
        """Return the offsets, from a row's index, of the views on which `config` trains."""
        augmented_count = len(self.transformed_views) or len(self.views) * (config.augmentation == "flip")
        return range(0, augmented_count + 1, len(self.views))

    def load_store(
        self,
        configs: Sequence[TrainingConfig],
        train_rows: Indices,
        other_rows: Indices,
        fill: FeatureExtractor | None = None,
    ) -> FeatureStore:
        """Return a store with the features that `configs` read, in one pass. They must share a trunk."""
        partitions = [self._partitions.get(config.trunk) for config in configs]
        if self._store is None or self._store.cache_key != partitions[0].cache_key:
            flipped_views = (replace(view, flipped=True) for view in self.views)
            views = [*self.views, *(self.transformed_views or flipped_views)]
            self._store = FeatureStore(partitions[0], views, self._device, self._lease)
        offsets = max(map(self.list_view_offsets, configs), key=len)
        indices = [other_rows, *(train_rows + offset for offset in offsets)]
        names = dict.fromkeys(name for partition in partitions for name in partition.feature_names)
        self._store.ensure_cached(names, np.unique(np.concatenate(indices)), fill)
        return self._store
