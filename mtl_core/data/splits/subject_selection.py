"""Selecting the subject columns among the candidates, once the images have been inspected."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mtl_core.data.dataset import SPLITS
from mtl_core.data.readers.subject_codes import has_subject_codes
from mtl_core.data.records import NOT_AUGMENTED, Inventory, SubjectCandidate, SubjectColumn
from mtl_core.data.splits.groups import GroupIds, find_connected_components, mask_earlier_split_rows
from mtl_core.data.splits.subject_agreement import (
    RowKeys,
    RowSignals,
    has_appearance_agreement,
    has_label_agreement,
)
from mtl_core.data.splits.subject_validation import MAX_GROUP_FRACTION
from mtl_core.inference.task import Floats
from mtl_core.runtime.text_normalization import get_natural_sort_key

# Of the rows, how many a candidate without evidence may remove from the user's splits.
_MAX_UNTESTED_LOSS_FRACTION = 0.15
_MIN_FALLBACK_VALUES_PER_STRATUM = 3
_MIN_TESTABLE_UNIT_COUNT = 30  # Fewer can't show that a code restarts in each label's directory.


@dataclass(frozen=True, eq=False)
class _EncodedCandidate:
    candidate: SubjectCandidate
    values: RowKeys

    def is_nested_in(self, other: _EncodedCandidate) -> bool:
        """Return whether rows that share a value here also share one in `other`."""
        rows = np.flatnonzero(self.values >= 0)
        rows = rows[np.bincount(self.values[rows])[self.values[rows]] > 1]
        other_by_value = np.empty(self.values.max() + 1, np.int64)
        other_by_value[self.values[rows]] = other.values[rows]
        return bool(
            ((other_by_value[self.values[rows]] == other.values[rows]) & (other.values[rows] >= 0)).all()
        )


def add_detected_subjects(
    inventory: Inventory, candidates: Sequence[SubjectCandidate], appearance: Floats
) -> Inventory:
    """Add the `candidates` that identify subjects to `inventory`. Of two that conflict, the first is kept.

    `appearance` has the output of `compute_appearance` for each row.
    """
    # An augmented row repeats its source's cells. Sorting makes the result independent of the row order.
    rows = [row for row in inventory.get_readable_indices() if inventory.source_ids[row] == NOT_AUGMENTED]
    rows.sort(key=inventory.digests.__getitem__)
    if not rows:
        return inventory
    notes = list(inventory.notes)
    selector = _SubjectSelector(inventory, rows, appearance[rows])
    selected = selector.select([_encode_candidate(candidate, rows) for candidate in candidates], notes)
    records = inventory.rows
    if selected:
        records = tuple(
            replace(record, subjects=record.subjects + tuple(candidate.cells[row] for candidate in selected))
            for row, record in enumerate(records)
        )
    columns = (
        SubjectColumn(
            candidate.name,
            "ambiguous" if _is_ambiguous(candidate) else "likely",
            has_few_subjects=candidate.prior == "few_subjects",
        )
        for candidate in selected
    )
    return replace(
        inventory, rows=records, subject_columns=(*inventory.subject_columns, *columns), notes=tuple(notes)
    )


class _SubjectSelector:
    def __init__(self, inventory: Inventory, rows: Sequence[int], appearance: Floats) -> None:
        records = [inventory.rows[row] for row in rows]
        task_cells = list(
            zip(inventory.task_types, zip(*(record.labels for record in records), strict=True), strict=True)
        )
        splits = np.array([SPLITS.index(record.split or "train") for record in records], np.int64)
        labels = [_encode_cells(cells) for type_name, cells in task_cells if type_name != "number"]
        self._signals = RowSignals(
            splits=splits,
            strata=_encode_cells(zip(splits.tolist(), *(keys.tolist() for keys in labels), strict=True)),
            labels=labels,
            numbers=[
                np.array([float(cell or "nan") for cell in cells])
                for type_name, cells in task_cells
                if type_name == "number"
            ],
            appearance=appearance,
        )
        self._duplicates = _encode_cells(inventory.duplicate_ids[rows].tolist())

    def select(self, candidates: Sequence[_EncodedCandidate], notes: list[str]) -> list[SubjectCandidate]:
        """Select the candidates that are certain, then those with evidence, and then the plausible ones."""
        candidates = [encoded for encoded in candidates if encoded.values.max() >= 0]
        selected = [encoded for encoded in candidates if encoded.candidate.prior in ("certain", "ambiguous")]
        remaining = [
            encoded
            for encoded in candidates
            if encoded not in selected and not self._is_index_within_directories(encoded, candidates)
        ]
        agreeing = [encoded for encoded in remaining if self._has_agreement(encoded, self._duplicates)]
        for encoded in remaining:
            finer = [
                other for other in agreeing if other.is_nested_in(encoded) and not encoded.is_nested_in(other)
            ]
            # A site or an age agrees merely because it contains patients. Compare across those.
            if not any(self._may_span_labels(encoded, other) for other in finer) and not (
                encoded in agreeing
                and self._has_agreement(encoded, self._compute_groups([*selected, *finer], self._duplicates))
            ):
                continue
            # For a subject that has most rows, `validate_inferred_subjects` raises an error.
            if self._has_majority_group([*selected, encoded]) and not self._may_have_dominant_subject(
                encoded
            ):
                notes.append(f"Did not group by {encoded.candidate.name}, which would join most rows.")
            else:
                selected.append(encoded)
        for encoded in remaining:
            if encoded not in selected and encoded.candidate.prior == "plausible":
                if self._is_harmless(encoded, selected):
                    selected.append(encoded)
                elif encoded not in agreeing:
                    notes.append(
                        f"Did not group by {encoded.candidate.name}, whose rows agree only by chance. "
                        "If it identifies subjects, pass it as --group."
                    )
        fallbacks = [encoded for encoded in remaining if encoded.candidate.prior == "fallback"]
        for encoded in sorted(fallbacks, key=lambda encoded: -encoded.values.max()):
            if (
                not selected
                and self._is_numbered_within_labels(encoded)
                and self._is_harmless(encoded, selected)
            ):
                selected.append(encoded)
        # A redundant column is kept, since new data may have only that one.
        for encoded in selected[::-1]:
            is_redundant = any(
                other is not encoded
                and encoded.is_nested_in(other)
                and not self._may_span_labels(other, encoded)
                for other in selected
            )
            if is_redundant and encoded.candidate.is_path_part:
                selected.remove(encoded)
        return [encoded.candidate for encoded in candidates if encoded in selected]

    def _has_agreement(self, encoded: _EncodedCandidate, units: GroupIds) -> bool:
        is_numeric = encoded.candidate.is_numeric
        # A composite may contain the label, and then agrees in it trivially.
        return (
            not encoded.candidate.is_composite
            and has_label_agreement(encoded.values, units, self._signals, is_numeric=is_numeric)
        ) or has_appearance_agreement(encoded.values, units, self._signals, is_numeric=is_numeric)

    def _is_index_within_directories(
        self, encoded: _EncodedCandidate, candidates: Sequence[_EncodedCandidate]
    ) -> bool:
        """Return whether a few codes restart in many directories, as each patient's `clip1` does."""
        return encoded.candidate.prior == "few_subjects" and any(
            other.candidate.is_composite
            and other.candidate.prior == "plausible"
            and other.is_nested_in(encoded)
            and not self._may_span_labels(encoded, other)
            and not has_appearance_agreement(
                encoded.values, self._compute_groups([other]), self._signals, is_numeric=False
            )
            for other in candidates
        )

    def _may_span_labels(self, encoded: _EncodedCandidate, finer: _EncodedCandidate) -> bool:
        """Return whether `finer` divides a few codes by label alone, as cat/video1 and dog/video1 do.

        Those may be one video or two. Grouping by the code is leak-free in both cases.
        """
        if encoded.candidate.prior != "few_subjects" or not finer.candidate.is_composite:
            return False
        cells = _encode_cells(zip(encoded.values.tolist(), self._signals.strata.tolist(), strict=True))
        is_divided_by_label = _EncodedCandidate(
            encoded.candidate, np.where(encoded.values < 0, -1, cells)
        ).is_nested_in(finer)
        return (
            is_divided_by_label
            and int(encoded.values.max()) < int(finer.values.max()) < _MIN_TESTABLE_UNIT_COUNT
        )

    def _may_have_dominant_subject(self, encoded: _EncodedCandidate) -> bool:
        """Return whether the most frequent value may be one subject with most rows, and not a placeholder."""
        if encoded.candidate.prior == "few_subjects":
            return True
        is_dominant = encoded.values == np.bincount(encoded.values[encoded.values >= 0]).argmax()
        if is_dominant.mean() <= MAX_GROUP_FRACTION:  # Only a chain through other candidates joins most rows.
            return False
        # The other rows are paired arbitrarily, so that only the dominant value can agree.
        values = np.where(is_dominant, 0, 1 + np.cumsum(~is_dominant) // 2)
        return _has_subject_codes(encoded.candidate) or has_appearance_agreement(
            values, self._duplicates, self._signals, is_numeric=False
        )

    def _is_numbered_within_labels(self, encoded: _EncodedCandidate) -> bool:
        """Return whether the values number the subjects within each label, as dog_3 in dog_3_left does."""
        min_value_count = _MIN_FALLBACK_VALUES_PER_STRATUM * int(self._signals.strata.max() + 1)
        return int(encoded.values.max()) + 1 >= min_value_count and has_label_agreement(
            encoded.values, self._duplicates, self._signals, is_numeric=False
        )

    def _is_harmless(self, encoded: _EncodedCandidate, selected: Sequence[_EncodedCandidate]) -> bool:
        previous_loss, loss = (
            mask_earlier_split_rows(self._compute_groups(subset), self._signals.splits).mean()
            for subset in (selected, [*selected, encoded])
        )
        is_cheap = loss - previous_loss <= _MAX_UNTESTED_LOSS_FRACTION
        return bool(is_cheap) and not self._has_majority_group([*selected, encoded])

    def _has_majority_group(self, candidates: Sequence[_EncodedCandidate]) -> bool:
        groups = self._compute_groups(candidates)
        return bool(np.bincount(groups).max() > MAX_GROUP_FRACTION * len(groups))

    def _compute_groups(self, candidates: Sequence[_EncodedCandidate], *other_keys: RowKeys) -> GroupIds:
        key_spaces = [[keys] for keys in (*other_keys, *(encoded.values for encoded in candidates))]
        return find_connected_components(len(self._duplicates), key_spaces)


def _is_ambiguous(candidate: SubjectCandidate) -> bool:
    """Return whether `candidate` may hold labels or categories, whose rows agree as those of subjects do."""
    return candidate.prior == "ambiguous" or (
        candidate.prior == "few_subjects" and not _has_subject_codes(candidate)
    )


def _has_subject_codes(candidate: SubjectCandidate) -> bool:
    return has_subject_codes(candidate.name, set(candidate.cells) - {""})


def _encode_candidate(candidate: SubjectCandidate, rows: Sequence[int]) -> _EncodedCandidate:
    cells = [candidate.cells[row] for row in rows]
    ordered_values = sorted(set(cells), key=get_natural_sort_key) if candidate.is_numeric else ()
    return _EncodedCandidate(candidate, _encode_cells(cells, ordered_values))


def _encode_cells(cells: Iterable[Hashable], ordered_values: Iterable[str] = ()) -> RowKeys:
    """Number the distinct `cells` from 0, starting with `ordered_values`. An empty cell is -1."""
    key_by_value: dict[Hashable, int] = {"": -1}
    for value in ordered_values:
        key_by_value.setdefault(value, len(key_by_value) - 1)
    return np.array([key_by_value.setdefault(cell, len(key_by_value) - 1) for cell in cells], np.int64)
