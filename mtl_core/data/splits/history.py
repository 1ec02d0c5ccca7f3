"""Split history: rows inherit the splits that they had in earlier runs under the same model name."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from mtl_core.data.dataset import SPLIT_DTYPE, SPLITS, SplitNames
from mtl_core.data.duplicates.missing_files import FilesByDigest, cluster_with_missing_files
from mtl_core.data.duplicates.relatives import assign_relation_ids
from mtl_core.data.records import Inventory
from mtl_core.data.splits.groups import hash_row_subjects
from mtl_core.data.splits.subject_pseudonyms import load_matching_key
from mtl_core.data.staging.origins import get_source_name
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.formatting import format_count

_FILE_DIGEST_LENGTH = 64  # in hex digits; a subject hash is shorter

# Provides the files that hold the stored fingerprints of some digests, until the context exits.
type FingerprintSource = Callable[[Collection[str]], AbstractContextManager[Sequence[Path]]]


def is_file_digest(key: str) -> bool:
    """Return whether a key of a `SplitHistory` identifies a file, and not a subject."""
    return len(key) == _FILE_DIGEST_LENGTH


def _fetch_no_fingerprints(_digests: Collection[str]) -> AbstractContextManager[Sequence[Path]]:
    return nullcontext(())


@dataclass(frozen=True)
class SplitHistory:
    """The splits of earlier runs. A key is a file digest or a subject hash.

    Keys are never deleted, since removed rows may return.
    """

    model_name: str = ""
    split_seed: int = 0
    split_by_key: Mapping[str, str] = field(default_factory=dict)
    trained_keys: frozenset[str] = frozenset()  # that any model version has trained on
    version_run_ids: tuple[str, ...] = ()  # of the model versions that are included
    files: FilesByDigest = field(default_factory=dict)  # of the latest runs; not serialized
    fetch_fingerprints: FingerprintSource = field(default=_fetch_no_fingerprints, compare=False)  # likewise

    def drop_image_sources(self) -> Self:
        """Return the part of the history that is serialized."""
        return replace(self, files={}, fetch_fingerprints=_fetch_no_fingerprints)

    def get_earliest_split(self, keys: Iterable[str]) -> str:
        """Return the earliest split of `keys`, or "" if all are new. A trained key's test counts as train."""
        splits = (
            "train" if split == "test" and key in self.trained_keys else split
            for key in keys
            if (split := self.split_by_key.get(key))
        )
        return min(splits, key=SPLITS.index, default="")


EMPTY_SPLIT_HISTORY = SplitHistory()


@dataclass(frozen=True)
class InheritedSplits:
    """What the split history implies for each row."""

    splits: SplitNames  # "" for a new row
    is_trained: Mask  # a model version has trained on the row, a duplicate of it, or its subject


def get_inherited_splits(
    inventory: Inventory, rows: Indices, history: SplitHistory, notes: list[str]
) -> InheritedSplits:
    """Return each row's earlier split: its file's, else a relative's, else its subject's.

    Append to `notes` if earlier files can't be found.
    """
    if not history.split_by_key:
        return InheritedSplits(np.full(len(rows), "", SPLIT_DTYPE), np.zeros(len(rows), bool))
    known_digests = defaultdict(list)  # by duplicate ID
    for row in inventory.get_readable_indices():
        if inventory.digests[row] in history.split_by_key:
            known_digests[inventory.duplicate_ids[row]].append(inventory.digests[row])
    new_rows = [row for row in rows.tolist() if inventory.duplicate_ids[row] not in known_digests]
    for row, digests in _find_removed_relatives(inventory, new_rows, history, notes).items():
        known_digests[inventory.duplicate_ids[row]] += digests
    splits, is_trained, subject_key = [], [], load_matching_key(history.split_by_key)
    for row in rows.tolist():
        duplicate_digests, subject_hashes = (
            known_digests[inventory.duplicate_ids[row]],
            subject_key.add_pseudonyms(hash_row_subjects(inventory, row)),
        )
        splits.append(
            history.get_earliest_split([inventory.digests[row]])
            or history.get_earliest_split(duplicate_digests)
            or history.get_earliest_split(subject_hashes)
        )
        is_trained.append(not history.trained_keys.isdisjoint([*duplicate_digests, *subject_hashes]))
    return InheritedSplits(np.array(splits, SPLIT_DTYPE), np.array(is_trained, bool))


def _find_removed_relatives(
    inventory: Inventory, new_rows: Sequence[int], history: SplitHistory, notes: list[str]
) -> dict[int, list[str]]:
    """Return, for each of `new_rows`, digests of its removed duplicates and near-duplicates."""
    file_digests = set(filter(is_file_digest, history.split_by_key))
    missing_digests = file_digests.difference(inventory.digests)
    if not (new_rows and missing_digests):
        return {}
    new_files = {
        inventory.digests[row]: (inventory.rows[row].path, inventory.rows[row].labels) for row in new_rows
    }
    with history.fetch_fingerprints(missing_digests) as fingerprint_paths:
        clusters = cluster_with_missing_files(new_files, missing_digests, history.files, fingerprint_paths)
    relation_ids = assign_relation_ids(clusters, history.split_by_key)
    # A video may have thousands of frames, and one digest of each (split, is trained) stands for the rest.
    relatives: dict[int | None, dict[tuple[str, bool], str]] = defaultdict(dict)  # by relation ID
    digests_by_name = defaultdict(list)
    for digest in missing_digests:
        if digest in relation_ids:
            status = history.split_by_key[digest], digest in history.trained_keys
            relatives[relation_ids[digest]][status] = digest
        elif digest in history.files:  # A false match by name is harmless: a new image may be in any split.
            digests_by_name[_get_name_key(history.files[digest][0])].append(digest)
    matches = {
        row: list(relatives[relation_ids.get(inventory.digests[row])].values())
        or digests_by_name.get(_get_name_key(inventory.rows[row].path), [])
        for row in new_rows
    }
    # Those files aren't in this run's data, so its scores hold. `find_overlap` guards comparisons.
    if unmatched_digests := missing_digests.difference(relation_ids, *matches.values()):
        notes.append(
            f"The fingerprints of {format_count(len(unmatched_digests), 'image')} of earlier runs can't be "
            "found, so copies of those are split as new, and --promote keeps a champion that has seen them."
        )
    return matches


def _get_name_key(path: Path) -> tuple[str, str]:
    source_path = Path(get_source_name(path))
    return source_path.parent.name, source_path.stem
