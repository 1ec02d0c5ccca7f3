"""A disk cache for arrays that are expensive to compute."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtl_core.storage.cache import get_checks_directory, translate_cache_errors

type NamedArrays = dict[str, NDArray[Any]]


def load_or_compute_arrays(key: str, compute: Callable[[], NamedArrays]) -> NamedArrays:
    """Return the arrays cached under `key`, or compute and cache them. `key` must cover all their inputs."""
    path = get_checks_directory() / f"{key}.npz"
    # An .npz file has checksums. A missing or corrupt one raises any of a dozen exception types.
    with suppress(Exception), path.open("rb") as stream, np.load(stream) as archive:
        arrays = {name: archive[name] for name in archive["names"].tolist()}
        with suppress(OSError):
            os.utime(path)  # for LRU eviction
        return arrays
    arrays = compute()
    temporary_path = path.with_stem(uuid.uuid4().hex)
    with translate_cache_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(temporary_path, names=list(arrays), **arrays)  # type: ignore[arg-type]
        with suppress(PermissionError):  # On Windows, another run may be reading the same result.
            temporary_path.replace(path)
    return arrays
