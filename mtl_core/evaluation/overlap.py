"""The overlap between a dataset and the data that trained or selected a model."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.artifacts.dataset import has_paths, has_staged_source, locate_images, read_split_assignments
from mtl_core.artifacts.fingerprints import download_fingerprints, find_uncached_digests
from mtl_core.data.dataset import Dataset
from mtl_core.data.duplicates.missing_files import (
    ClusterIds,
    FilesByDigest,
    cluster_with_missing_files,
    index_files_by_digest,
)
from mtl_core.data.duplicates.relatives import assign_relation_ids
from mtl_core.data.splits.subject_pseudonyms import KEY_VARIABLE, get_subject_key_path, load_matching_key
from mtl_core.data.splits.subject_validation import format_group_option
from mtl_core.errors import MtlError
from mtl_core.inference.task import Mask
from mtl_core.runtime.formatting import format_count, format_list
from mtl_core.settings.data import NO_GROUP
from mtl_core.tracking.models import LoadedModel
from mtl_core.tracking.runs import Run
from mtl_core.tracking.versions import get_dataset_run


@dataclass(frozen=True, kw_only=True)
class DataOverlap:
    """Masks over the rows of a dataset.

    A row is *in* a model's training or validation data if it is one of those images or a duplicate of one.
    It is *related* if it is in that data, is a near-duplicate of it, or shares a group or a subject with it.
    """

    in_training: Mask
    in_validation: Mask
    related_to_training: Mask
    related_to_validation_only: Mask  # and not to the training data
    is_unverified: Mask  # the other rows whose subject may be one of the model's
    missing_fingerprint_count: int  # of the model's training and validation images
    notes: list[str]

    @property
    def unverified_count(self) -> int:
        return int(self.is_unverified.sum())

    @property
    def in_either(self) -> Mask:
        """The rows that are in the training or the validation data."""
        return self.in_training | self.in_validation

    @property
    def related_to_either(self) -> Mask:
        """The rows that are related to the training or the validation data."""
        return self.related_to_training | self.related_to_validation_only


@dataclass(frozen=True)
class _DataRun:
    """The run that stores a model's dataset, and that dataset."""

    run: Run
    dataset: Dataset

    def index_files(self, *, restage: bool) -> FilesByDigest:
        """Return the image files. With `restage`, a local archive or Parquet file is staged again."""
        must_locate = not has_paths(self.dataset) or (restage and has_staged_source(self.run))
        return index_files_by_digest(locate_images(self.run, self.dataset) if must_locate else self.dataset)

    def get_subject_hashes(self, digests: Collection[str]) -> list[str]:
        """Return the subject hashes of the images with `digests`."""
        rows = np.flatnonzero([image.digest in digests for image in self.dataset.images])
        return self.dataset.get_subject_hashes(rows)


def find_overlap(model: LoadedModel, dataset: Dataset) -> DataOverlap:
    """Find the rows of `dataset` that trained or selected `model`, and those related to them."""
    provenance, data_run = model.provenance, _open_data_run(model)
    train_digests, val_digests = set(provenance.train_digests), set(provenance.validation_digests)
    split_by_digest = (
        dict.fromkeys(provenance.test_digests, "test")
        | dict.fromkeys(val_digests, "val")
        | dict.fromkeys(train_digests, "train")
    )
    # An image that is in the dataset already shares a group with its relatives, and needs no matching.
    absent_digests = split_by_digest.keys() - {image.digest for image in dataset.images}
    absent_seen_digests = absent_digests & (train_digests | val_digests)
    clusters = _cluster_with_absent_images(dataset, absent_digests, data_run) if absent_seen_digests else {}
    duplicate_ids = {digest: cluster.duplicate_id for digest, cluster in clusters.items()}
    relation_ids = (
        duplicate_ids if dataset.grouped_by == NO_GROUP else assign_relation_ids(clusters, split_by_digest)
    )

    stored_subjects = data_run.get_subject_hashes(split_by_digest) if data_run else []
    subject_key = load_matching_key(stored_subjects)
    dataset = replace(dataset, subject_hashes=tuple(map(subject_key.add_pseudonyms, dataset.subject_hashes)))

    def mask_duplicate_rows(digests: set[str]) -> Mask:
        duplicates = _expand_to_clusters(digests, duplicate_ids)
        return np.array([image.digest in duplicates for image in dataset.images])

    def mask_related_rows(digests: set[str], shipped_subjects: Sequence[str]) -> Mask:
        subjects = [*shipped_subjects, *(data_run.get_subject_hashes(digests) if data_run else ())]
        relatives = _expand_to_clusters(digests, relation_ids)
        return dataset.mask_related_rows(relatives) | dataset.mask_subject_rows(subjects)

    related_to_training = mask_related_rows(train_digests, provenance.train_subjects)
    related_to_validation = mask_related_rows(val_digests, provenance.validation_subjects)

    notes, is_unverified = [], np.zeros(len(dataset.images), bool)
    if missing_fingerprint_count := len(absent_seen_digests - clusters.keys()):
        notes.append(
            f"The fingerprints of {format_count(missing_fingerprint_count, 'image')} that the model has seen "
            "can't be found in its run or in the cache, so copies and frames of those can't be recognized."
        )
    has_subjects = provenance.group_columns and tuple(provenance.group_columns) != NO_GROUP
    can_match_subjects = subject_key.can_match(stored_subjects) if data_run else provenance.train_subjects
    if has_subjects and absent_seen_digests and not can_match_subjects:
        is_known = related_to_training | related_to_validation | dataset.mask_related_rows(split_by_digest)
        is_unverified[[row for row, hashes in enumerate(dataset.subject_hashes) if hashes]] = True
        is_unverified &= ~is_known
    if is_unverified.any():
        notes.append(
            "The model's subjects can't be read from its run, so "
            f"{format_count(int(is_unverified.sum()), 'image')} may show subjects that it has seen."
        )
    return DataOverlap(
        in_training=mask_duplicate_rows(train_digests),
        in_validation=mask_duplicate_rows(val_digests),
        related_to_training=related_to_training,
        related_to_validation_only=related_to_validation & ~related_to_training,
        is_unverified=is_unverified,
        missing_fingerprint_count=missing_fingerprint_count,
        notes=notes,
    )


