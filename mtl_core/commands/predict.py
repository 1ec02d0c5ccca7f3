"""The `predict` command: run a model on new images."""

import os
from collections.abc import Iterable, Iterator
from itertools import batched, chain, tee
from pathlib import Path
from typing import Any

import pandas as pd

from mtl_core.data.item_rows import ItemRows, read_item_rows
from mtl_core.data.readers.image_paths import ImageLocator, has_image_suffix, walk_images
from mtl_core.data.readers.locations import validate_location
from mtl_core.data.readers.side_files import BINARY_TABLE_SUFFIXES, TEXT_SUFFIXES
from mtl_core.data.readers.tables import read_table
from mtl_core.data.staging.in_memory import stage_in_memory
from mtl_core.data.staging.origins import get_base_directory, is_staged_table, replace_staged_paths_in_errors
from mtl_core.data.staging.parquet import is_parquet
from mtl_core.data.staging.resolver import PathOrUrl, SourceResolver
from mtl_core.data.staging.tables import StagingOptions, read_image_column
from mtl_core.errors import MtlError
from mtl_core.inference.item_schema import ItemSchema
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list
from mtl_core.settings.data import NO_SPLITS, SourceSettings
from mtl_core.settings.loading import validate_settings
from mtl_core.settings.serving import PredictSettings
from mtl_core.settings.types import expand_user, is_in_memory_table, is_url, validate_url
from mtl_core.tracking.models import load_model

type ImageSources = Path | str | Iterable[Any]

_FETCH_BATCH_SIZE = 1024  # Each source may be the URL of one small image.


def run_predict(
    model_uri: str, images: ImageSources, settings: PredictSettings | None = None
) -> pd.DataFrame:
    """Return one row for each image: `path`, the model's columns, then `error`.

    For an unreadable file, `error` has the reason and the predictions are missing. Otherwise it is empty.
    """
    return pd.concat(iter_predictions(model_uri, images, settings), ignore_index=True)


def iter_predictions(
    model_uri: str, images: ImageSources, settings: PredictSettings | None = None
) -> Iterator[pd.DataFrame]:
    """Return the rows of `run` in batches. An invalid model or an empty input raises before iteration."""
    settings = settings or PredictSettings.model_validate({})
    sources, item_sources = tee(_iter_sources(images))
    paths = find_images(sources, settings.encoding, settings.root, settings.path_column)
    first_path = next(paths, None)
    if first_path is None:
        location = f" in {images}" if isinstance(images, Path | str) else ""
        raise MtlError(f"No images were found{location}. Pass image files, or directories that contain some.")
    model = load_model(model_uri, settings.device)
    if settings.target_accuracy:
        for note in model.describe_target_accuracy(settings.target_accuracy):
            progress.log_info(note)
    options = settings.target_accuracy, settings.embedding, settings.frozen_embedding
    if not (schema := model.item_schema):
        return model.predict(chain([first_path], paths), *options)
    rows = find_item_rows(item_sources, schema, settings.encoding, settings.root, settings.path_column)
    if rows is None:
        if schema.required_columns:
            raise MtlError(
                f"The model reads the columns {format_list(schema.required_columns, 20)}, which image files "
                "lack. Pass a table that has them, and the paths of the images."
            )
        rows = ItemRows.from_paths([first_path, *paths], schema)
    [table] = model.predict(rows.paths, *options, rows.items)
    if schema.item_column and schema.item_column not in table:
        table.insert(1, schema.item_column, rows.item_names)
    return iter([table])


def find_item_rows(
    images: ImageSources,
    schema: ItemSchema,
    encoding: str | None = None,
    root: PathOrUrl | None = None,
    path_column: str | None = None,
) -> ItemRows | None:
    """Read tables and directories with the columns of `schema`. Return None if a source is an image file."""
    locations = list(map(_parse_location, _iter_sources(images)))
    if not locations or any(has_image_suffix(str(location)) for location in locations):
        return None
    options = {"data": locations, "root": root, "path_column": path_column, "encoding": encoding}
    settings = validate_settings(
        SourceSettings, options | {"split_column": NO_SPLITS, "skip_unreadable": True}
    )
    return read_item_rows(settings, schema)


