"""The predictions on which two models differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from mtl_core.data.image_ref import ImageRef
from mtl_core.tasks import LabeledOutputs


@dataclass(frozen=True, kw_only=True)
class Change:
    path: str
    task: str
    label: str
    first: str
    second: str
    better: str | None  # "first" or "second"; None where they are equally wrong
    sha256: str  # of the file


def find_changed_predictions(
    first: Sequence[LabeledOutputs],
    second: Sequence[LabeledOutputs],
    images: Sequence[ImageRef],
    cells: Mapping[str, Sequence[str]],
) -> list[Change]:
    """Return the changed predictions, largest change first. `cells` holds each task's raw targets.

    Two correct predictions are no change, even if their text differs: a renamed label, or two close numbers.
    """
    keyed_changes = [
        keyed_change
        for first_outputs, second_outputs in zip(first, second, strict=True)
        for keyed_change in _iter_task_changes(first_outputs, second_outputs, images, cells)
    ]
    return [change for _, change in sorted(keyed_changes, key=itemgetter(0), reverse=True)]


def _iter_task_changes(
    first: LabeledOutputs,
    second: LabeledOutputs,
    images: Sequence[ImageRef],
    cells: Mapping[str, Sequence[str]],
) -> Iterator[tuple[tuple[float, float], Change]]:
    """Yield one task's changes with their sort keys: the score difference, then the worse error."""
    task_type, task_name = second.task_type, second.task.name
    first_captions = task_type.format_predictions(first.task, first.outputs, first.calibration)
    second_captions = task_type.format_predictions(second.task, second.outputs, second.calibration)
    gains = task_type.compute_row_scores(second) - task_type.compute_row_scores(first)
    severities = np.maximum(task_type.compute_error_severity(first), task_type.compute_error_severity(second))
    for index in np.flatnonzero(severities).tolist():
        first_prediction, second_prediction = first_captions[index][0], second_captions[index][0]
        if first_prediction == second_prediction:
            continue
        row, gain = second.rows[index], gains[index]
        image: ImageRef = images[row]
        change = Change(
            path=image.name,
            task=task_name,
            label=task_type.format_cell(cells[task_name][row]),
            first=first_prediction,
            second=second_prediction,
            better=None if gain == 0 else "second" if gain > 0 else "first",
            sha256=image.digest,
        )
        yield (min(abs(gain), 1), severities[index]), change
