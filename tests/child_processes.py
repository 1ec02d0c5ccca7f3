"""Waiting for processes without reaping them."""

import time
from contextlib import contextmanager, suppress

import psutil

TIMEOUT = 120  # seconds


def wait_for_exit(process):
    deadline = time.monotonic() + TIMEOUT
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@contextmanager
def wait_for_new_children():
    """After the block, wait until each process that it started has exited."""
    earlier_children = set(psutil.Process().children())
    yield
    for child in set(psutil.Process().children()) - earlier_children:
        wait_for_exit(child)
