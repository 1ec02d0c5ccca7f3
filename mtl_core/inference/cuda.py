"""Inference on an NVIDIA GPU, in batches, with ONNX Runtime's CUDA execution provider."""

import re
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .resources import get_usable_cpu_count
from .session import Arrays, OnnxSession, onnxruntime, submit_in_order

_PROVIDER = "CUDAExecutionProvider"
_MAX_BATCH_SIZE = 32
_MAX_BATCH_PIXELS = 32 * 224**2
_INSTALL_ADVICE = (
    'Run `pip uninstall onnxruntime` and `pip install "onnxruntime-gpu[cuda,cudnn]" onnx`, or use device cpu.'
)


class DeviceError(ValueError):
    """The requested device is invalid or unavailable."""


class CudaSession:
    """Runs a single-image graph in float32 batches. It never falls back to the CPU."""

    def __init__(self, graph_file: Path, device_index: int, threads: int | None = None) -> None:
        if _PROVIDER not in (providers := onnxruntime.get_available_providers()):
            raise DeviceError(f"device is cuda, but ONNX Runtime has only {providers}. {_INSTALL_ADVICE}")
        self._threads = threads or get_usable_cpu_count()
        self._session = _create_session(_build_batch_graph(graph_file), device_index)
        (graph_input,) = self._session.get_inputs()
        self._input_name, (_, height, width, _) = graph_input.name, graph_input.shape
        self.output_names = [graph_output.name for graph_output in self._session.get_outputs()]
        self._batch_size = min(max(_MAX_BATCH_PIXELS // (height * width), 1), _MAX_BATCH_SIZE)

    def submit[T](
        self, preprocess: Callable[[T], Sequence[NDArray[Any]]], items: Iterable[T]
    ) -> Generator[Future[Arrays], None, None]:
        """Yield a future for each item, as `OnnxSession.submit` does. Threads preprocess the next batch."""
        inputs = submit_in_order(lambda item: list(preprocess(item)), items, self._threads, self._batch_size)
        with closing(inputs):
            # Each future is awaited before the next is requested, since the last ones would be cancelled.
            for batch in batched(((future, future.exception()) for future in inputs), self._batch_size):
                rows = iter(self._run_batch([future.result()[0] for future, error in batch if not error]))
                for future, error in batch:
                    if not error:
                        future = Future()
                        future.set_result(next(rows))
                    yield future

    def _run_batch(self, images: Sequence[NDArray[Any]]) -> list[Arrays]:
        outputs = self._session.run(None, {self._input_name: np.concatenate(images)}) if images else []
        return [[output[row : row + 1] for output in outputs] for row in range(len(images))]


def open_session(graph_file: Path, device: str, threads: int | None = None) -> OnnxSession | CudaSession:
    """Open a bundle's graph on `cpu`, `cuda` or `cuda:INDEX`."""
    if device == "cpu":
        return OnnxSession(graph_file, threads)
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", str(device)):
        return CudaSession(graph_file, int(match[1] or 0), threads)
    raise DeviceError(f"device is {device!r}; expected cpu, cuda or cuda:INDEX.")


def _build_batch_graph(graph_file: Path) -> bytes:
    try:
        import onnx
    except ImportError:
        raise DeviceError("device is cuda, which needs the package onnx. Run `pip install onnx`.") from None
    from .graphs.batching import add_batch_axis
    from .graphs.dequantization import dequantize_linear_layers

    model = onnx.load_from_string(graph_file.read_bytes())
    dequantize_linear_layers(model.graph)  # The CUDA provider would leave dynamic quantization to the CPU.
    if reason := add_batch_axis(model):
        warnings.warn(f"The GPU runs this model one image at a time: {reason}.", stacklevel=1)
    return bytes(model.SerializeToString())


def _create_session(graph: bytes, device_index: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    # TF32 has 10 mantissa bits. The default, exhaustive search would run again for each batch size.
    provider_options = {"device_id": device_index, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    failure = f"device is cuda:{device_index}, but ONNX Runtime can't use that GPU"
    advice = f"Check it with `nvidia-smi`. If CUDA's libraries are missing: {_INSTALL_ADVICE}"
    try:
        onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
        session = onnxruntime.InferenceSession(
            graph, options, providers=[(_PROVIDER, provider_options)], enable_fallback=False
        )
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise DeviceError(f"{failure}: {' '.join(str(error).split())[:500]}\n{advice}") from error
    if _PROVIDER not in session.get_providers():  # A provider whose library doesn't load is only logged.
        raise DeviceError(f"{failure}. {advice}")
    return session
