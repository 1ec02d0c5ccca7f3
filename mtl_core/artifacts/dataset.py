"""A run's dataset and hierarchy: computed once, stored with the run, and read back from then on.

So a change to the rules for leaks or labels never makes an earlier run unusable.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mtl_core.artifacts.data_changes import (
    compute_source_digest,
    describe_added_images,
    describe_edited_rows,
    describe_missing_images,
    find_excluded_digests,
    reject_changes,
    relocate_images,
)
from mtl_core.artifacts.disclosure import pseudonymize_subjects, should_store_images, should_store_paths
from mtl_core.artifacts.fingerprints import write_run_fingerprints
from mtl_core.artifacts.format_1 import migrate_run_data, migrate_split_seed
from mtl_core.artifacts.in_memory_tables import restore_tables
from mtl_core.artifacts.run_format import get_run_format
from mtl_core.artifacts.serialization import (
    HISTORY_FILE,
    HISTORY_TAG,
    METADATA_FILE,
    SPLITS_FILE,
    RunData,
    deserialize_metadata,
    deserialize_source_digest,
    deserialize_splits,
    serialize_history,
    serialize_metadata,
    serialize_splits,
)
from mtl_core.artifacts.settings import read_settings
from mtl_core.data.dataset import Dataset
from mtl_core.data.demo import get_demo_table_path
from mtl_core.data.hierarchy import fit_hierarchy
from mtl_core.data.image_ref import ImageRef, verify_image_digests
from mtl_core.data.loading import load_inventory, split_inventory
from mtl_core.data.readers.task_specs import TaskSpec, parse_task_spec
from mtl_core.data.splits.history import SplitHistory
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.commands import LOCATION_SETTINGS, TrainSettings
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.output import OutputSettings
from mtl_core.settings.types import is_remote_url, is_url, list_locations
from mtl_core.tracking.runs import Run


def build_run_data(settings: DataSettings, load_history: Callable[[str], SplitHistory]) -> RunData:
    """Load and split the data for a new run.

    `load_history` receives the dataset's name, which is the default model name.
    """
    inventory = load_inventory(settings)
    history = load_history(inventory.name)
    dataset = split_inventory(inventory, settings, history)
    return RunData(
        dataset,
        fit_hierarchy(dataset, settings.hierarchy),
        compute_source_digest(settings, dataset),
        find_excluded_digests(dataset, inventory),
        history.drop_image_sources(),
    )


def write_run_data(run: Run, data: RunData, settings: OutputSettings) -> None:
    """Store `data` in the run's artifacts, with only those paths and pixels that the store may hold."""
    include_paths = should_store_paths(settings)
    data = data if include_paths else pseudonymize_subjects(data)
    run.write_artifact(SPLITS_FILE, serialize_splits(data.dataset, include_paths=include_paths))
    run.write_artifact(METADATA_FILE, serialize_metadata(data, include_paths=include_paths))
    write_run_fingerprints(run, data.dataset, include_thumbnails=should_store_images(settings))
    if data.history.model_name:
        run.write_artifact(HISTORY_FILE, serialize_history(data.history))
        run.log(tags={HISTORY_TAG: data.history.model_name})


def read_run_data(run: Run, settings: DataSettings) -> RunData:
    """Read the run's data, and raise an error if its source has changed.

    The files may have moved to the locations in `settings`.
    """
    version = get_run_format(run)
    if version == 0:
        raise MtlError(f"Run {run.id} has no mtl-core dataset. Pass a run of `mtl tune` or `mtl train`.")
    dataset = read_splits_table(run)
    if version == 1:
        return migrate_run_data(run, dataset, _pin_task_types(run, settings, dataset.tasks))
    data = deserialize_metadata(run.read_artifact(METADATA_FILE), dataset)
    return _verify_source(run, data, _pin_task_types(run, settings, data.dataset.tasks))


def read_split_assignments(run: Run) -> Dataset:
    """Read the run's rows, with their subjects and split seed. The data source isn't accessed."""
    if get_run_format(run) == 1:
        return migrate_split_seed(run, read_splits_table(run))
    return deserialize_metadata(run.read_artifact(METADATA_FILE), read_splits_table(run)).dataset


