"""CUDA graphs, which launch all kernels of a training step at once."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from mtl_core.runtime import progress


def supports_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CapturedFunction:
    """Calls the bound `method` once for each combination of input shapes, and then replays its kernels.

    The method must not synchronize, and must sample from `generator` alone. Every other tensor that it
    uses, gradients included, must keep its address. Once a capture has failed, new shapes run eagerly.
    """

    def __init__(self, method: Callable[..., Tensor], generator: torch.Generator) -> None:
        # The method's object owns this one. A reference cycle would keep the GPU memory of both allocated.
        self._get_method, self._generator = weakref.WeakMethod(method), generator
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._has_failed = False

    def __call__(self, *inputs: Tensor) -> Tensor:
        shapes, method = tuple(tensor.shape for tensor in inputs), self._get_method()
        assert method
        if captured := self._graphs.get(shapes):
            for destination, source in zip(captured.inputs, inputs, strict=True):
                destination.copy_(source)
            captured.graph.replay()
            return captured.output.clone()
        if self._has_failed:
            return method(*inputs)
        output = _warm_up(method, inputs)
        try:
            self._graphs[shapes] = _capture_graph(method, inputs, self._generator)
        except RuntimeError as error:  # A capture runs no kernel, so the gradients are the warm-up's.
            self._has_failed = True
            _log_failure(str(error).strip().partition("\n")[0].rstrip("."))
        return output


def _warm_up(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """Run `function` on the capture stream, so that it allocates whatever it keeps before a capture."""
    device = inputs[0].device
    stream, caller_stream = _get_capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(caller_stream)
    with torch.cuda.stream(stream):
        output = function(*inputs)
    caller_stream.wait_stream(stream)
    return output


def _capture_graph(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], generator: torch.Generator
) -> _Graph:
    """Record the kernels of `function` without running them."""
    device, static_inputs = inputs[0].device, [tensor.clone() for tensor in inputs]
    with torch.cuda.device(device), _disable_garbage_collection():
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.16":  # Later versions register a generator on its first use, and warn here.
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=_get_capture_stream(device), capture_error_mode="thread_local"):
            return _Graph(graph, static_inputs, function(*static_inputs))


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """A finalizer that calls CUDA, such as another graph's, can invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache  # Each batch of trials would repeat the message.
def _log_failure(cause: str) -> None:
    progress.log_info(f"Training continues without CUDA graphs, which is slower. Capture failed: {cause}.")


@cache  # cuBLAS keeps a workspace for each stream that it has seen.
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
