"""Work that starts before it is needed, on cores that would otherwise be idle.

All of it only fills caches, so its errors are discarded and no result depends on it. The imports are
local, so that each process loads only what it runs.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.runtime.background_call import BackgroundCall
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.extensions import remove_extensions
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.resolved import TrunkSpec

_NICE_INCREMENT = 10


@contextmanager
def prefetch_during_imports(settings: TrainSettings) -> Iterator[None]:
    """Check the images and initialize the GPU while the block imports a training command, on one core."""
    with ExitStack() as stack:
        if "timm" not in sys.modules:  # Otherwise the block takes no time.
            if settings.data and get_usable_cpu_count() > 1:
                stack.enter_context(closing(BackgroundCall(cache_image_checks, remove_extensions(settings))))
            if (device := settings.device.replace("auto", "cuda")).startswith("cuda"):
                importlib.import_module("torch")  # Two threads importing one package can deadlock.
                stack.enter_context(ThreadPoolExecutor(1)).submit(_load_cuda_libraries, device)
        yield


def cache_image_checks(settings: TrainSettings) -> None:
    """Hash and fingerprint the images of local sources. A source that needs staging raises."""
    if hasattr(os, "nice"):
        os.nice(_NICE_INCREMENT)  # The parent's imports are the critical path.
    from mtl_core.data.inventory_builder import inspect_records
    from mtl_core.data.readers.sources import read_for_training

    inspect_records(read_for_training(settings))


def cache_trunk_graph(settings: TrainSettings, spec: TrunkSpec) -> None:
    """Load the backbone, and export the trunk of `spec` to the cache."""
    from mtl_core.features.extraction import get_trunk_graph
    from mtl_core.models.backbones import load_backbone
    from mtl_core.models.partition import BackbonePartition

    backbone = load_backbone(replace_settings(settings, image_size=spec.image_size), settings.seed)
    get_trunk_graph(BackbonePartition(backbone, spec))


def _load_cuda_libraries(device: str) -> None:
    """Create the CUDA context, and load cuBLAS and cuDNN, which each wait for their first call."""
    import torch

    if torch.cuda.is_available():
        ones = torch.ones(1, 8, 8, 8, dtype=torch.float16, device=device)
        torch.conv2d(ones @ ones, ones).cpu()
