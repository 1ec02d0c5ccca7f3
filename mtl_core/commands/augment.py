"""`mtl augment`: write augmented training images, and a table that lists them with the originals."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtl_core.data.augmentation.encoding import encode_high_depth_tiff, encode_jpeg
from mtl_core.data.augmentation.table import format_augmented_table
from mtl_core.data.augmentation.transforms import TRANSFORMS, augment_pixels
from mtl_core.data.intensity import fit_intensity, reject_incompatible_images
from mtl_core.data.loading import load_inventory, select_usable_rows
from mtl_core.data.readers.limits import MAX_ROWS
from mtl_core.data.records import ImageRecord, Inventory
from mtl_core.data.splits.recording import compute_recorded_splits
from mtl_core.data.staging.origins import find_origin, find_stage_directory
from mtl_core.errors import MtlError
from mtl_core.inference.images import ImageError, open_image
from mtl_core.inference.intensity import IntensityMapping
from mtl_core.inference.resources import get_usable_cpu_count
from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_list
from mtl_core.runtime.result import Result
from mtl_core.settings.commands import AugmentSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.types import list_locations
from mtl_core.storage.output_directory import OutputDirectory, open_output_directory
from mtl_core.tasks import get_task_type_by_name

_TABLE_NAME = "augmented.csv"
# In pixels. No backbone uses a higher resolution.
_MAX_SHORT_EDGE = 1024
_MAX_LONG_EDGE = 8192


@dataclass(frozen=True)
class AugmentResult(Result):
    table: Path
    originals: int  # rows taken over from the data, of every split
    sources: int  # those of them that were altered
    copies: int

    def format_summary(self) -> list[str]:
        return [f"Wrote {self.copies:,} altered copies. Train on them with --data {self.table}"]


class _AugmentationJob(NamedTuple):
    source_path: Path
    source_digest: str
    output_names: list[str]


def run_augment(settings: AugmentSettings) -> AugmentResult:
    """Write `settings.times` augmented images for each original training image, and their table."""
    output_directory = _resolve_output_directory(settings)
    if settings.half_turns and not settings.rotate:
        raise MtlError("--half-turns widens the rotation, which --no-rotate disables. Pass only one of them.")
    inventory = load_inventory(settings)
    crop_sensitive_tasks = _list_crop_sensitive_tasks(inventory)
    settings = _resolve_transforms(settings, crop_sensitive_tasks)

    train_indices = [
        index for index in inventory.get_readable_indices() if _is_training_row(inventory.rows[index])
    ]
    intensity = fit_intensity([inventory.intensity_levels.get(index) for index in train_indices])
    inventory = reject_incompatible_images(inventory, intensity)
    notes = list(inventory.notes)
    row_indices = sorted(select_usable_rows(inventory, settings, notes).tolist())
    for note in notes:
        progress.log_info(note)

    augmented_names = _assign_augmented_names(inventory, row_indices, settings, intensity)
    copied_names = _assign_copied_names(inventory.rows[index] for index in row_indices)
    recorded_splits = compute_recorded_splits(inventory, row_indices, settings.group)
    jobs = _list_jobs(inventory, augmented_names)
    with open_output_directory(output_directory) as output:
        output_names = chain([_TABLE_NAME], copied_names.values(), *augmented_names.values())
        _check_output_names(output_names, output, output_directory, inventory)
        run_job = partial(_write_augmented_images, settings, bool(crop_sensitive_tasks), intensity, output)
        with ThreadPoolExecutor(get_usable_cpu_count()) as pool:
            list(progress.track_progress(pool.map(run_job, jobs), "Altering images", len(jobs)))
        for path, name in copied_names.items():
            output.write_file(name, path.read_bytes())
        table = format_augmented_table(
            inventory,
            row_indices,
            output_directory=output_directory,
            augmented_names=augmented_names,
            copied_names=copied_names,
            recorded_splits=recorded_splits,
        )
        output.write_file(_TABLE_NAME, table)
    return AugmentResult(
        table=output_directory / _TABLE_NAME,
        originals=len(row_indices),
        sources=len(augmented_names),
        copies=len(augmented_names) * settings.times,
    )


def _resolve_output_directory(settings: AugmentSettings) -> Path:
    if settings.out is None:
        raise MtlError("The output directory for the augmented images is missing. Pass --out.")
    output_directory = settings.out.resolve()
    for data in list_locations(settings.data):
        if isinstance(data, Path) and data.is_dir() and output_directory.is_relative_to(data.resolve()):
            raise MtlError(
                f"--out {output_directory} is inside --data {data}, where the augmented images would be read "
                "as originals. Choose a directory outside it."
            )
    return output_directory


def _list_crop_sensitive_tasks(inventory: Inventory) -> list[str]:
    return [
        task
        for task, task_type in zip(inventory.task_names, inventory.task_types, strict=True)
        if get_task_type_by_name(task_type).requires_full_image
    ]


def _resolve_transforms(settings: AugmentSettings, crop_sensitive_tasks: Sequence[str]) -> AugmentSettings:
    """Disable cropping by default if it could change a label, and check that some transform is enabled."""
    if crop_sensitive_tasks and "crop" not in settings.model_fields_set:
        progress.log_info(
            f"A crop could change {format_list(crop_sensitive_tasks)}, so the copies are whole. "
            "To crop them, pass --crop."
        )
        settings = replace_settings(settings, crop=False)
    if not _list_enabled_transforms(settings):
        raise MtlError(f"Every transform is disabled. Enable at least one of {', '.join(TRANSFORMS)}.")
    return settings


def _list_enabled_transforms(settings: AugmentSettings) -> list[str]:
    return [name for name in TRANSFORMS if getattr(settings, name)]


def _is_training_row(row: ImageRecord) -> bool:
    return row.split in ("", "train")


def _assign_augmented_names(
    inventory: Inventory, row_indices: Sequence[int], settings: AugmentSettings, intensity: IntensityMapping
) -> dict[int, list[str]]:
    """Return the output file names for each training row that is not itself augmented, by row index."""
    rows = inventory.rows
    source_indices = [
        index for index in row_indices if _is_training_row(rows[index]) and not rows[index].augmented_from
    ]
    if not source_indices:
        raise MtlError(f"--data {settings.data} has no original training image. Pass the training data.")
    row_count = len(row_indices) + len(source_indices) * settings.times
    if row_count > MAX_ROWS:
        raise MtlError(
            f"--times {settings.times} gives {row_count:,} rows; the limit is {MAX_ROWS:,}. Lower --times."
        )
    names = {}
    for index in source_indices:
        # The digest distinguishes equal file names in different directories, whatever the row order.
        stem = re.sub(r"[^\w-]", "_", rows[index].path.stem)[:40] + "-" + inventory.digests[index][:12]
        suffix = "tif" if intensity.get_matching_range(inventory.intensity_levels.get(index)) else "jpg"
        names[index] = [f"images/{stem}-{number}.{suffix}" for number in range(1, settings.times + 1)]
    return names


def _assign_copied_names(rows: Iterable[ImageRecord]) -> dict[Path, str]:
    """Return an output file name for each staged original, since the table must outlive the cache."""
    paths = [path for row in rows for path in (row.path, row.augmented_from) if path and find_origin(path)]
    return {
        path: "/".join(["originals", *path.relative_to(str(find_stage_directory(path))).parts[1:]])
        for path in paths
        if path.is_file()
    }


def _list_jobs(inventory: Inventory, augmented_names: dict[int, list[str]]) -> list[_AugmentationJob]:
    """Return one job for each distinct image, even if several rows refer to it."""
    jobs = {
        names[0]: _AugmentationJob(inventory.rows[index].path, inventory.digests[index], names)
        for index, names in augmented_names.items()
    }
    return list(jobs.values())


def _check_output_names(
    names: Iterable[str], output: OutputDirectory, output_directory: Path, inventory: Inventory
) -> None:
    """Raise an `MtlError` if a name would overwrite an input or another file of the user's."""
    input_paths = {row.path.resolve() for row in inventory.rows} | {inventory.rows[0].source.resolve()}
    for name in names:
        if output_directory / name in input_paths:
            raise MtlError(
                f"{output_directory / name} is an input, and would be overwritten. Choose another --out."
            )
        output.check_replaceable(name)


def _write_augmented_images(
    settings: AugmentSettings,
    preserve_content: bool,
    intensity: IntensityMapping,
    output: OutputDirectory,
    job: _AugmentationJob,
) -> None:
    try:
        image = open_image(job.source_path, _MAX_SHORT_EDGE, intensity)
    except ImageError as error:
        raise MtlError(
            f"{job.source_path} can no longer be read: {error}. Restore it, and run the command again."
        ) from None
    is_portrait = image.width < image.height
    image.thumbnail((_MAX_SHORT_EDGE, _MAX_LONG_EDGE) if is_portrait else (_MAX_LONG_EDGE, _MAX_SHORT_EDGE))
    pixels, transform_names = np.asarray(image), _list_enabled_transforms(settings)
    for index, name in enumerate(job.output_names):
        rng = np.random.default_rng([settings.seed, index, int(job.source_digest, 16)])
        augmented_pixels = augment_pixels(
            pixels, transform_names, rng, half_turns=settings.half_turns, preserve_content=preserve_content
        )
        if intensity.fitted_range and name.endswith(".tif"):
            output.write_file(name, encode_high_depth_tiff(augmented_pixels, pixels, intensity.fitted_range))
        else:
            output.write_file(name, encode_jpeg(augmented_pixels))
