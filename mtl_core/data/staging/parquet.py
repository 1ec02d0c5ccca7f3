"""Staging of Parquet files that have embedded images or Hub class names, and of sharded datasets."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from mtl_core.data.digests import get_file_identities
from mtl_core.data.readers.image_paths import walk_images
from mtl_core.data.staging.image_cells import is_image_cell
from mtl_core.data.staging.origins import Origin, get_source_name
from mtl_core.data.staging.stage import Stage, compute_stage_key
from mtl_core.data.staging.tables import (
    ROW_BATCH_SIZE,
    TABLE_FORMAT_VERSION,
    StagingOptions,
    TableShard,
    get_class_names,
    write_table,
)
from mtl_core.errors import MtlError
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.text_normalization import parse_split_name
from mtl_core.storage.cache import get_staging_directory
from mtl_core.storage.stage_snapshots import ORIGIN_FILE

_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+.*)?$")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def is_parquet_glob(path: Path) -> bool:
    return "*" in path.name and is_parquet(path)


def parse_hub_split_name(name: str) -> str | None:
    """Return the split for a name such as `validation`, or `partial-train` in the Hub's conversions."""
    return parse_split_name(name.removeprefix("partial-"))


def find_shards(source: Path) -> list[Path]:
    """Return the Parquet files for a file, a glob, or a directory (up to two levels down, as on the Hub)."""
    if source.is_file():
        return [source] if is_parquet(source) else []
    if not source.is_dir():
        return sorted(source.parent.glob(re.sub(r"\*+", "*", source.name))) if is_parquet_glob(source) else []
    candidates = (path for prefix in ("", "*/", "*/*/") for path in source.glob(f"{prefix}*.parquet"))
    return sorted(
        path
        for path in candidates
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(source).parts)
    )


def requires_staging(source: Path, shard_paths: Sequence[Path], options: StagingOptions) -> bool:
    """Return whether `source` must be staged as a table.

    A plain table is read directly, and a directory of image files may also contain Parquet files.
    """
    if not shard_paths or is_parquet_glob(source):
        return bool(shard_paths)
    if not source.is_dir():
        if (get_staging_directory() / _compute_key(source, shard_paths, options) / ORIGIN_FILE).exists():
            return True  # Inspecting even one image would read an entire Parquet page.
        shard = _open_shard(source, "")
        return bool(shard.image_columns or get_class_names(shard.features, options))
    if not any(walk_images(source)):
        return True
    with suppress(MtlError):
        shards = (_open_shard(path, "") for path in shard_paths)
        embedded_count = sum(shard.row_count for shard in shards if shard.image_columns)
        return sum(1 for _ in islice(walk_images(source), embedded_count)) < embedded_count
    return False


def stage_parquet(source: Path, shard_paths: Sequence[Path], options: StagingOptions) -> Path:
    """Stage the shards as one table, unless it is in the cache already, and return its path."""
    table_name = source.name.replace("*", "_")
    origin = Origin(get_source_name(source), table_name, str(_get_shard_directory(source)))
    splits = infer_shard_splits(source, shard_paths)
    with Stage(_compute_key(source, shard_paths, options)).lock() as stage:
        if not stage.is_complete():
            write_table(stage, origin, list(map(_open_shard, shard_paths, splits, strict=True)), options)
    return stage.directory / table_name


def infer_shard_splits(source: Path, shard_paths: Sequence[Path]) -> list[str]:
    """Return each shard's split, from names such as train-00000-of-00004.parquet or test/0000.parquet.

    Raise an `MtlError` if the shards belong to several datasets, or if only some of them have a split.
    """
    base_directory = _get_shard_directory(source)
    splits, dataset_directories = [], set()
    for path in shard_paths:
        directories = path.relative_to(base_directory).parts[:-1]
        stem = _SHARD_NUMBER.sub("", path.stem)
        candidates = map(parse_hub_split_name, [stem, re.split(r"[-_.]", stem)[-1], *directories])
        splits.append(next(filter(None, candidates), ""))
        dataset_parts = [directory for directory in directories if not parse_hub_split_name(directory)]
        dataset_directories.add(base_directory.joinpath(*dataset_parts))
    if len(dataset_directories) > 1:
        raise MtlError(
            f"{source} contains several Parquet datasets. "
            f"Pass one of: {format_list(sorted(dataset_directories), 8)}."
        )
    if any(splits) and not all(splits):
        assigned_path, unassigned_path = shard_paths[splits.index(max(splits))], shard_paths[splits.index("")]
        pattern = assigned_path.with_name(f"{_SHARD_NUMBER.sub('', assigned_path.stem)}*.parquet")
        raise MtlError(
            f"{unassigned_path} has no split in its name, but {assigned_path.name} has. Pass each split as "
            f"a glob, as in --data '{pattern}', and likewise --val and --test."
        )
    return splits


def _get_shard_directory(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _compute_key(source: Path, shard_paths: Sequence[Path], options: StagingOptions) -> str:
    return compute_stage_key(TABLE_FORMAT_VERSION, str(source), options, *get_file_identities(shard_paths))


def _open_shard(path: Path, split: str) -> TableShard:
    """Read the shard's schema. Its rows are read lazily."""
    with _open_parquet(path) as parquet:
        schema, row_count = parquet.schema_arrow, parquet.metadata.num_rows
    features = {}
    with suppress(KeyError, TypeError, ValueError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    image_columns = [
        field.name for field in schema if "binary" in str(field.type) and _is_image_column(path, field.name)
    ]
    return TableShard(split, row_count, _iter_batches(path), image_columns, features)


def _is_image_column(path: Path, column: str) -> bool:
    batches = _iter_batches(path, [column], batch_size=1)
    cells = (cell for batch in batches for cell in batch[column] if cell is not None)
    return any(map(is_image_cell, islice(cells, ROW_BATCH_SIZE)))


def _iter_batches(
    path: Path, columns: list[str] | None = None, batch_size: int = ROW_BATCH_SIZE
) -> Iterator[dict[str, list[Any]]]:
    with _open_parquet(path) as parquet:
        for batch in parquet.iter_batches(batch_size, columns=columns, use_threads=False):
            yield batch.to_pydict()


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default an entire row group is read into memory, and pandas writes all rows as one group.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as parquet:
            yield parquet
    except (pyarrow.ArrowException, ValueError, OverflowError, OSError) as error:
        raise MtlError(f"{path} can't be read as Parquet ({error}). Download or save it again.") from None
    finally:
        pyarrow.default_memory_pool().release_unused()
