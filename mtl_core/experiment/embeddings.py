"""The pretrained backbone's pooled features of every image, which `mtl check` and `mtl select` probe."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtl_core.data.dataset import Dataset
from mtl_core.errors import StoreError
from mtl_core.features import extraction
from mtl_core.features.store import FeatureStore
from mtl_core.features.view import ImageView
from mtl_core.inference.task import Floats, Indices
from mtl_core.models.backbones import load_backbone
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.token_tail import TokenTail
from mtl_core.runtime import progress
from mtl_core.settings.commands import CheckSettings, TuneSettings
from mtl_core.settings.loading import replace_settings, validate_settings
from mtl_core.settings.model import ModelSettings
from mtl_core.statistics.kernel_ridge import normalize_features
from mtl_core.storage.cache import Lease
from mtl_core.storage.record_cache import RecordCache
from mtl_core.training.attention_probe import PatchSource
from mtl_core.training.defaults import resolve_search_config, resolve_trunk

_BATCH_SIZE = 64
_CACHE_READ_SIZE = 2048
_MEAN_PATCHES_FEATURE = "pooled"

type _FeatureBatch = Sequence[NDArray[Any]]  # one array for each of the partition's `feature_names`


@dataclass(frozen=True)
class DatasetEmbeddings:
    pooled_features: Floats  # (images, width): the backbone's own output
    probe_features: Floats  # (images, width), with norm 1: that and, for a ViT, its layers' mean patches
    get_patches: PatchSource | None  # None if the depth caches no patches


@contextmanager
def open_dataset_embeddings(
    dataset: Dataset, settings: CheckSettings, device: torch.device
) -> Iterator[DatasetEmbeddings]:
    """Yield the dataset's embeddings, computed through the cache that training will use."""
    embedder = _Embedder(settings, settings.seed, device)
    partition, views = (
        embedder.partition,
        [ImageView(image, intensity=dataset.intensity) for image in dataset.images],
    )
    study_features = _list_study_features(
        embedder.study_partition, settings, len(dataset.get_split_rows("train"))
    )
    with closing(Lease()) as lease:
        store, rows = FeatureStore(partition, views, device, lease), np.arange(len(views))
        if study_features:  # The trunk computes these anyway, and a study would have to run it again.
            with suppress(StoreError):  # They are optional if the disk is full. Any other error recurs below.
                store.ensure_cached(study_features, store.find_missing(partition.feature_names, rows))
        store.ensure_cached(partition.feature_names, rows)
        embeddings = np.vstack(list(map(embedder.embed_batch, _read_batches(store, partition, rows))))
        yield DatasetEmbeddings(
            embeddings[:, : embedder.pooled_width],
            embedder.normalize_embeddings(embeddings),
            _get_patch_source(store, partition, device),
        )


def load_probe_features(
    views: Sequence[ImageView], settings: ModelSettings, seed: int, device: torch.device
) -> Floats:
    """Return the `DatasetEmbeddings.probe_features` of `views`, from a cache of their own.

    Few images of a pool are ever trained on, so their patches, which are 50 times as large, aren't cached.
    """
    embedder = _Embedder(settings, seed, device)
    partition = embedder.partition
    identity = extraction.get_feature_directory(partition, device).name, partition.feature_names
    embeddings = np.empty((len(views), embedder.width), np.float32)
    cache = RecordCache(
        f"embeddings-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}", embeddings[0].nbytes
    )
    keys, is_cached = [hashlib.sha256(view.cache_key).digest() for view in views], np.zeros(len(views), bool)
    for start in range(0, len(views), _CACHE_READ_SIZE):
        records = cache.find(keys[start : start + _CACHE_READ_SIZE])
        for row, key in enumerate(keys[start : start + _CACHE_READ_SIZE], start):
            if key in records:
                embeddings[row], is_cached[row] = np.frombuffer(records[key].value, np.float32), True
    if not is_cached.all():
        with closing(Lease()) as lease:
            store, rows = FeatureStore(partition, views, device, lease), np.flatnonzero(~is_cached)
            missing_rows = store.find_missing(partition.feature_names, rows)
            stored_rows = np.setdiff1d(rows, missing_rows)
            batches = chain(
                _read_batches(store, partition, stored_rows),
                _extract_batches(partition, device, [views[row] for row in missing_rows]),
            )
            vectors = chain.from_iterable(map(embedder.embed_batch, batches))
            tracked = progress.track_progress(vectors, "Feature extraction", len(rows))
            for row, vector in zip(stored_rows.tolist() + missing_rows.tolist(), tracked, strict=True):
                embeddings[row] = vector
                cache.add({keys[row]: embeddings[row].tobytes()})
    return embedder.normalize_embeddings(embeddings)


