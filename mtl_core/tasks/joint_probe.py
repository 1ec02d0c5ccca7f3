"""The concatenated probe targets of several tasks, so that one fit serves all that share labeled rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.tasks import Targets, get_task_type


class JointTargets:
    """The tasks at `task_indices`, on the `rows` that have a label for them."""

    def __init__(
        self, tasks: Sequence[Task], targets: Sequence[Targets], task_indices: Sequence[int]
    ) -> None:
        self.task_indices = task_indices
        self.rows = np.flatnonzero(targets[task_indices[0]].is_labeled)
        self.targets = [targets[index][self.rows] for index in task_indices]
        self.tasks = [tasks[index] for index in task_indices]
        self._column_ends = np.cumsum([block.shape[1] for block in self._encode_blocks(np.arange(1))])

    def encode_targets(self, indices: Indices) -> Floats:
        """Return the (indices, outputs) regression targets of `rows[indices]`."""
        return np.hstack(self._encode_blocks(indices))

    def split_columns(self, scores: Floats) -> list[Floats]:
        """Split a (rows, outputs) array into each task's columns."""
        return np.hsplit(scores, self._column_ends[:-1])

    def _encode_blocks(self, indices: Indices) -> list[Floats]:
        return [
            get_task_type(task).probe_head.encode_targets(task, targets.values[indices])
            for task, targets in zip(self.tasks, self.targets, strict=True)
        ]


def iter_joint_targets(tasks: Sequence[Task], targets: Sequence[Targets]) -> Iterator[JointTargets]:
    """Yield each set of tasks that are labeled on the same rows. A task with no label is in none."""
    indices_by_mask: dict[bytes, list[int]] = {}
    for task_index, task_targets in enumerate(targets):
        if task_targets.is_labeled.any():
            indices_by_mask.setdefault(task_targets.is_labeled.tobytes(), []).append(task_index)
    return (JointTargets(tasks, targets, indices) for indices in indices_by_mask.values())
