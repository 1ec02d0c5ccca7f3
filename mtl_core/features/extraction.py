"""Feature extraction: running the trunk on images, and writing its outputs to the cache.

On a CPU the exported trunk computes the features, so they equal the served model's. On CUDA, PyTorch computes
them in half precision. The batch size is 1 on a CPU and fixed on a GPU, so an image's features never depend
on the other images in its batch.
"""

import copy
import hashlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtl_core.features import segments
from mtl_core.features.view import ImageView
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.inference.session import OnnxSession
from mtl_core.models.backend_flags import use_deterministic_cudnn, use_ieee_float32
from mtl_core.models.depths import Trunk
from mtl_core.models.onnx_export import export_trunk
from mtl_core.models.onnx_graph import prune_trunk
from mtl_core.models.partition import BackbonePartition
from mtl_core.runtime.out_of_memory import translate_memory_errors
from mtl_core.storage.cache import get_trunk_directory, translate_cache_errors

FORMAT_VERSION = 2
_MAX_GPU_BATCH_SIZE = 64
_MAX_GPU_BATCH_PIXELS = 64 * 224**2
_PREFETCHED_BATCH_COUNT = 4

type FeatureBatch = Sequence[NDArray[Any]]  # one array per feature, each with a row per image


def extract_to_cache(
    partition: BackbonePartition,
    device: torch.device,
    feature_names: Sequence[str],
    views: Sequence[ImageView],
) -> Iterator[int]:
    """Extract the features of `views` into new cache segments, and yield the size of each finished batch."""
    if is_extracted_with_onnx(partition, device):
        batches = extract_with_onnx(partition, feature_names, views)
    else:
        batches = extract_with_torch(partition, device, feature_names, views)
    keys = (view.cache_key for view in views)
    keyed_batches = ((list(islice(keys, len(features[0]))), features) for features in batches)
    with translate_cache_errors(), translate_memory_errors():
        yield from segments.write_segments(
            get_feature_directory(partition, device), feature_names, keyed_batches
        )


def is_extracted_with_onnx(partition: BackbonePartition, device: torch.device) -> bool:
    """Return whether the exported trunk computes the cached features. An int8 trunk exists only in ONNX."""
    return device.type == "cpu" or partition.is_int8


def is_extracted_in_float16(partition: BackbonePartition, device: torch.device) -> bool:
    """Return whether the trunk runs under autocast. float16 has three more significant bits than bfloat16."""
    return device.type == "cuda" and not is_extracted_with_onnx(partition, device)


def extract_with_onnx(
    partition: BackbonePartition, feature_names: Sequence[str], views: Sequence[ImageView]
) -> Iterator[FeatureBatch]:
    """Yield each view's features, computed by the exported trunk on the CPU."""
    session = OnnxSession(prune_trunk(get_trunk_graph(partition), feature_names), intra_op_parallelism=False)

    def load_inputs(view: ImageView) -> list[NDArray[np.uint8]]:
        return [view.load_pixels(partition.spec.image_size)[None]]

    return session.map(load_inputs, views)


def extract_with_torch(
    partition: BackbonePartition,
    device: torch.device,
    feature_names: Sequence[str],
    views: Sequence[ImageView],
) -> Iterator[FeatureBatch]:
    """Yield batches of the views' features, computed on `device` while threads decode the next batches."""
    image_size = partition.spec.image_size
    batch_size = min(max(_MAX_GPU_BATCH_PIXELS // math.prod(image_size), 1), _MAX_GPU_BATCH_SIZE)
    images = np.zeros((batch_size, *image_size, 3), np.uint8)

    with ThreadPoolExecutor(get_usable_cpu_count()) as pool:
        pixels = pool.map(
            lambda view: view.load_pixels(image_size), views, buffersize=_PREFETCHED_BATCH_COUNT * batch_size
        )
        trunk = copy.deepcopy(partition.trunk).to(device)
        for batch in batched(pixels, batch_size, strict=False):
            np.stack(batch, out=images[: len(batch)])
            features = _run_trunk(partition, trunk, torch.from_numpy(images).to(device))
            yield [features[name][: len(batch)].cpu().numpy() for name in feature_names]


def get_trunk_graph(partition: BackbonePartition) -> bytes:
    """Return the ONNX graph of the trunk with all of its outputs, exporting it if it is not cached."""
    return get_or_export_graph(partition, "trunk", lambda: export_trunk(partition))


def has_trunk_graph(partition: BackbonePartition) -> bool:
    """Return whether the cache has a file for the trunk's graph, without verifying it."""
    return any(get_feature_directory(partition, torch.device("cpu")).glob("trunk.*.onnx"))


def get_or_export_graph(partition: BackbonePartition, name: str, export_graph: Callable[[], bytes]) -> bytes:
    """Return the cached graph `name`, or export and cache it.

    The file name contains the graph's SHA-256, so a corrupt file is detected and exported again.
    """
    directory = get_feature_directory(partition, torch.device("cpu"))
    with translate_cache_errors():
        for path in directory.glob(f"{name}.*.onnx"):
            try:
                graph = path.read_bytes()
                os.utime(path)
            except FileNotFoundError:  # evicted since the listing
                continue
            if path.name == _format_graph_file_name(name, graph):
                return graph
        graph = export_graph()
        directory.mkdir(parents=True, exist_ok=True)
        (directory / _format_graph_file_name(name, graph)).write_bytes(graph)
    return graph


def get_feature_directory(partition: BackbonePartition, device: torch.device) -> Path:
    """Return the cache directory for a trunk's features. Each device type rounds differently, so has one."""
    device_type = "cpu" if is_extracted_with_onnx(partition, device) else device.type
    precision = "-fp16" if is_extracted_in_float16(partition, device) else ""
    return get_trunk_directory(f"{partition.cache_key}-{device_type}{precision}-v{FORMAT_VERSION}")


def _run_trunk(partition: BackbonePartition, trunk: Trunk, images: Tensor) -> dict[str, Tensor]:
    """Return the outputs of `trunk`, the partition's on the device of `images`, by name."""
    with use_deterministic_cudnn(), use_ieee_float32():
        if is_extracted_in_float16(partition, images.device):
            dtypes = [example.dtype for example in partition.example_outputs.values()]
            outputs = _run_with_autocast(trunk, images, dtypes)
        else:
            outputs = trunk(images)
    return dict(zip(trunk.output_names, outputs, strict=True))


def _run_with_autocast(trunk: Trunk, images: Tensor, dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Run the trunk in float16, and cast its outputs to `dtypes`. An image that overflows gets float32's."""
    with torch.autocast(images.device.type, torch.float16):
        outputs = [output.to(dtype) for output, dtype in zip(trunk(images), dtypes, strict=True)]
    is_finite = torch.stack(
        [output.isfinite().flatten(1).all(dim=1) for output in outputs if output.is_floating_point()]
    ).all(dim=0)
    if is_finite.all():
        return outputs
    return [
        torch.where(is_finite.view(-1, *[1] * (output.dim() - 1)), output, float32_output)
        for output, float32_output in zip(outputs, trunk(images), strict=True)
    ]


def _format_graph_file_name(name: str, graph: bytes) -> str:
    return f"{name}.{hashlib.sha256(graph).hexdigest()}.onnx"
