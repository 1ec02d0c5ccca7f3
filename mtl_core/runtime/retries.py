"""Retrying a request that may fail transiently."""

import time
from collections.abc import Callable, Iterable


def call_with_retries[T](
    request: Callable[[], T], delays: Iterable[float], is_retryable: Callable[[Exception], bool]
) -> T:
    """Call `request`, and again after each of `delays` (seconds) while it raises a retryable error."""
    for delay in delays:
        try:
            return request()
        except Exception as error:
            if not is_retryable(error):
                raise
        time.sleep(delay)
    return request()
