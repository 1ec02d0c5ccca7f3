"""A simulated CUDA or MPS device, which computes on the CPU and raises where the real device would.

A tensor is on the device if its storage has a marker attribute. Every torch function, in every thread, goes
through `_DeviceMode`. Kernels and their rounding, streams, CUDA graphs and the operations of a backward pass
are not simulated.
"""

import threading
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # Optimizers import it lazily, and the import would query the simulated device.
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode_temporarily

from mtl_core.models import devices
from mtl_core.training import learner_batch

_RealGenerator = torch.Generator
_RealAutocast = torch.autocast
_real_export = torch.onnx.export
_real_thread_run = threading.Thread.run

_CPU = torch.device("cpu")
_CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "view_as",
    "expand_as",
    "reshape_as",
}


class SimulatedDevice:
    """A context in which PyTorch lists one device of `device_type`.

    With `error_message`, creating any tensor on it raises that message. With `max_tensor_bytes`, a larger
    tensor raises an out-of-memory error.
    """

    def __init__(self, device_type="cuda", error_message=None, max_tensor_bytes=None):
        self.device = torch.device(device_type, 0)
        self.error_message = error_message
        self.max_tensor_bytes = max_tensor_bytes
        self.called_functions = set()  # the names of the functions that ran on the device

    def __enter__(self):
        self._exit_stack = ExitStack()
        devices._is_usable.cache_clear()
        self._exit_stack.callback(devices._is_usable.cache_clear)
        for target, attribute, replacement in self._iter_patches():
            self._exit_stack.enter_context(patch.object(target, attribute, replacement))
        self._exit_stack.enter_context(_DeviceMode(self))
        return self

    def __exit__(self, *exception_info):
        self._exit_stack.close()

    def _iter_patches(self):
        device_type, thread_state = self.device.type, threading.local()
        is_cuda = device_type == "cuda"

        class Generator(_RealGenerator):
            def __new__(cls, device="cpu"):
                return super().__new__(cls)

            def __init__(self, device="cpu"):
                self.is_on_device = torch.device(device).type == device_type

        class Autocast(_RealAutocast):
            def __init__(self, device_type, *args, **kwargs):
                super().__init__("cpu", *args, **kwargs)

        def run_thread(thread):
            with _DeviceMode(self):
                _real_thread_run(thread)

        def export(module, example_inputs, **kwargs):
            tensors = [*module.state_dict().values(), *example_inputs]
            assert not any(map(_is_on_device, tensors)), "ONNX export requires CPU tensors."
            with _pop_mode_temporarily(), patch.object(thread_state, "is_exporting", True, create=True):
                return _real_export(module, example_inputs, **kwargs)

        def is_cuda_available():
            return is_cuda and not hasattr(thread_state, "is_exporting")

        yield torch, "Generator", Generator
        yield torch, "autocast", Autocast
        yield threading.Thread, "run", run_thread
        yield torch.onnx, "export", export
        yield torch.accelerator, "current_accelerator", lambda check_available=False: None
        yield torch.backends.mps, "is_available", lambda: not is_cuda
        yield torch.cuda, "is_available", is_cuda_available
        yield torch.cuda, "device_count", lambda: int(is_cuda_available())
        if is_cuda:
            yield learner_batch, "supports_capture", lambda device: False
            yield torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=2**33)
            yield torch.cuda, "is_bf16_supported", lambda including_emulation=True: True
            yield torch.cuda, "is_current_stream_capturing", lambda: False
            yield torch.cuda, "synchronize", lambda device=None: None
            yield torch.cuda, "get_rng_state", lambda device: None
            yield torch.cuda, "set_rng_state", lambda state, device: None


class _DeviceMode(TorchFunctionMode):
    """Tracks which tensors are on the simulated device, and enforces PyTorch's cross-device rules."""

    def __init__(self, simulation: SimulatedDevice):
        super().__init__()
        self._simulation = simulation
        self._device = simulation.device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._get_attribute(function, *args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._transfer_tensor(name, args[0], args[1:], kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        tensors = list(_iter_tensors([args[:1] if name == "__deepcopy__" else args, kwargs]))
        runs_on_device = any(map(_is_on_device, tensors))
        if kwargs.get("device") is not None:
            runs_on_device, kwargs["device"] = self._is_simulated(kwargs["device"]), _CPU
            if name in ("as_tensor", "asarray") and tensors and _is_on_device(tensors[0]) != runs_on_device:
                return self._mark_tensors(function(*args, **kwargs).clone(), runs_on_device)
        elif runs_on_device:
            self._check_operands(name, args, tensors)
        if kwargs.get("generator") and getattr(kwargs["generator"], "is_on_device", False) != runs_on_device:
            raise RuntimeError(f"{name}: the generator and the tensor are on different devices.")
        result = function(*args, **kwargs)
        if runs_on_device:
            self._simulation.called_functions.add(name)
        return result if name in _CROSS_DEVICE_FUNCTIONS else self._mark_tensors(result, runs_on_device)

    def _check_operands(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self._device} device type tensor to numpy.")
        if name in ("__getitem__", "__setitem__") and _is_on_device(args[0]):
            return  # The indices and the assigned value may be on the CPU.
        # A scalar may be on the CPU too, unless an in-place operation writes to it.
        in_place_targets = tensors[:1] if name.endswith("_") and not name.endswith("__") else []
        operands = [tensor for tensor in tensors if tensor.dim()] + in_place_targets
        if name not in _CROSS_DEVICE_FUNCTIONS and not all(map(_is_on_device, operands)):
            raise RuntimeError(
                f"{name}: expected all tensors on device {self._device}, but one is on the CPU."
            )

    def _get_attribute(self, getter, tensor):
        value, name = getter(tensor), getattr(getter.__self__, "__name__", "")
        if not _is_on_device(tensor):
            return value
        if name == "device":
            return self._device
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{self._device.type}"
        return self._mark_tensors(value, True)  # Autograd creates gradients outside this mode.

    def _transfer_tensor(self, name, tensor, args, kwargs):
        force_copy, is_source_on_device = kwargs.pop("copy", False), _is_on_device(tensor)
        if name in ("cpu", "cuda"):
            is_result_on_device, dtype = self._is_simulated(name), None
        elif args and isinstance(args[0], Tensor):
            is_result_on_device, dtype = _is_on_device(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            is_result_on_device = is_source_on_device if device is None else self._is_simulated(device)
        result = tensor.to(
            dtype or tensor.dtype,
            copy=force_copy or is_result_on_device != is_source_on_device,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        return self._mark_tensors(result, is_result_on_device)

    def _is_simulated(self, device):
        device = torch.device(device)
        assert device.type in ("cpu", "meta", self._device.type) and not device.index, (
            f"{device} is unavailable."
        )
        return device.type == self._device.type

    def _mark_tensors(self, result, is_on_device):
        simulation = self._simulation
        for tensor in _iter_tensors(result) if is_on_device else ():
            if simulation.error_message:
                raise RuntimeError(simulation.error_message)
            if self._device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
            if simulation.max_tensor_bytes and tensor.nbytes > simulation.max_tensor_bytes:
                raise RuntimeError(f"{self._device.type.upper()} backend out of memory.")
            tensor.untyped_storage().is_on_device = True
        return result


def _is_on_device(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(tensor.untyped_storage(), "is_on_device")


def _iter_tensors(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_tensors(item)
