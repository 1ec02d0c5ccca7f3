"""Allocation of CPU cores to concurrent trials. One step on cached features is too small to use them all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mtl_core.inference.resources import get_usable_cpu_count

_MAX_CONCURRENT_TRIALS = 4  # Trials contend for the GIL, and each holds a network in memory.
_DEFAULT_TORCH_THREAD_COUNT = torch.get_num_threads()


def get_trial_concurrency(cached: bool, device: str) -> int:
    """Return how many trials run in threads: several on cached features on a CPU, and otherwise one."""
    return min(get_usable_cpu_count(), _MAX_CONCURRENT_TRIALS) if cached and device == "cpu" else 1


def get_threads_per_trial(concurrency: int = 1) -> int:
    """Return each trial's thread count. A single trial gets PyTorch's default, which omits hyperthreads."""
    return (
        get_usable_cpu_count() // concurrency
        if concurrency > 1
        else min(_DEFAULT_TORCH_THREAD_COUNT, get_usable_cpu_count())
    )


@contextmanager
def use_thread_count(thread_count: int) -> Iterator[None]:
    """Set PyTorch's intra-op thread count for the calling thread, and for threads started in the block.

    The count determines the summation order, so a trial's settings store it for `mtl train` to reproduce.
    """
    previous_count = torch.get_num_threads()
    torch.set_num_threads(min(thread_count, get_usable_cpu_count()))
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
