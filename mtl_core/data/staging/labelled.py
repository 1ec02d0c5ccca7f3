"""Reading of labelled rows from any source, with their images staged as local files."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mtl_core.data.readers.image_paths import walk_images
from mtl_core.data.readers.sources import LabelledRows
from mtl_core.data.records import ImageRecord
from mtl_core.data.staging.archive_formats import ARCHIVE_SUFFIX
from mtl_core.data.staging.origins import find_origin, get_source_name, is_staged_table, replace_staged_paths
from mtl_core.data.staging.parquet import is_parquet, parse_hub_split_name
from mtl_core.data.staging.resolver import SourceResolver
from mtl_core.data.staging.tables import StagingOptions
from mtl_core.data.staging.unread_files import (
    find_archives,
    reject_ambiguous_members,
    reject_undecodable_labels,
    reject_unread_archives,
)
from mtl_core.settings.data import SourceSettings
from mtl_core.settings.types import SettingsGroup, list_locations


def get_staging_options(settings: SettingsGroup) -> StagingOptions:
    """Return the staging options in `settings`, with defaults for the fields that it lacks."""
    return StagingOptions(
        getattr(settings, "path_column", None),
        tuple(getattr(settings, "label_names", ())),
        getattr(settings, "encoding", None),
    )


def read_staged[S: SourceSettings](settings: S, read: Callable[[S], LabelledRows]) -> LabelledRows:
    """Stage the sources in `settings`, call `read` with their local paths, and fetch the rows' images."""
    resolver = SourceResolver(get_staging_options(settings))
    local_paths: dict[str, list[Path]] = {}
    if settings.root:
        local_paths["root"] = resolver.resolve_paths([settings.root])
    for key in ("data", "val", "test"):
        if sources := list_locations(getattr(settings, key, None)):
            local_paths[key] = [
                resolver.resolve_dataset(source, has_root=bool(settings.root)) for source in sources
            ]
    if not any(find_origin(path) for paths in local_paths.values() for path in paths):
        data = read(settings)
        _validate_rows(data.rows, resolver)
        return data

    local_settings = settings.model_copy(
        update={key: paths[0] if len(paths) == 1 else tuple(paths) for key, paths in local_paths.items()}
    )
    data = read(local_settings)
    # A remote table may point outside its directory, as with ../images/a.jpg. A local one lists nothing.
    if not settings.root and resolver.sync_listings(
        {path.parent for row in data.rows if find_origin(row.source) for path in _list_image_paths(row)}
    ):
        data = read(local_settings)
    resolver.fetch(path for row in data.rows for path in _list_image_paths(row))
    reject_ambiguous_members(data.rows)
    _validate_rows(data.rows, resolver)
    unlisted_rows = (index for index, row in enumerate(data.rows) if resolver.is_unlisted(row.path))
    errors = data.errors | dict.fromkeys(unlisted_rows, "outside --root")
    return replace(
        data,
        name=_infer_dataset_name(local_paths["data"][0])
        if find_origin(local_paths["data"][0])
        else data.name,
        notes=list(map(replace_staged_paths, data.notes)),
        errors={index: replace_staged_paths(errors[index]) for index in sorted(errors)},
    )


def _validate_rows(rows: list[ImageRecord], resolver: SourceResolver) -> None:
    reject_undecodable_labels(rows)
    for directory in {row.source for row in rows if row.line is None}:
        if archives := find_archives(directory):
            images = list(walk_images(directory))  # `rows` may be only one split.
            resolver.fetch([*archives, *images])
            reject_unread_archives(archives, images)


def _list_image_paths(row: ImageRecord) -> list[Path]:
    return [path for path in (row.path, row.augmented_from) if path and row.raw_path]


def _infer_dataset_name(staged_path: Path) -> str:
    """Return the name of the source's innermost directory or archive that is not a split name."""
    parts = get_source_name(staged_path).replace("\\", "/").split("/")
    if is_parquet(staged_path) or (staged_path.is_file() and not is_staged_table(staged_path)):
        parts.pop()
    names = [ARCHIVE_SUFFIX.sub("", part) for part in reversed(parts)]
    return next((name for name in names if name and not parse_hub_split_name(name)), "model")
