"""Selection of the training device, its compute dtype, and a micro-batch size that fits its memory."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from mtl_core.errors import MtlError
from mtl_core.inference.resources import read_memory_limit
from mtl_core.runtime import progress

_MAX_HOST_MEMORY_BUDGET = 2**30  # bytes
_MIN_MICRO_BATCH_SIZE = 4


def select_device(setting: str, on_pixels: bool = False) -> torch.device:
    """Resolve the `device` setting to a device that has been verified to compute.

    `auto` selects MPS only for training on pixels. On cached features, the CPU has the int8 trunk and
    concurrent trials.
    """
    if setting == "auto":
        candidates = ("cuda", "mps") if on_pixels else ("cuda",)
        usable_types = (name for name in candidates if _count_devices(name) and _is_usable(name))
        return torch.device(next(usable_types, "cpu"))
    device = torch.device(setting)
    if (device.index or 0) >= (device_count := _count_devices(device.type)):
        raise MtlError(
            f"device {setting} is not available: the number of {device.type} devices is {device_count}. "
            "Pass --device auto."
        )
    if device.type != "cpu" and (error := _find_compute_error(setting)):
        raise MtlError(f"PyTorch can't compute on device {setting}: {error}. Pass --device cpu.")
    return device


def count_gpus() -> int:
    """Return the number of visible CUDA devices."""
    return torch.cuda.device_count()


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Transfer an array to a device, asynchronously on CUDA. MPS would read it after it had been freed."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def select_training_dtype(device: torch.device, precision: str) -> torch.dtype:
    """Return bfloat16 if `precision` allows it and the device has it natively. Emulation is slower."""
    if precision == "fp32" or device.type == "mps":
        return torch.float32
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def get_memory_budget(device: torch.device) -> int:
    """Return the bytes available for activations. It depends on total, not free, memory, so runs repeat."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory) // 3
    return min(int(min(psutil.virtual_memory().total, read_memory_limit())) // 8, _MAX_HOST_MEMORY_BUDGET)


def estimate_micro_batch_size(network: nn.Module, two_image_batch: Sequence[Tensor], budget: int) -> int:
    """Estimate how many images fit in `budget` bytes, from the tensors that autograd saves for two."""
    parameter_addresses = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    saved_bytes: dict[int, int] = {}  # by storage address

    def record_saved_tensor(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in parameter_addresses:
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        network.eval()(*(feature.to(torch.float32, copy=True) for feature in two_image_batch))
    return max(2 * budget // max(sum(saved_bytes.values()), 1), _MIN_MICRO_BATCH_SIZE)


def _count_devices(device_type: str) -> int:
    if device_type == "cuda":
        return count_gpus() if torch.cuda.is_available() else 0
    return int(device_type == "cpu" or torch.backends.mps.is_available())


@cache  # A run must stay on one device, and report the fallback once.
def _is_usable(device_name: str) -> bool:
    if error := _find_compute_error(device_name):
        progress.log_info(f"This runs on the CPU, since PyTorch can't compute on {device_name}: {error}.")
    return not error


def _find_compute_error(device_name: str) -> str | None:
    """Run a small computation on the device, and return the first line of its error, if any.

    PyTorch also lists a GPU that it has no kernels for, and an MPS device that can't allocate.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 4, 4, device=device_name)
            torch.conv2d(ones @ ones, ones).cpu()
    except Exception as error:  # CUDA's deferred initialization raises other classes than RuntimeError.
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return None
