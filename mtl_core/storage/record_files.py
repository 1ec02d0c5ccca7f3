"""Random access to a file of fixed-size records, without mmap, whose pages count as process memory."""

import os
from collections.abc import Iterable
from pathlib import Path


def read_records(path: Path, record_size: int, indices: Iterable[int]) -> list[bytes]:
    """Return the records at `indices`. One that passes the end of the file is truncated or empty."""
    with path.open("rb", buffering=0) as file:
        if hasattr(os, "pread"):
            descriptor = file.fileno()
            return [os.pread(descriptor, record_size, index * record_size) for index in indices]
        records = []
        for index in indices:
            file.seek(index * record_size)
            records.append(file.read(record_size))
        return records
