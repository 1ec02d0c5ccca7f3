"""Temporary overrides of PyTorch's process-wide backend flags.

`torch.backends.cudnn.flags` can't be used: it raises once a caller has set `fp32_precision`, and blocks that
overlap in threads restore each other's values.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

# A setting for one operation overrides those for its backend and for all backends.
_OPERATION_KEYS = [
    f"{backend}.{operation}" for backend in ("cuda", "mkldnn") for operation in ("conv", "rnn", "matmul")
]


class _SharedContext:
    """A reference-counted context: the first thread to enter applies it, and the last to exit reverts it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context = create_context
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self._reference_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()


@contextmanager
def _override_fp32_precision() -> Iterator[None]:
    # The public getters resolve inheritance, so writing their values back would pin inherited settings.
    saved_state = torch.backends._get_fp32_precision_state(*_OPERATION_KEYS)
    ieee_state = dict.fromkeys(_OPERATION_KEYS, "ieee")
    try:
        # The legacy getters raise if they disagree with `fp32_precision`, and torch.export calls them, so
        # the legacy flags are overridden too. They can be read only once `fp32_precision` is a known value.
        torch.backends._set_fp32_precision_state(ieee_state)
        saved_state["float32_matmul_precision"] = torch.get_float32_matmul_precision()
        try:
            saved_state["cudnn_allow_tf32"] = torch.backends.cudnn.allow_tf32
        except RuntimeError:  # Only True disagrees with "ieee".
            saved_state["cudnn_allow_tf32"] = True
        legacy_state = {"float32_matmul_precision": "highest", "cudnn_allow_tf32": False}
        torch.backends._set_fp32_precision_state(legacy_state | ieee_state)
        yield
    finally:
        torch.backends._set_fp32_precision_state(saved_state)


@contextmanager
def _override_cudnn_algorithms() -> Iterator[None]:
    cudnn = torch.backends.cudnn
    saved_flags = cudnn.enabled, cudnn.deterministic, cudnn.benchmark
    try:
        cudnn.enabled, cudnn.deterministic, cudnn.benchmark = True, True, False
        yield
    finally:
        cudnn.enabled, cudnn.deterministic, cudnn.benchmark = saved_flags


_IEEE_FLOAT32 = _SharedContext(_override_fp32_precision)
_DETERMINISTIC_CUDNN = _SharedContext(_override_cudnn_algorithms)


def use_ieee_float32() -> AbstractContextManager[None]:
    """Keep cuDNN, cuBLAS and oneDNN from computing float32 operations in TF32 or bfloat16."""
    return _IEEE_FLOAT32


def use_deterministic_cudnn() -> AbstractContextManager[None]:
    """Restrict cuDNN to deterministic algorithms, selected without benchmarking."""
    return _DETERMINISTIC_CUDNN