def read_splits_table(run: Run) -> Dataset:
    """Read splits.csv alone, so every task is multiclass. Paths follow any move of the tracking store."""
    dataset = deserialize_splits(run.read_artifact(SPLITS_FILE), run.params.get("name", "data"))
    if not has_paths(dataset):
        return dataset
    moved_paths = iter(
        run.relocate_paths(Path(image.path) for image in dataset.images if not is_url(image.path))
    )
    images = tuple(
        image if is_url(image.path) else ImageRef(str(next(moved_paths)), image.digest)
        for image in dataset.images
    )
    return replace(dataset, images=images)


def has_paths(dataset: Dataset) -> bool:
    """Return whether a dataset that was read from a run has its images' paths."""
    return bool(dataset.images[0].path)


def locate_images(run: Run, dataset: Dataset) -> Dataset:
    """Read the run's source again, and point each image of its `dataset` to the file that has its digest.

    An image that is no longer there keeps its stored path. A remote source is never read, because the user
    didn't name it in this command.
    """
    try:
        settings = read_settings(run, TrainSettings)
        if any(
            is_remote_url(location)
            for key in LOCATION_SETTINGS
            for location in list_locations(getattr(settings, key))
        ):
            return dataset
        settings = replace_settings(settings, data=settings.data or get_demo_table_path())
        restore_tables(settings)
        inventory = load_inventory(
            _pin_task_types(run, settings, dataset.tasks), run_format=get_run_format(run)
        )
    except MtlError:  # The source may be gone. Callers report the files that they can't read.
        return dataset
    paths = {
        digest: str(record.path) for digest, record in zip(inventory.digests, inventory.rows, strict=True)
    }
    images = tuple(ImageRef(paths.get(image.digest, image.path), image.digest) for image in dataset.images)
    return replace(dataset, images=images)


def has_staged_source(run: Run) -> bool:
    """Return whether the run read its images from a staged source, such as an archive or a bucket."""
    return get_run_format(run) > 1 and not deserialize_source_digest(run.read_artifact(METADATA_FILE))


def _pin_task_types(run: Run, settings: DataSettings, tasks: Sequence[Task]) -> DataSettings:
    """Declare the stored task types in `settings.tasks`, so that they aren't inferred again."""
    names = [task.name for task in tasks]
    requested = [parse_task_spec(entry, names) for entry in settings.tasks or names]
    is_compatible = len(requested) == len(tasks) and all(
        normalize_name(declaration.name) == normalize_name(task.name)
        and declaration.task_type in ("", task.type_name)
        for declaration, task in zip(requested, tasks, strict=True)
    )
    if not is_compatible:
        stored = ", ".join(
            str(TaskSpec(task.name, "" if task.type_name == "label" else task.type_name)) for task in tasks
        )
        reject_changes(run.id, [f"the tasks were {stored}, and are now {', '.join(settings.tasks)}"])
    entries = [
        str(replace(declaration, task_type=task.type_name))
        for declaration, task in zip(requested, tasks, strict=True)
    ]
    return replace_settings(settings, tasks=entries)


def _verify_source(run: Run, data: RunData, settings: DataSettings) -> RunData:
    """Return `data` with the images' current paths, or raise an error that lists what has changed."""
    dataset = data.dataset
    has_same_source = bool(data.source_digest) and data.source_digest == compute_source_digest(
        settings, dataset
    )
    if has_same_source and has_paths(dataset) and verify_image_digests(dataset.images):
        return data
    inventory = load_inventory(settings, run_format=get_run_format(run))
    changes = describe_missing_images(dataset, inventory)
    if not has_same_source:
        changes += describe_added_images(dataset, inventory, data.excluded_digests)
        changes += describe_edited_rows(dataset, inventory)
    reject_changes(run.id, changes)
    dataset = relocate_images(dataset, inventory)
    return replace(data, dataset=dataset, source_digest=compute_source_digest(settings, dataset))
