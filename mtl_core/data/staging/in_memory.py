"""Staging of a pandas DataFrame, or a Hugging Face Dataset or DatasetDict."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mtl_core.data.staging.image_cells import (
    get_image_name,
    get_pixel_state,
    is_image_cell,
    load_zipped_images,
    read_source_bytes,
)
from mtl_core.data.staging.origins import Origin
from mtl_core.data.staging.stage import Stage, compute_stage_key
from mtl_core.data.staging.tables import (
    ROW_BATCH_SIZE,
    TABLE_FORMAT_VERSION,
    StagingOptions,
    TableShard,
    write_table,
)
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import parse_split_name
from mtl_core.settings.types import IN_MEMORY_URL_PREFIX, is_in_memory_table
from mtl_core.storage.stage_snapshots import DISPOSABLE_MARKER

# `datasets` reports the builder as the name of a dataset that was loaded from files.
_BUILDER_NAMES = ("parquet", "imagefolder", "csv", "json", "arrow", "generator", "webdataset")


def stage_in_memory(table: Any, options: StagingOptions) -> str:
    """Stage `table`, and return the URL that represents it in settings. Equal content gets the same URL."""
    import pandas as pd  # Slow to import, and not needed for any other source.

    identity: object
    if isinstance(table, pd.DataFrame):
        name, shards = "DataFrame", [_convert_dataframe(table)]
        identity = _hash_shard(_convert_dataframe(table))
    else:
        datasets = _list_split_datasets(table)
        name = _get_dataset_name(datasets[0][1])
        shards = [_convert_dataset(dataset, split) for split, dataset in datasets]
        identity = [  # `_fingerprint` hashes the functions that were applied, but not their results.
            (split, dataset.features.to_dict(), _hash_shard(_convert_dataset(dataset, split)))
            for split, dataset in datasets
        ]
    if not any(shard.row_count for shard in shards):
        raise MtlError(f"The {name} has no rows. Pass one row for each image.")
    key = compute_stage_key(TABLE_FORMAT_VERSION, identity, options, Path.cwd())
    url = f"{IN_MEMORY_URL_PREFIX}{key}/{name}"
    with Stage(key).lock() as stage:
        if not stage.is_complete():
            write_table(stage, Origin(url, name, str(Path.cwd())), shards, options)
            (stage.directory / DISPOSABLE_MARKER).touch()
    return url


def _convert_dataframe(frame: Any) -> TableShard:
    if any(frame.index.names) or frame.index.inferred_type == "string":  # The index may contain the paths.
        is_redundant = set(frame.index.names) <= set(frame.columns)
        frame = frame.reset_index(drop=is_redundant, allow_duplicates=True)
    names = list(map(str, frame.columns))
    if duplicate_names := {name for name in names if names.count(name) > 1}:
        raise MtlError(
            f"The DataFrame has duplicate column names: {format_list(sorted(duplicate_names))}. Make them "
            "unique."
        )
    columns = {name: frame.iloc[:, index] for index, name in enumerate(names)}

    def iter_batches() -> Iterator[dict[str, list[Any]]]:
        iterators = {name: zip(column, column.isna(), strict=True) for name, column in columns.items()}
        for _ in range(0, len(frame), ROW_BATCH_SIZE):
            yield {
                name: [None if is_na else _to_builtin(cell) for cell, is_na in islice(cells, ROW_BATCH_SIZE)]
                for name, cells in iterators.items()
            }

    image_columns = [
        name
        for name, column in columns.items()
        if any(is_image_cell(cell) for cell in column.dropna() if not isinstance(cell, str | int | float))
    ]
    return TableShard("", len(frame), load_zipped_images(iter_batches(), image_columns), image_columns, {})


def _to_builtin(cell: object) -> object:
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    if isinstance(cell, np.ndarray | np.generic):
        return cell.tolist()
    if isinstance(cell, set | frozenset):
        return sorted(map(_to_builtin, cell), key=str)
    if isinstance(cell, memoryview):
        return bytes(cell)
    return list(map(_to_builtin, cell)) if isinstance(cell, list | tuple) else cell


def _hash_shard(shard: TableShard) -> str:
    """Return the SHA-256 of the shard's cells. This consumes its batches."""
    hasher = hashlib.sha256()

    def add_value(value: object) -> None:
        if isinstance(value, Image.Image):
            add_value([get_image_name(value), read_source_bytes(value) or list(get_pixel_state(value))])
        elif isinstance(value, list | dict):
            hasher.update(f"{type(value).__name__} {len(value)}:".encode())
            for element in value if isinstance(value, list) else map(list, value.items()):
                add_value(element)
        else:
            content = value if isinstance(value, bytes | bytearray) else ascii(value).encode()
            hasher.update(f"{type(value).__name__} {len(content)}:".encode() + content)

    for batch in shard.batches:
        add_value(batch)
    return hasher.hexdigest()


def _list_split_datasets(table: Any) -> list[tuple[str, Any]]:
    """Return (split, Dataset) pairs. A sole Dataset has the split ""."""
    datasets = list(table.values()) if isinstance(table, Mapping) else [table]
    if not datasets or not all(is_in_memory_table(item) and hasattr(item, "num_rows") for item in datasets):
        raise MtlError(
            f"This {type(table).__name__} is empty or streamed, and can't be read. Load it without "
            "streaming=True, or take a subset: datasets.Dataset.from_list(list(stream.take(10_000)))."
        )
    if len(datasets) == 1:
        return [("", datasets[0])]
    if unknown_splits := [name for name in table if not parse_split_name(str(name))]:
        raise MtlError(
            f"The DatasetDict has splits other than train, val and test: {format_list(unknown_splits)}. "
            "Pass the splits separately, as in tune(splits['train'], test=splits['test'])."
        )
    return [(str(parse_split_name(str(name))), dataset) for name, dataset in table.items()]


def _get_dataset_name(dataset: Any) -> str:
    name = dataset.info.dataset_name
    is_usable = name and name not in _BUILDER_NAMES and name.replace("-", "_").isidentifier()
    return name if is_usable else "Dataset"


def _convert_dataset(dataset: Any, split: str) -> TableShard:
    arrow_dataset = dataset.with_format("arrow")  # This format decodes no image.
    features = dataset.features.to_dict()
    first_batch = arrow_dataset[:ROW_BATCH_SIZE].to_pydict()
    image_columns = [
        name
        for name, feature in features.items()
        if (isinstance(feature, dict) and feature.get("_type") == "Image")
        or any(map(is_image_cell, first_batch[name]))
    ]
    batches = (batch.to_pydict() for batch in arrow_dataset.iter(ROW_BATCH_SIZE))
    return TableShard(
        split, len(dataset), load_zipped_images(batches, image_columns), image_columns, features
    )