def require_known_subjects(model: LoadedModel, overlap: DataOverlap, group_setting: Sequence[str]) -> None:
    """Raise an error if rows may show the model's subjects, unless the user has set `group`."""
    if overlap.unverified_count and not group_setting:
        columns = model.provenance.group_columns
        raise MtlError(
            f"{format_count(overlap.unverified_count, 'image')} in --data may share a "
            f"{format_list(columns)} with the model's training data. Only its run, {model.run_id}, records "
            "those subjects, and they can't be read.\nSet MLFLOW_TRACKING_URI to the store that has the run. "
            f"If that is remote, also set {KEY_VARIABLE} to the content of {get_subject_key_path().name} in "
            "the user data directory of whoever trained the model. Or, if "
            f"every subject is new to the model, pass {format_group_option(columns)}"
        )


def require_fingerprints(
    model: LoadedModel, overlap: DataOverlap, dataset: Dataset, group_setting: Sequence[str]
) -> None:
    """Raise an error if rows may be undetected copies of the model's images, unless `group` is set."""
    if overlap.missing_fingerprint_count and not group_setting:
        raise MtlError(
            f"--data may have copies or frames of {format_count(overlap.missing_fingerprint_count, 'image')} "
            "that trained or selected the model. Their fingerprints are not in the cache, and can't be read "
            f"from its run, {model.run_id}.\nSet MLFLOW_TRACKING_URI to the store that has the run, and "
            f"{KEY_VARIABLE} to the key of the user who trained it. For a run of mtl-core 0.2.0 or earlier, "
            "restore the images to their original paths. Or, if --data has "
            f"no such copy or frame, pass {format_group_option(dataset.grouped_by or NO_GROUP)}"
        )


def read_model_dataset(model: LoadedModel) -> Dataset | None:
    """Read the dataset of the model's run. Returns None if the run is deleted or in another store."""
    return data_run.dataset if (data_run := _open_data_run(model)) else None


def get_model_files(model: LoadedModel) -> FilesByDigest:
    """Return the image files of the model's run, or none if the run is unavailable."""
    return data_run.index_files(restage=True) if (data_run := _open_data_run(model)) else {}


def _open_data_run(model: LoadedModel) -> _DataRun | None:
    try:
        run = get_dataset_run(model.run_id)
        return _DataRun(run, read_split_assignments(run))
    except MtlError:
        return None


def _cluster_with_absent_images(
    dataset: Dataset, absent_digests: Collection[str], data_run: _DataRun | None
) -> dict[str, ClusterIds]:
    """Cluster the images of `dataset` with a model's. A model itself stores only their digests."""
    has_uncached_images = bool(find_uncached_digests(absent_digests))
    run_files = data_run.index_files(restage=has_uncached_images) if data_run else {}
    with download_fingerprints([data_run.run] if data_run and has_uncached_images else []) as paths:
        return cluster_with_missing_files(index_files_by_digest(dataset), absent_digests, run_files, paths)


def _expand_to_clusters(digests: set[str], cluster_ids: Mapping[str, int]) -> set[str]:
    """Return `digests`, and the digests that share a cluster with any of them."""
    matched_ids = {cluster_ids[digest] for digest in digests if digest in cluster_ids}
    return digests.union(digest for digest, cluster_id in cluster_ids.items() if cluster_id in matched_ids)
