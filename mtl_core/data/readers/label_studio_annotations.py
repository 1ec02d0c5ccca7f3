"""Interpret Label Studio annotations: the values of their controls, unselected choices and the vote."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from mtl_core.data.readers.cell_text import EmptySelection, TypedNumber
from mtl_core.data.readers.table_formats import convert_to_text

# A value is a frozenset for choices, and otherwise text.
type Value = frozenset[str] | str
type Record = dict[str, Value]  # the non-empty values of an annotation, by control name

# A control is conditional if an independent one would be confined to its trigger values with at most this
# probability. It is high since a false positive leaves labels missing, but a false negative invents them.
_MAX_CHANCE_PROBABILITY = 0.2


def parse_annotations(cell: str) -> list[Record]:
    """Return the control values of each completed annotation, or of the ground truth if there is one."""
    completed = [annotation for annotation in json.loads(cell or "[]") if not annotation.get("was_cancelled")]
    ground_truth = [annotation for annotation in completed if annotation.get("ground_truth")]
    records = []
    for annotation in ground_truth or completed:
        values_by_control = defaultdict(list)
        for result in annotation["result"]:
            if result.get("from_name"):  # A relation between regions has no control.
                values_by_control[result["from_name"]].append(result["value"])
        labels = {name: _extract_image_label(values) for name, values in values_by_control.items()}
        records.append({name: label for name, label in labels.items() if label})
    return records


def parse_flat_cell(cell: str) -> Value:
    """Return the control value in a cell of a CSV or JSON-MIN export, or else the cell."""
    if not cell.startswith(("{", "[{")):
        return cell
    try:
        value = json.loads(cell)
        return _extract_image_label(value if isinstance(value, list) else [value])
    except ValueError, TypeError, AttributeError, RecursionError:
        return cell


def join_nested_choices(records: Sequence[Record], name: str) -> None:
    """Join the paths in column `name` in place. A flat export writes one nested choice as its bare path.

    A data column may hold lists too, but they don't form a tree, in which an item has one prefix.
    """
    cells = {cell for record in records if isinstance(cell := record.get(name), str)}
    if not cells or not all(cell.startswith('["') for cell in cells):
        return
    try:
        paths = {cell: tuple(json.loads(cell)) for cell in cells}
        choices = {cell: frozenset({"/".join(path)}) for cell, path in paths.items()}
    except ValueError, TypeError, RecursionError:
        return
    roots = {path[0] for path in paths.values()}
    has_choices = any(isinstance(record.get(name), frozenset) for record in records)
    if has_choices or all(roots.isdisjoint(path[1:]) for path in paths.values()):
        for record in records:
            if isinstance(cell := record.get(name), str):
                record[name] = choices[cell]


def _extract_image_label(values: list[dict[str, Any]]) -> Value:
    """Return a control's image-level value. Regions stay nested, so that they never become a task."""
    if len(values) == 1 and len(values[0]) == 1:
        [(control_type, value)] = values[0].items()
        if control_type in ("choices", "taxonomy"):
            return frozenset(item if isinstance(item, str) else "/".join(item) for item in value)
        if control_type in ("rating", "number"):
            text = convert_to_text(value)  # The JSON reader has already made nested numbers text.
            return TypedNumber(text) if re.fullmatch(r"-?\d+\.\d+", text) else text
    return convert_to_text(values)


def fill_empty_selections(annotations: Sequence[Record], names: Collection[str]) -> dict[str, str]:
    """Give each control that was shown but has no result its empty value, in place.

    That is the empty set for a multiple-choice control. Return the control that each conditional
    multiple-choice control depends on.
    """
    columns = {name: [annotation.get(name, "") for annotation in annotations] for name in names}
    parent_by_control = {}
    for name, values in columns.items():
        if all(values):
            continue
        choices = {value for value in values if value and isinstance(value, frozenset)}
        is_multiple_choice = (
            any(len(value) > 1 for value in choices) or len(choices) == len(set(values)) - 1 == 1
        )
        empty_value: Value = frozenset() if is_multiple_choice else EmptySelection()
        is_shown = [True] * len(values)
        for parent, parent_values in columns.items():
            if parent != name and (triggers := _find_triggers(values, parent_values)):
                is_shown = [
                    shown and not triggers.isdisjoint(_get_choices(value))
                    for shown, value in zip(is_shown, parent_values, strict=True)
                ]
                if is_multiple_choice:
                    parent_by_control[name] = parent
        for annotation, shown in zip(annotations, is_shown, strict=True):
            if shown:
                annotation.setdefault(name, empty_value)
    return parent_by_control


def _get_choices(value: Value) -> frozenset[str]:
    return value if isinstance(value, frozenset) else frozenset({value} - {""})


def _find_triggers(values: Sequence[Value], parent_values: Sequence[Value]) -> frozenset[str]:
    """Return the parent's choices on which a control is conditional, if any. An export omits the config."""
    answered = Counter(parent for value, parent in zip(values, parent_values, strict=True) if value)
    if not answered or not all(answered):
        return frozenset()
    choices = list(map(_get_choices, answered))
    triggers = frozenset.intersection(*choices) or frozenset[str]().union(*choices)
    counts = Counter(filter(None, parent_values))
    shown_count = sum(count for value, count in counts.items() if triggers & _get_choices(value))
    # The first annotation with each trigger defines it, so only the further ones are evidence.
    probability = (shown_count / counts.total()) ** max(answered.total() - len(triggers), 0)
    return triggers if probability <= _MAX_CHANCE_PROBABILITY else frozenset()


def compute_majority_vote(values: Iterable[Value]) -> Value | None:
    """Return the most frequent value, or None for a tie. Empty text abstains; the empty set votes."""
    values = list(values)
    ranking = Counter(value for value in values if value != "").most_common(2)
    if not ranking:
        return values[0] if values else ""
    return ranking[0][0] if len(ranking) == 1 or ranking[0][1] > ranking[1][1] else None
