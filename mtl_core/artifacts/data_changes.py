"""Detecting how a run's data source has changed since the run stored its dataset."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.readers.dataset_exports import find_export_tables
from mtl_core.data.readers.image_paths import walk_images
from mtl_core.data.records import ImageRecord, Inventory
from mtl_core.data.staging.origins import find_origin, get_source_name
from mtl_core.errors import MtlError
from mtl_core.settings.data import DataSettings
from mtl_core.settings.types import is_url, list_locations

_MAX_LISTED_CHANGES = 10


def compute_source_digest(settings: DataSettings, dataset: Dataset) -> str:
    """Hash the tables' bytes and the directories' listings, or return "" for staged data.

    Staged data is always read again. That restores the files that the cache has evicted, and hashes no more.
    """
    locations = [
        location
        for value in (settings.data, settings.val, settings.test)
        for location in list_locations(value)
    ]
    if any(map(is_url, locations)) or any(find_origin(image.path) for image in dataset.images):
        return ""
    hasher = hashlib.sha256()
    for location in map(Path, locations):
        if location.is_dir():
            listing = sorted(path.relative_to(location).parts for path in walk_images(location))
            hasher.update(json.dumps(listing).encode())
        table_paths = find_export_tables(location, settings.encoding) if location.is_dir() else [location]
        for table_path in filter(Path.is_file, table_paths):
            with table_path.open("rb") as stream:
                hasher.update(hashlib.file_digest(stream, "sha256").digest())
    return hasher.hexdigest()


def find_excluded_digests(dataset: Dataset, inventory: Inventory) -> tuple[str, ...]:
    """Return the sorted digests of the inventory's decodable images that aren't in `dataset`."""
    return tuple(sorted(set(inventory.digests) - {"", *(image.digest for image in dataset.images)}))


def describe_missing_images(dataset: Dataset, inventory: Inventory) -> list[str]:
    """Describe each of the dataset's images whose content is no longer in the inventory."""
    digests = set(inventory.digests)
    paths = {get_source_name(inventory.rows[row].path) for row in inventory.get_readable_indices()}
    return [
        f"{_describe_image(image)} {'has different content' if image.name in paths else 'is missing'}"
        for image in dataset.images
        if image.digest not in digests
    ]


def describe_added_images(
    dataset: Dataset, inventory: Inventory, excluded_digests: Iterable[str]
) -> list[str]:
    """Describe each of the inventory's images that is neither in `dataset` nor in `excluded_digests`."""
    added_digests = set(find_excluded_digests(dataset, inventory)).difference(excluded_digests)
    return [
        f"{get_source_name(record.path)} is new"
        for record, digest in zip(inventory.rows, inventory.digests, strict=True)
        if digest in added_digests
    ]


def describe_edited_rows(dataset: Dataset, inventory: Inventory) -> list[str]:
    """Describe each of the dataset's images to which the inventory gives other labels, inputs or split."""
    records_by_digest: dict[str, list[ImageRecord]] = defaultdict(list)
    for digest, record in zip(inventory.digests, inventory.rows, strict=True):
        records_by_digest[digest].append(record)
    changes = []
    rows = zip(dataset.images, dataset.splits.tolist(), *dataset.cells, strict=True)
    for row, (image, split, *labels) in enumerate(rows):
        if not (records := records_by_digest.get(image.digest)):
            continue
        name = get_source_name(records[0].path)
        inputs = [cells[row] for cells in dataset.items.inputs.values()]
        if all(list(record.labels) != labels for record in records):
            changes.append(f"{name} was labelled {labels}, and is now {list(records[0].labels)}")
        elif all(list(record.inputs) != inputs for record in records):
            changes.append(f"{name} had the inputs {inputs}, and now has {list(records[0].inputs)}")
        elif all(record.split not in ("", "train", split) for record in records):
            changes.append(f"{name} moved from {split} to {records[0].split}")
    return changes


def reject_changes(run_id: str, changes: Sequence[str]) -> None:
    """Raise an error that lists `changes`, if there are any."""
    if not changes:
        return
    lines = [f"The data has changed since run {run_id} started:"]
    lines += (f"  {change}" for change in changes[:_MAX_LISTED_CHANGES])
    if len(changes) > _MAX_LISTED_CHANGES:
        lines.append(f"  and {len(changes) - _MAX_LISTED_CHANGES:,} more")
    raise MtlError("\n".join([*lines, "Restore the original data, or start a new run."]))


def relocate_images(dataset: Dataset, inventory: Inventory) -> Dataset:
    """Point each image to the inventory's file with its digest. None of them may be missing."""
    row_by_digest = {digest: row for row, digest in enumerate(inventory.digests)}
    rows = tuple(row_by_digest[image.digest] for image in dataset.images)
    images = tuple(ImageRef(str(inventory.rows[row].path), inventory.digests[row]) for row in rows)
    return replace(dataset, images=images, inventory_indices=rows)


def _describe_image(image: ImageRef) -> str:
    return image.name if image.path else f"the image with SHA-256 {image.digest}"