def find_images(
    images: ImageSources,
    encoding: str | None = None,
    root: PathOrUrl | None = None,
    path_column: str | None = None,
) -> Iterator[Path]:
    """Yield local image paths lazily, expanding directories, archives and tables.

    Any other path is yielded unchecked, whatever its suffix. A table among image files, as from `photos/*`,
    is not expanded. The other parameters are as in `PredictSettings`.
    """
    resolver = SourceResolver(StagingOptions(path_column=path_column, encoding=encoding))
    table_options = {"root": root, "path_column": path_column, "encoding": encoding}
    table_settings = validate_settings(
        SourceSettings, table_options | {"split_column": NO_SPLITS, "skip_unreadable": True}
    )
    has_image_files = False
    with replace_staged_paths_in_errors():
        for locations in batched(
            map(_parse_location, _iter_sources(images)), _FETCH_BATCH_SIZE, strict=False
        ):
            paths = resolver.resolve_paths(list(locations))
            resolver.fetch(paths)
            has_image_files |= any(has_image_suffix(path.name) for path in paths)
            for location, path in zip(locations, paths, strict=True):
                if not has_image_files and _is_path_table(path, resolver):
                    yield from _read_table_images(location, table_settings, resolver)
                    continue
                image_paths = _list_images(path, resolver)
                if isinstance(location, str):  # a URL, whose images aren't downloaded yet
                    image_paths = list(image_paths)
                    resolver.fetch(image_paths)
                yield from image_paths


def _iter_sources(images: ImageSources) -> Iterable[object]:
    is_single = isinstance(images, str | bytes) or is_in_memory_table(images)
    return images if isinstance(images, Iterable) and not is_single else [images]


def _parse_location(source: object) -> PathOrUrl:
    if is_in_memory_table(source):
        return stage_in_memory(source, StagingOptions())
    if not isinstance(source, str | os.PathLike) or source == "":
        actual = "an empty string" if isinstance(source, str) else f"a value of type {type(source).__name__}"
        raise MtlError(
            f"images has {actual}; expected the path of a file or directory. For images in memory, pass a "
            "DataFrame with an image column, or use mlflow.pyfunc.load_model(uri).predict(images)."
        )
    return validate_url(str(source)) if is_url(source) else expand_user(source)


def _is_path_table(path: Path, resolver: SourceResolver) -> bool:
    """Return whether `path` is a table that references its images, and doesn't embed them."""
    has_table_suffix = path.suffix.lower() in TEXT_SUFFIXES | BINARY_TABLE_SUFFIXES
    return (
        has_table_suffix and path.is_file() and not is_staged_table(resolver.resolve_table(path.absolute()))
    )


def _read_table_images(location: PathOrUrl, settings: SourceSettings, resolver: SourceResolver) -> list[Path]:
    """Return the image of each row, in order. A missing file is included, so that it gets an error row."""
    if settings.root:
        settings = settings.model_copy(update={"root": resolver.resolve_paths([settings.root])[0]})
    source = location.absolute() if isinstance(location, Path) else location
    table = resolver.resolve_dataset(source, has_root=bool(settings.root))
    listing = read_table(validate_location(table, "The table", settings), settings, strict_splits=False)
    paths = [entry.path for entry in listing.entries]
    resolver.fetch(paths)
    return paths


def _list_images(path: Path, resolver: SourceResolver) -> Iterable[Path]:
    is_directory = path.is_dir()
    table = resolver.resolve_table(path.absolute()) if is_directory or is_parquet(path) else path
    if is_staged_table(table):
        locator = ImageLocator(get_base_directory(table, None)[0], allow_search=False)
        resolver.sync_listings([locator.base_directory])
        return [locator.locate(cell)[0] for cell in read_image_column(table)]
    return walk_images(path) if is_directory else [path]
