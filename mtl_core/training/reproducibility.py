"""Seeding of PyTorch's global random number generator, which all threads of a process share."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from mtl_core.models.backend_flags import use_deterministic_cudnn

_global_rng_lock = threading.RLock()


@contextmanager
def use_global_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generator and make cuDNN deterministic, then restore the caller's state.

    Only one thread at a time can be inside the block.
    """
    with (
        _global_rng_lock,
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        use_deterministic_cudnn(),
    ):
        torch.manual_seed(seed)
        yield


@contextmanager
def use_host_seed(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch on the CPU, as `use_global_seed` does."""
    with _global_rng_lock, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
