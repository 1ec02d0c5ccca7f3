"""Loading the split history of a model name from its earlier runs and registered versions.

Each run stores the history that it started with, so the next run reads only that and what was added since.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from mtl_core.artifacts.dataset import read_split_assignments
from mtl_core.artifacts.fingerprints import download_fingerprints, find_uncached_digests
from mtl_core.artifacts.serialization import HISTORY_FILE, HISTORY_TAG, deserialize_history
from mtl_core.data.dataset import SPLITS, Dataset
from mtl_core.data.duplicates.missing_files import index_files_by_digest
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.errors import MtlError
from mtl_core.runtime import progress
from mtl_core.settings.commands import CheckSettings, TrainSettings
from mtl_core.tracking import versions
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.model_names import sanitize_model_name
from mtl_core.tracking.models import load_model
from mtl_core.tracking.runs import Run


def resolve_model_name(settings: TrainSettings | CheckSettings, dataset_name: str) -> str:
    """Return `settings.name`, or else the name that is derived from the dataset's."""
    return settings.name or sanitize_model_name("demo" if settings.data is None else dataset_name)


def load_split_history(name: str, experiment: str | None) -> SplitHistory:
    """Load the split history of the model `name`.

    Registered versions take precedence. A later run that registered none adds only the keys that they lack.
    """
    if name != sanitize_model_name(name):  # The name is invalid, which the registry reports later.
        return EMPTY_SPLIT_HISTORY

    @cache
    def read_dataset(run_id: str) -> Dataset:
        return read_split_assignments(versions.get_dataset_run(run_id))

    history, last_dataset = SplitHistory(name), None
    if last_run := versions.find_latest_run(HISTORY_TAG, name, experiment):
        with suppress(MtlError):  # Its artifacts are gone, so only the versions remain.
            history, last_dataset = (
                deserialize_history(last_run.read_artifact(HISTORY_FILE), name),
                read_dataset(last_run.id),
            )
    run_id_by_version = versions.get_version_run_ids(name)
    if not run_id_by_version:  # The registered model may have been deleted in order to start over.
        history = replace(history, trained_keys=frozenset(), version_run_ids=())
    for version, run_id in run_id_by_version.items():
        if run_id not in history.version_run_ids:
            history = _add_version(history, version, run_id, read_dataset)
    if last_dataset is not None:
        history = _add_last_run(history, last_dataset)
    run_ids = [*([last_run.id] if last_run else []), *reversed(history.version_run_ids)]
    return replace(history, fetch_fingerprints=partial(_fetch_fingerprints, run_ids, read_dataset))


def _fetch_fingerprints(
    run_ids: Sequence[str], read_dataset: Callable[[str], Dataset], digests: Collection[str]
) -> AbstractContextManager[list[Path]]:
    """Download the fingerprint files of as few of `run_ids`, in order, as cover the uncached `digests`."""

    def iter_runs() -> Iterator[Run]:
        remaining_digests = find_uncached_digests(digests)
        for run_id in run_ids:
            if not remaining_digests:
                return
            try:
                run = versions.get_dataset_run(run_id)
                run_digests = {image.digest for image in read_dataset(run.id).images}
            except MtlError:  # The run is gone.
                continue
            if not remaining_digests.isdisjoint(run_digests):
                remaining_digests -= run_digests
                yield run

    return download_fingerprints(iter_runs())


def _add_version(
    history: SplitHistory, version: int, run_id: str, read_dataset: Callable[[str], Dataset]
) -> SplitHistory:
    try:
        data_run = versions.get_dataset_run(run_id)
        dataset = read_dataset(data_run.id)
    except MtlError:
        return _add_version_from_provenance(history, version, run_id)
    # A study's refit trains on the validation split too, as cross-validation does.
    is_single_fit = data_run.tags.get(RUN_TYPE_TAG) == "train" and "folds" not in data_run.params
    trained_splits = ["train"] if is_single_fit else ["train", "val"]
    if dataset.split_seed != history.split_seed:  # The user requested new splits, which replace the old ones.
        history = replace(history, split_by_key={}, trained_keys=frozenset())
    split_by_key = _map_keys_to_splits(dataset)
    return replace(
        history,
        split_seed=dataset.split_seed,
        split_by_key={**history.split_by_key, **split_by_key},
        trained_keys=history.trained_keys.union(
            key for key, split in split_by_key.items() if split in trained_splits
        ),
        version_run_ids=(*history.version_run_ids, run_id),
        files={**history.files, **index_files_by_digest(dataset)},
    )


def _add_version_from_provenance(history: SplitHistory, version: int, run_id: str) -> SplitHistory:
    """Add a version whose run is gone.

    The model itself records its training and validation keys and, from format 2 on, its test keys. Only in
    format 2 do those include subjects.
    """
    name = history.model_name
    try:
        provenance = load_model(f"models:/{name}/{version}").provenance
    except MtlError:
        progress.log_info(f"Neither version {version} of {name} nor its run can be read for their splits.")
        return history
    trained_keys = [*provenance.train_digests, *provenance.train_subjects]
    split_by_key = dict.fromkeys(provenance.test_digests, "test") | dict.fromkeys(trained_keys, "train")
    if len(provenance.validation_digests) < len(
        provenance.train_digests
    ):  # Cross-validation validates on every row.
        split_by_key |= dict.fromkeys(
            [*provenance.validation_digests, *provenance.validation_subjects], "val"
        )
    return replace(
        history,
        split_by_key={**split_by_key, **history.split_by_key},
        trained_keys=history.trained_keys.union(trained_keys),
        version_run_ids=(*history.version_run_ids, run_id),
    )


def _add_last_run(history: SplitHistory, dataset: Dataset) -> SplitHistory:
    history = replace(history, files={**history.files, **index_files_by_digest(dataset)})
    split_by_key = _map_keys_to_splits(dataset)
    if history.version_run_ids:
        return replace(history, split_by_key={**split_by_key, **history.split_by_key})
    return replace(
        history, split_by_key={**history.split_by_key, **split_by_key}, split_seed=dataset.split_seed
    )


def _map_keys_to_splits(dataset: Dataset) -> dict[str, str]:
    """Return the split of each file digest and subject hash. A key in several splits gets the earliest."""
    split_by_key: dict[str, str] = {}
    for split in reversed(SPLITS):
        rows = dataset.get_split_rows(split)
        keys = [*(dataset.images[row].digest for row in rows), *dataset.get_subject_hashes(rows)]
        split_by_key |= dict.fromkeys(keys, split)
    return split_by_key
