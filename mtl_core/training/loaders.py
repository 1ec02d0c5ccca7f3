"""Batch loaders: cached features with patch sampling, or pixels with augmentation."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from mtl_core.features.store import FeatureStore
from mtl_core.features.view import ImageView
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.inference.task import Indices
from mtl_core.models.devices import to_device
from mtl_core.models.partition import BackbonePartition
from mtl_core.training.device_features import DeviceFeature
from mtl_core.training.transforms import CustomTransform, open_for_augmentation

type Batch = tuple[Tensor, ...]


class BatchLoader(Protocol):
    """A source of a tail's inputs, addressed by dataset row."""

    device: torch.device

    def iter_batches(
        self,
        row_batches: Sequence[Indices],
        rng: np.random.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Iterator[Batch]:
        """Yield the features of each batch of rows on `device`, augmented if `rng` is provided.

        Features that are stored with fewer bits than float32 are converted to `dtype`.
        """
        ...

    def load_pooled_features(self, rows: Indices) -> Tensor:
        """Return the (rows, width) pooled features on the CPU, for a tail that standardizes them."""
        raise TypeError(f"{type(self).__name__} has no pooled features.")


_MIN_SAMPLED_PATCHES = 48
_LOCALITY_WEIGHT = 1.4  # At 0 patches are sampled uniformly; at infinity they form a square.


class CachedFeatureLoader(BatchLoader):
    """Loads batches from a feature store, in which a row's unaugmented view has the row's index.

    Augmentation selects the view at one of `view_offsets` from that index, and samples its patches. Those
    features that are in `device_features` are gathered on the device.
    """

    def __init__(
        self,
        store: FeatureStore,
        partition: BackbonePartition,
        device: torch.device,
        view_offsets: Sequence[int] = (0,),
        device_features: Mapping[str, DeviceFeature] = {},
    ) -> None:
        self.device = device
        self._device_features = device_features
        self._store = store
        self._view_offsets = np.array(view_offsets)
        self._feature_names = partition.feature_names
        self._grid = partition.trunk.grid
        self._patch_counts = {
            name: example.shape[1]
            for name in partition.feature_names
            if (example := partition.example_outputs[name]).dim() == 3
        }

    def iter_batches(
        self,
        row_batches: Sequence[Indices],
        rng: np.random.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Iterator[Batch]:
        patch_count = max(self._patch_counts.values(), default=0)
        for rows in row_batches:
            view_indices, patch_indices = rows, None
            if rng:
                view_indices = (
                    rows + self._view_offsets[rng.integers(len(self._view_offsets), size=len(rows))]
                )
                patch_indices = sample_patches(rng, len(rows), patch_count, self._grid)
            features = (
                self._gather(name, view_indices, patch_indices if name in self._patch_counts else None)
                for name in self._feature_names
            )
            yield tuple(_cast_stored_feature(feature, dtype) for feature in features)

    def load_pooled_features(self, rows: Indices) -> Tensor:
        return torch.from_numpy(self._store.gather(self._feature_names[-1], rows))

    def _gather(self, name: str, indices: Indices, patch_indices: Indices | None) -> Tensor:
        if name in self._device_features:
            return self._device_features[name].gather(indices, patch_indices)
        return to_device(self._store.gather(name, indices, patch_indices), self.device)


def sample_patches(
    rng: np.random.Generator, image_count: int, patch_count: int, grid: tuple[int, int]
) -> Indices:
    """Sample three eighths of each image's patches, as sorted (image_count, sample size) indices.

    Patches near a random center are more likely, which regularizes like a random crop and saves compute.
    """
    grid_patch_count = math.prod(grid)  # Tokens outside the grid, such as registers, come first.
    centers = rng.uniform(3 / 16, 13 / 16, (2, image_count, 1))
    vertical, horizontal = (
        np.abs((np.arange(length) + 0.5) / length - center)
        for length, center in zip(grid, centers, strict=True)
    )
    distances = np.maximum(vertical[:, :, None], horizontal[:, None, :]).reshape(
        image_count, grid_patch_count
    )
    sort_keys = rng.random((image_count, patch_count))
    sort_keys[:, patch_count - grid_patch_count :] += _LOCALITY_WEIGHT * distances
    sample_size = max(patch_count * 3 // 8, min(patch_count, _MIN_SAMPLED_PATCHES))
    return np.sort(sort_keys.argsort(axis=1)[:, :sample_size])


def _cast_stored_feature(feature: Tensor, dtype: torch.dtype) -> Tensor:
    if feature.dtype == torch.float16:  # PyTorch vectorizes the cast to float32, but not to bfloat16.
        return feature.float().to(dtype)
    return feature.to(dtype) if feature.dtype == torch.int8 else feature


_RANDOM_VALUES_PER_IMAGE = 5  # one for the flip, then four for the crop


class PixelLoader(BatchLoader):
    """Decodes and augments images in threads, one batch ahead, for the depths that can't be cached."""

    def __init__(
        self,
        partition: BackbonePartition,
        views: Sequence[ImageView],
        augmentation: str,
        device: torch.device,
        transform: CustomTransform | None = None,
    ) -> None:
        self.device = device
        self._transform = transform
        self._views = views
        self._augmentation = augmentation
        self._image_size = partition.spec.image_size
        self._trunk = copy.deepcopy(partition.trunk).to(device)

    def iter_batches(
        self,
        row_batches: Sequence[Indices],
        rng: np.random.Generator | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Iterator[Batch]:
        size = self._image_size
        with ThreadPoolExecutor(get_usable_cpu_count()) as pool:

            def submit_batch(rows: Indices) -> Iterator[NDArray[np.uint8]]:
                if rng and self._transform:
                    # Only this thread may seed the global generators while it trains.
                    images = pool.map(lambda row: open_for_augmentation(self._views[row], size), rows)
                    seeds = rng.integers(2**32, size=len(rows)).tolist()
                    return map(self._transform.apply, images, repeat(size), seeds)
                # Sampled in the calling thread, so that the result doesn't depend on scheduling.
                random_values = (
                    rng.random((len(rows), _RANDOM_VALUES_PER_IMAGE)) if rng else [None] * len(rows)
                )
                return pool.map(self._load_image, rows, random_values)

            decoded_batches = map(submit_batch, row_batches)
            prefetched = next(decoded_batches)
            for _ in row_batches:
                images = np.stack(list(prefetched))
                prefetched = next(decoded_batches, iter(()))
                yield self._trunk(to_device(images, self.device))

    def _load_image(self, row: int, random_values: NDArray[np.float64] | None) -> NDArray[np.uint8]:
        view, size = self._views[row], self._image_size
        if random_values is None or self._augmentation == "none":
            return view.load_pixels(size)
        if self._augmentation in ("crop", "crop_flip"):
            image = open_for_augmentation(view, size)
            box = _compute_crop_box(image, random_values[1:])
            pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))
        else:
            pixels = view.load_pixels(size)
        should_flip = self._augmentation in ("flip", "crop_flip") and random_values[0] < 0.5
        return pixels[:, ::-1] if should_flip else pixels


def _compute_crop_box(
    image: Image.Image, random_values: NDArray[np.float64]
) -> tuple[float, float, float, float]:
    """Map four uniform values to a box of 50% to 100% of the area, at 3/4 to 4/3 of the aspect ratio."""
    area, aspect_ratio = 0.5 + 0.5 * random_values[0], (4 / 3) ** (2 * random_values[1] - 1)
    width, height = min(math.sqrt(area * aspect_ratio), 1), min(math.sqrt(area / aspect_ratio), 1)
    left, top = (1 - width) * random_values[2], (1 - height) * random_values[3]
    return (
        left * image.width,
        top * image.height,
        min(left + width, 1) * image.width,
        min(top + height, 1) * image.height,
    )
