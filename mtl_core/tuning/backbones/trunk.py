"""A candidate's frozen trunk: its pooled features for the probe, and its costs."""

import copy
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mtl_core.experiment.plan import Plan
from mtl_core.features.extraction import extract_to_cache, get_trunk_graph, is_extracted_with_onnx
from mtl_core.features.store import FeatureStore
from mtl_core.features.view import ImageView
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats, Indices
from mtl_core.models.backbones import Backbone
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.depths import DEPTHS
from mtl_core.models.devices import select_device
from mtl_core.models.partition import BackbonePartition
from mtl_core.models.token_tail import TokenTail
from mtl_core.reports.backbone_selection import format_candidate_label
from mtl_core.settings.loading import replace_settings
from mtl_core.storage.cache import Lease
from mtl_core.training.defaults import resolve_trunk
from mtl_core.training.loaders import CachedFeatureLoader

_BATCH_SIZE = 32
_GRID_SIZE = 4
_TIMING_REPEATS = 3
_TIMED_GPU_BATCH_SIZE = 16  # A single image would measure the kernel launches.


class CandidateTrunk:
    """The trunk of one plan. It extracts through the feature cache, so the winner's sample is reused."""

    def __init__(self, plan: Plan, backbone: Backbone) -> None:
        self.plan, self.backbone = plan, backbone
        self.label = format_candidate_label(backbone.name, plan.settings.image_size)
        self._device = select_device(plan.settings.device)
        spec, search = plan.config.trunk, plan.resolved.search
        if not DEPTHS[spec.depth].is_cached:
            frozen_settings = replace_settings(plan.settings, depth=None, blocks=None, filled_in={})
            spec = resolve_trunk(frozen_settings, backbone, self._device.type)
        starts = sorted(search.tail_starts if search else ()) or [spec.tail_start]
        self._partitions = [BackbonePartition(backbone, replace(spec, tail_start=start)) for start in starts]

    @cached_property
    def flops(self) -> int:
        """The floating-point operations for one image, which order candidates equally on every machine."""
        from torch.utils.flop_counter import FlopCounterMode

        partition = self._partitions[-1]
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            partition.trunk(partition.example_image)
        return int(counter.get_total_flops())

    @cached_property
    def size_and_latency(self) -> tuple[int, float]:
        """The trunk's size in bytes, and its seconds for one image on the training device."""
        partition = self._partitions[-1]
        if is_extracted_with_onnx(partition, self._device):
            graph = get_trunk_graph(partition)
            session, image = OnnxSession(graph), partition.example_image.numpy()
            return len(graph), min(
                timeit.repeat(lambda: session.run(image), number=1, repeat=_TIMING_REPEATS)
            )
        trunk = copy.deepcopy(partition.trunk).to(self._device)
        images = partition.example_image.repeat(_TIMED_GPU_BATCH_SIZE, 1, 1, 1).to(self._device)
        with use_ieee_float32():
            seconds = min(timeit.repeat(lambda: trunk(images)[-1].cpu(), number=1, repeat=_TIMING_REPEATS))
        return sum(parameter.nbytes for parameter in trunk.parameters()), seconds / len(images)

    def load_pooled_features(self, rows: Indices, deadline: float) -> list[Floats]:
        """Return several (rows, width) summaries of what the study's tails would read.

        Raises `TimeoutError` if feature extraction passes `deadline`, a value of `time.monotonic`.
        """
        dataset, last_partition = self.plan.dataset, self._partitions[-1]

        def extract_until_deadline(names: Sequence[str], views: Sequence[ImageView]) -> Iterator[int]:
            for increment in extract_to_cache(last_partition, self._device, names, views):
                if time.monotonic() > deadline:
                    raise TimeoutError
                yield increment

        views = [ImageView(dataset.images[row], intensity=dataset.intensity) for row in rows]
        names = dict.fromkeys(name for partition in self._partitions for name in partition.feature_names)
        with closing(Lease()) as lease, torch.no_grad(), use_ieee_float32():
            store = FeatureStore(last_partition, views, self._device, lease)
            store.ensure_cached(names, np.arange(len(rows)), extract_until_deadline)
            return [
                torch.cat(batches).numpy()
                for partition in self._partitions
                for batches in zip(*self._iter_pooled_batches(store, partition, len(rows)), strict=True)
            ]

    def _iter_pooled_batches(
        self, store: FeatureStore, partition: BackbonePartition, row_count: int
    ) -> Iterator[list[Tensor]]:
        """Yield, for each batch, the pooled features of one tail's inputs."""
        is_last = partition is self._partitions[-1]
        tail = partition.create_tail().to(self._device).eval()
        row_batches = np.array_split(np.arange(row_count), row_count // _BATCH_SIZE + 1)
        for batch in CachedFeatureLoader(store, partition, self._device).iter_batches(row_batches):
            if not isinstance(tail, TokenTail):
                pooled = [batch[-1]]
            elif is_last:
                pooled = [tail.compute_class_token(*batch)]
            else:
                block = partition.spec.tail_start + partition.spec.blocks - 1
                features = dict(zip(partition.feature_names, batch, strict=True))
                patches, scales = features[f"patches_{block}"], features.get(f"scales_{block}")
                pooled = pool_patches(
                    patches if scales is None else patches * scales[:, None], partition.trunk.grid
                )
            yield [features.cpu() for features in pooled]


def pool_patches(patches: Tensor, grid: tuple[int, int]) -> list[Tensor]:
    """Pool (B, tokens, D) `patches` into a coarse spatial grid, and into their mean and standard deviation.

    A trained tail attends to patches, so it finds layout and small details that the class token has lost.
    """
    patches = patches[:, -grid[0] * grid[1] :]  # Registers come first.
    coarse_grid = F.adaptive_avg_pool2d(patches.cpu().unflatten(1, grid).permute(0, 3, 1, 2), _GRID_SIZE)
    return [coarse_grid.flatten(1), torch.cat(torch.std_mean(patches, dim=1, correction=0), dim=1)]
