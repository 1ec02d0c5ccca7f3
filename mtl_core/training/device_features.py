"""Copies of cached features in a GPU's memory, so that a batch is gathered there."""

import numpy as np
import torch
from torch import Tensor

from mtl_core.features.store import FeatureStore
from mtl_core.inference.task import Indices
from mtl_core.models.devices import get_memory_budget, to_device
from mtl_core.models.partition import BackbonePartition

_TRANSFER_BATCH_SIZE = 128


class DeviceFeature:
    """One feature of the views at the sorted `indices` of a store."""

    def __init__(self, store: FeatureStore, name: str, indices: Indices, device: torch.device) -> None:
        self.indices, self._device = indices, device
        example = torch.from_numpy(store.gather(name, indices[:1]))
        self.values = torch.empty((len(indices), *example.shape[1:]), dtype=example.dtype, device=device)
        for start in range(0, len(indices), _TRANSFER_BATCH_SIZE):
            batch = slice(start, start + _TRANSFER_BATCH_SIZE)
            self.values[batch].copy_(torch.from_numpy(store.gather(name, indices[batch])))

    def gather(self, indices: Indices, patch_indices: Indices | None) -> Tensor:
        """Return what `FeatureStore.gather` does, without waiting for the device."""
        positions = np.searchsorted(self.indices, indices)
        if patch_indices is None:
            return self.values[to_device(positions, self._device)]
        flat_positions = positions[:, None] * self.values.shape[1] + patch_indices
        return self.values.flatten(0, 1)[to_device(flat_positions, self._device)]


class DeviceFeatureCache:
    """Keeps the most recently used features on a GPU, within its memory budget. On a CPU it stays empty."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._features: dict[tuple[str, str], DeviceFeature] = {}  # by trunk and name, least recent first

    def load(
        self, store: FeatureStore, partition: BackbonePartition, indices: Indices
    ) -> dict[str, DeviceFeature]:
        """Return the tail's features of the views at `indices` by name, or none if they exceed the budget."""
        indices, names = np.unique(indices), partition.feature_names
        budget = get_memory_budget(self._device) if self._device.type == "cuda" else 0
        required_bytes = len(indices) * sum(partition.example_outputs[name].nbytes for name in names)
        if required_bytes > budget:
            return {}
        earlier = {name: self._features.pop((store.cache_key, name), None) for name in names}
        features = {
            name: feature
            for name, feature in earlier.items()
            if feature and np.array_equal(feature.indices, indices)
        }
        del earlier
        while required_bytes + sum(feature.values.nbytes for feature in self._features.values()) > budget:
            del self._features[next(iter(self._features))]
        for name in names:
            features[name] = features.get(name) or DeviceFeature(store, name, indices, self._device)
            self._features[store.cache_key, name] = features[name]
        return features
