"""Setup for the processes that mtl-core owns: the command line's and the workers', never a caller's."""

import ctypes
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

# The parameters of mallopt(3), from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_POLL_INTERVAL = 0.2  # seconds


def raise_malloc_thresholds() -> None:
    """Make glibc retain freed memory. With another C library, do nothing.

    By default it returns each step's gradients to the system, and mapping them again takes a third more time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**28)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def call_on_process_exit(process: psutil.Process, callback: Callable[[], None]) -> None:
    """Call `callback` in a daemon thread when `process` has exited.

    A killed process can't terminate its children, so they have to poll it.
    """

    def wait_for_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_INTERVAL)
        callback()

    threading.Thread(target=wait_for_exit, daemon=True).start()
