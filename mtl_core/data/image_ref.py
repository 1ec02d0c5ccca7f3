"""A picklable reference to a validated image file."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from mtl_core.data.digests import DigestCache, invalidate_digests
from mtl_core.data.staging.origins import find_origin, get_source_name
from mtl_core.errors import StoreError
from mtl_core.inference.resources import get_usable_cpu_count

_HASH_BATCH_SIZE = 1024


@dataclass(frozen=True, slots=True)
class ImageRef:
    """An image's local path, and the digest that its file had when it was validated."""

    path: str  # absolute; inside the cache if its source was staged
    digest: str  # SHA-256 of the file, in hex

    @property
    def name(self) -> str:
        """The image's path or URL in the user's source."""
        return get_source_name(self.path)

    @property
    def short_name(self) -> str:
        """The parent directory and the file name, without the rest of the local path."""
        return "/".join(Path(self.name).parts[-2:])

    def read_bytes(self) -> bytes:
        """Read the file. Raise a `StoreError` if it is unreadable or no longer matches `digest`."""
        try:
            content = Path(self.path).read_bytes()
        except OSError as error:
            raise StoreError(f"{self.name} can no longer be read: {error.strerror}.") from None
        if hashlib.sha256(content).hexdigest() != self.digest:
            if find_origin(self.path):  # A new mtime makes the next run stage the corrupt file again.
                with suppress(OSError):
                    os.utime(self.path)
            invalidate_digests()  # A failing disk changes bytes but no timestamps.
            raise StoreError(f"{self.name} changed while the command was running. Run it again.")
        return content


def verify_image_digests(images: Sequence[ImageRef]) -> bool:
    """Return whether every image's file still exists and matches its digest."""
    with ThreadPoolExecutor(get_usable_cpu_count()) as pool:
        digest_cache = DigestCache(pool)
        for batch in batched(images, _HASH_BATCH_SIZE, strict=False):
            results = digest_cache.hash_files([Path(image.path) for image in batch])
            if [result.digest for result in results] != [image.digest for image in batch]:
                return False
    return True
