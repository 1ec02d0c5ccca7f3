"""Blocking requests that have no timeout until the command is cancelled, and a short one after that.

Python can't interrupt a request in another thread. So a request runs in a daemon thread, which is abandoned
when the timeout expires.
"""

import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context

from mtl_core.errors import StoreError

SHUTDOWN_TIMEOUT = 4.0  # seconds; enough for a responsive server, so that runs are still closed
REQUEST_THREAD_NAME = "mtl-request"
_POLL_INTERVAL = 0.2  # seconds

_cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


def run_with_cancellation[T](cancel_event: threading.Event, function: Callable[[], T]) -> T:
    """Call `function`, whose requests time out once `cancel_event` is set.

    This is for worker threads, which never receive KeyboardInterrupt.
    """
    with _cancel_event.set(cancel_event):
        return function()


def call_interruptibly[T](request: Callable[[], T]) -> T:
    """Call a `request` that KeyboardInterrupt aborts when it runs in the main thread.

    It gets a separate thread only under `run_with_cancellation`, or during the cleanup after Ctrl-C.
    """
    if _cancel_event.get() is None and not _is_handling_interrupt():
        return request()
    return call_with_timeout(request)


def call_with_timeout[T](request: Callable[[], T], timeout: float = math.inf) -> T:
    """Call `request` in a daemon thread, and raise StoreError after `timeout` seconds.

    Cancellation shortens the remaining time to `SHUTDOWN_TIMEOUT`. Even without a `timeout`, this suits a
    request that would go on waiting for its own threads after Ctrl-C.
    """
    future = Future[T]()
    cancel_event = _cancel_event.get()

    def run_request() -> None:
        _cancel_event.set(None)  # Nested requests need no further thread.
        try:
            future.set_result(request())
        except BaseException as error:
            future.set_exception(error)

    context = copy_context()
    threading.Thread(target=run_request, context=context, name=REQUEST_THREAD_NAME, daemon=True).start()
    start_time = time.monotonic()
    deadline = start_time + timeout
    while not wait([future], _POLL_INTERVAL).done:
        now = time.monotonic()
        if _is_handling_interrupt() or (cancel_event and cancel_event.is_set()):
            deadline = min(deadline, now + SHUTDOWN_TIMEOUT)
        if now > deadline:
            raise StoreError(f"The request to the store timed out after {now - start_time:.1f} s.")
    return future.result()


def has_pending_requests() -> bool:
    """Return whether a request is still running. A normal exit would wait for any thread pool within it."""
    return any(thread.name == REQUEST_THREAD_NAME for thread in threading.enumerate())


def _is_handling_interrupt() -> bool:
    return isinstance(sys.exception(), KeyboardInterrupt)
