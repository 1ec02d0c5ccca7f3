"""Detection of failed allocations, which most libraries and devices report only in an error's message."""

from collections.abc import Iterator
from contextlib import contextmanager

from mtl_core.errors import MtlError

_ALLOCATION_FAILURE_MARKERS = (
    "out of memory",  # CUDA and MPS
    "DefaultCPUAllocator",  # PyTorch on a CPU
    "Invalid buffer size",  # MPS, for one tensor
    "ALLOC_FAILED",  # cuBLAS and cuDNN
    "Failed to allocate memory",  # ONNX Runtime
    "Cannot allocate memory",  # ENOMEM
    "bad_alloc",
    "bad allocation",
)
_GPU_MARKERS = ("CUDA", "MPS", "ALLOC_FAILED", "buffer size")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        marker in str(error) for marker in _ALLOCATION_FAILURE_MARKERS
    )


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Replace an out-of-memory error of any library with an MtlError that names the settings to reduce."""
    try:
        yield
    except MtlError:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        is_gpu_error = any(marker in str(error) for marker in _GPU_MARKERS)
        alternative = "--device cpu" if is_gpu_error else "fewer threads, as with OMP_NUM_THREADS=1"
        raise MtlError(
            f"Out of memory. Use a smaller --batch-size, --image-size or backbone, or {alternative}."
        ) from None
