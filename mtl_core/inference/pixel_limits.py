"""Limits on the pixel count of one image, and of all images that are decoded concurrently."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from .resources import read_memory_limit

MAX_PIXELS = 250_000_000

_MAX_CONCURRENT_PIXELS = 64_000_000
_PEAK_BYTES_PER_PIXEL = 8  # during mode conversion
_DECODING_MEMORY_FRACTION = 0.25


def get_max_concurrent_pixels() -> int:
    """Return how many pixels may be decoded concurrently within the cgroup's memory limit."""
    memory_budget = read_memory_limit() * _DECODING_MEMORY_FRACTION
    return int(min(_MAX_CONCURRENT_PIXELS, memory_budget / _PEAK_BYTES_PER_PIXEL))


class PixelSemaphore:
    """A weighted semaphore on the pixels being decoded. An image above the capacity is decoded alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = self._available = capacity
        self._condition = threading.Condition()

    @contextmanager
    def acquire(self, pixel_count: int) -> Iterator[None]:
        pixel_count = min(pixel_count, self._capacity)
        with self._condition:
            self._condition.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._available += pixel_count
                self._condition.notify_all()


class PillowLimitOverride:
    """Raises Pillow's process-wide `MAX_IMAGE_PIXELS` to `MAX_PIXELS`, only while an image is being read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = 0
        self._original_limit: int | None = None

    @contextmanager
    def apply(self) -> Iterator[None]:
        with self._lock:
            self._active_count += 1
            # A sufficient limit isn't saved: another model's copy of this module may have raised it.
            if (limit := Image.MAX_IMAGE_PIXELS) is not None and limit < MAX_PIXELS:
                self._original_limit, Image.MAX_IMAGE_PIXELS = limit, MAX_PIXELS
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                if not self._active_count and self._original_limit is not None:
                    Image.MAX_IMAGE_PIXELS, self._original_limit = self._original_limit, None
