"""Groups: the connected components of rows that aren't statistically independent."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from mtl_core.data.records import Inventory, SubjectColumn
from mtl_core.inference.task import Indices, Mask
from mtl_core.runtime.text_normalization import normalize_name, normalize_text
from mtl_core.settings.data import split_name_pattern

type GroupIds = NDArray[np.int64]  # one for each row, numbered from 0 in order of first occurrence
type _RowKeys = NDArray[np.int64]  # one for each row; negative where the row has none


def compute_groups(
    inventory: Inventory,
    rows: Indices,
    *,
    include_near_duplicates: bool = False,
    subject_column_indices: Iterable[int] | None = None,
) -> GroupIds:
    """Group the inventory's `rows` by duplicates, augmentation sources and subjects.

    With `include_near_duplicates`, near-identical frames share a group too. `subject_column_indices`
    defaults to the columns that `--group` names.
    """
    column_indices = (
        inventory.get_subject_column_indices("named")
        if subject_column_indices is None
        else subject_column_indices
    )
    key_spaces = [[inventory.duplicate_ids[rows], inventory.source_ids[rows]]]
    if include_near_duplicates:
        key_spaces.append([inventory.near_duplicate_ids[rows]])
    key_spaces += ([_encode_subjects(inventory, rows, column_index)] for column_index in column_indices)
    return find_connected_components(len(rows), key_spaces)


def compute_subject_groups(inventory: Inventory, rows: Indices, column_indices: Iterable[int]) -> GroupIds:
    """Group the inventory's `rows` by the subject columns at `column_indices` alone."""
    key_spaces = [[_encode_subjects(inventory, rows, column_index)] for column_index in column_indices]
    return find_connected_components(len(rows), key_spaces)


def compute_predefined_split_groups(
    inventory: Inventory, rows: Indices, *, has_group_setting: bool
) -> GroupIds:
    """Group `rows` whose splits are predefined: the user's own splits, and evaluation data."""
    column_indices = inventory.get_subject_column_indices("named", "likely")
    groups = compute_groups(
        inventory, rows, include_near_duplicates=True, subject_column_indices=column_indices
    )
    # Under a fixed camera most frames are near-duplicates, and `--group` says what is independent instead.
    if has_group_setting and np.bincount(groups).max() > len(rows) / 2:
        return compute_groups(inventory, rows, subject_column_indices=column_indices)
    return groups


def mask_earlier_split_rows(groups: GroupIds, split_ranks: NDArray[np.int64]) -> Mask:
    """Mask the rows whose group also has a row in a later split. `split_ranks` are indices into `SPLITS`."""
    max_ranks = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(max_ranks, groups, split_ranks)
    return np.asarray(split_ranks < max_ranks[groups])


def hash_row_subjects(inventory: Inventory, row: int) -> tuple[str, ...]:
    """Return the hashes of a row's subjects, in the columns that are named or likely to hold subjects."""
    values = zip(inventory.subject_columns, inventory.rows[row].subjects, strict=False)
    return tuple(
        _hash_column_subject(column, value)
        for column, value in values
        if value and column.certainty != "ambiguous"
    )


def hash_file_name_subject(name_part: str) -> str:
    """Return the hash of a subject that a file name contains. It doesn't depend on the pattern."""
    return _hash_subject("file name part", name_part)


def hash_directory_subject(directory_name: str) -> str:
    """Return the hash of a subject that a directory names. It doesn't depend on the directory's depth."""
    return _hash_subject("folder", directory_name)


def _hash_column_subject(column: SubjectColumn, value: str) -> str:
    if column.is_directory_level:
        return hash_directory_subject(value)
    return (
        hash_file_name_subject(value)
        if split_name_pattern(column.name)
        else _hash_subject(column.name, value)
    )


def _hash_subject(column_name: str, value: str) -> str:
    """Return a hash that identifies a subject in any dataset. Runs and models store it."""
    return hashlib.sha256(
        f"{normalize_name(column_name)}={normalize_text(value)}".encode(errors="replace")
    ).hexdigest()[:16]


def _encode_subjects(inventory: Inventory, rows: Indices, column_index: int) -> _RowKeys:
    key_by_value = {"": -1}
    values = (inventory.rows[row].subjects[column_index] for row in rows)
    return np.array([key_by_value.setdefault(value, len(key_by_value)) for value in values], np.int64)


def find_connected_components(row_count: int, key_spaces: Sequence[Sequence[_RowKeys]]) -> GroupIds:
    """Connect the rows that have an equal key in any of the arrays of one key space."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    # The graph has a node for each row, followed by a node for each key.
    sources, targets, node_count = [np.arange(row_count)], [np.arange(row_count)], row_count
    for key_space in key_spaces:
        for keys in key_space:
            sources.append(np.flatnonzero(keys >= 0))
            targets.append(node_count + keys[keys >= 0])
        node_count += max(int(keys.max(initial=0)) for keys in key_space) + 1
    edges = np.concatenate(sources), np.concatenate(targets)
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (node_count, node_count))
    return np.asarray(connected_components(graph, directed=False)[1][:row_count], np.int64)