class _Embedder:
    """Maps the features of a cached depth to the pooled features, followed by any mean patches."""

    def __init__(self, settings: ModelSettings, seed: int, device: torch.device) -> None:
        backbone = load_backbone(settings, seed)
        self.study_partition = BackbonePartition(backbone, resolve_trunk(settings, backbone, device.type))
        self.partition = self.study_partition
        if not self.partition.depth.is_cached:
            neck_settings = replace_settings(settings, depth="neck")
            self.partition = BackbonePartition(backbone, resolve_trunk(neck_settings, backbone, device.type))
        self._device, self._tail = device, self.partition.create_tail().to(device).eval()
        example = [feature.detach().numpy() for feature in self.partition.example_features]
        widths = [block.shape[1] for block in self._compute_blocks(example)]
        self.pooled_width, self.width = widths[0], sum(widths)

    def embed_batch(self, batch: _FeatureBatch) -> Floats:
        return torch.cat(self._compute_blocks(batch), dim=1).cpu().numpy()

    def normalize_embeddings(self, embeddings: Floats) -> Floats:
        """Give each block of `embeddings` an equal part of a norm of 1. Mean patches are standardized."""
        blocks = [block for block in np.hsplit(embeddings, [self.pooled_width]) if block.size]
        features = np.hstack(
            [normalize_features(block, standardize=index > 0) for index, block in enumerate(blocks)]
        )
        features /= np.float32(len(blocks) ** 0.5)
        return features

    def _compute_blocks(self, batch: _FeatureBatch) -> list[Tensor]:
        features = [torch.tensor(feature, device=self._device).float() for feature in batch]
        if not isinstance(self._tail, TokenTail):
            return features[-1:]
        with torch.no_grad(), use_ieee_float32():
            class_token = self._tail.compute_class_token(*features)
        has_mean_patches = self.partition.feature_names[-1] == _MEAN_PATCHES_FEATURE
        return [class_token, features[-1]] if has_mean_patches else [class_token]


def _read_batches(
    store: FeatureStore, partition: BackbonePartition, rows: Indices
) -> Iterator[_FeatureBatch]:
    for start in range(0, len(rows), _BATCH_SIZE):
        yield [store.gather(name, rows[start : start + _BATCH_SIZE]) for name in partition.feature_names]


def _extract_batches(
    partition: BackbonePartition, device: torch.device, views: Sequence[ImageView]
) -> Iterator[_FeatureBatch]:
    if not views:
        return iter(())
    if extraction.is_extracted_with_onnx(partition, device):
        return extraction.extract_with_onnx(partition, partition.feature_names, views)
    return extraction.extract_with_torch(partition, device, partition.feature_names, views)


def _get_patch_source(
    store: FeatureStore, partition: BackbonePartition, device: torch.device
) -> PatchSource | None:
    """Return a source of the patches that enter the tail's first block, if the tail reads any."""
    name = next((name for name in partition.feature_names if name.startswith("patches_")), None)
    if name is None:
        return None
    scale_name = name.replace("patches", "scales")

    def get_patches(rows: Indices) -> Tensor:
        patches = torch.from_numpy(store.gather(name, rows)).to(device).float()
        if scale_name in partition.feature_names:
            patches *= torch.from_numpy(store.gather(scale_name, rows)).to(device)[:, None]
        return patches

    return get_patches


def _list_study_features(partition: BackbonePartition, settings: CheckSettings, row_count: int) -> list[str]:
    """Return the features of every tail start that a default study searches on all of the rows."""
    study_settings = validate_settings(
        TuneSettings, settings.model_dump(include=set(ModelSettings.model_fields))
    )
    search = resolve_search_config(study_settings, partition.backbone, partition.spec, row_count)
    specs = (
        replace(partition.spec, tail_start=start) for start in search.tail_starts if not search.sample_size
    )
    return list(
        dict.fromkeys(
            name for spec in specs for name in BackbonePartition(partition.backbone, spec).feature_names
        )
    )
