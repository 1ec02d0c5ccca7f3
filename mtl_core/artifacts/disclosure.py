"""What a run may store about the user's images."""

from collections.abc import Iterable
from dataclasses import replace

from mtl_core.artifacts.serialization import RunData
from mtl_core.data.dataset import Dataset
from mtl_core.data.splits.history import is_file_digest
from mtl_core.data.splits.subject_pseudonyms import load_subject_key
from mtl_core.errors import MtlError
from mtl_core.runtime.text_normalization import normalize_name
from mtl_core.settings.output import OutputSettings
from mtl_core.tracking import store


def should_store_images(settings: OutputSettings) -> bool:
    """Return whether reports may show images and their names, and fingerprints may include thumbnails."""
    return store.is_local() if settings.gallery is None else settings.gallery


def should_store_paths(settings: OutputSettings) -> bool:
    """Return whether the run's dataset may identify its images by path, and not only by digest."""
    return bool(settings.gallery) or store.is_local()


def validate_slice_disclosure(
    slice_by: str | None, settings: OutputSettings, dataset: Dataset, model_group: Iterable[str] = ()
) -> None:
    """Raise an error if `slice_by` names subject or item IDs, which the store may not hold as text."""
    if not slice_by or should_store_paths(settings):
        return
    schema = dataset.items.schema
    id_columns = filter(None, [*dataset.grouped_by, *model_group, schema.item_source, schema.item_column])
    # In a composite such as level1/level2, the last part is the ID, and the others only qualify it.
    id_names = {normalize_name(column.rpartition("/")[2]) for column in id_columns}
    if any(part.startswith("name:") or normalize_name(part) in id_names for part in slice_by.split("/")):
        raise MtlError(
            f"--slice-by names {slice_by!r}, whose values identify subjects, items or files. They would be "
            "uploaded to the remote store as plain text. Choose another column, or pass --gallery, which "
            "also uploads images and their paths."
        )


def pseudonymize_subjects(data: RunData) -> RunData:
    """Return `data` with pseudonyms in place of its subject hashes, for a store that may hold no paths."""
    dataset, history = data.dataset, data.history
    if not any(dataset.subject_hashes) and all(map(is_file_digest, history.split_by_key)):
        return data
    compute_pseudonym = load_subject_key().compute_pseudonym

    def convert_key(key: str) -> str:
        return key if is_file_digest(key) else compute_pseudonym(key)

    return replace(
        data,
        dataset=replace(
            dataset,
            subject_hashes=tuple(tuple(map(compute_pseudonym, row)) for row in dataset.subject_hashes),
        ),
        history=replace(
            history,
            split_by_key={convert_key(key): split for key, split in history.split_by_key.items()},
            trained_keys=frozenset(map(convert_key, history.trained_keys)),
        ),
    )
