"""A round's model: a kernel ridge probe on cached features, with its cross-validated scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.hierarchy import fit_hierarchy
from mtl_core.data.records import Inventory
from mtl_core.data.splits.groups import compute_groups
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.statistics.kernel_ridge import KernelRidge
from mtl_core.tasks import LabeledOutputs, Targets, get_task_type, get_task_type_by_name
from mtl_core.tasks.joint_probe import JointTargets, iter_joint_targets


@dataclass(frozen=True)
class QuickModel:
    """The predictions for the candidates, of each task that has two distinct values to learn."""

    decoder: Decoder
    scores: list[Floats]  # for each task, (candidates, width), as its probe head interprets them
    cv_scores: dict[Task, float]  # the headline metric, on the rows that no model selected

    def compute_uncertainties(self) -> Floats:
        """Compute the (tasks, candidates) uncertainties."""
        pairs = zip(self.decoder.tasks, self.scores, strict=True)
        return np.array(
            [get_task_type(task).probe_head.compute_uncertainty(scores) for task, scores in pairs]
        )

    def suggest_cells(self, candidate_index: int) -> dict[str, str]:
        """Return a candidate's canonical cell for each task. Those of a hierarchy agree."""
        if not self.scores:
            return {}
        scores_by_task = self.decoder.split_logits(
            np.hstack([scores[[candidate_index]] for scores in self.scores])
        )
        return {
            task.name: get_task_type(task).probe_head.predict_cells(task, scores)[0]
            for task, scores in zip(self.decoder.tasks, scores_by_task, strict=True)
        }


def collect_examples(inventory: Inventory) -> Dataset:
    """Return the labelled originals outside the user's held-out splits, in order of content."""
    rows = [
        row
        for row in sorted(inventory.get_readable_indices(), key=inventory.digests.__getitem__)
        if any((record := inventory.rows[row]).labels)
        and record.split in ("", "train")
        and not record.augmented_from
    ]
    cells_by_task = {}
    for task_index, (name, type_name) in enumerate(
        zip(inventory.task_names, inventory.task_types, strict=True)
    ):
        cells = tuple(inventory.rows[row].labels[task_index] for row in rows)
        if len(set(cells) - {""}) > 1:
            cells_by_task[get_task_type_by_name(type_name).create_task(name, cells)] = cells
    return Dataset(
        name=inventory.name,
        tasks=tuple(cells_by_task),
        images=(),
        cells=tuple(cells_by_task.values()),
        splits=np.full(len(rows), "train"),
        groups=compute_groups(
            inventory,
            np.array(rows, np.intp),
            include_near_duplicates=True,
            subject_column_indices=inventory.get_subject_column_indices("named", "likely"),
        ),
        augmented_rows=tuple(index for index, row in enumerate(rows) if inventory.rows[row].is_training_only),
        inventory_indices=tuple(rows),
    )


def fit_quick_model(
    examples: Dataset, example_features: Floats, candidate_features: Floats, hierarchy: Sequence[str]
) -> QuickModel:
    """Fit the probe to `examples`, and predict the candidates. `hierarchy` is the setting."""
    scores_by_task: dict[Task, Floats] = {}
    cv_scores: dict[Task, float] = {}
    for joint in iter_joint_targets(examples.tasks, examples.targets):
        probe = KernelRidge(example_features[joint.rows], joint.encode_targets)
        scores_by_task.update(
            zip(joint.tasks, joint.split_columns(probe.predict(candidate_features)), strict=True)
        )
        cv_scores |= _cross_validate(probe, joint, examples)
    return QuickModel(
        Decoder(examples.tasks, fit_hierarchy(examples, hierarchy) if examples.tasks else ()),
        [scores_by_task[task] for task in examples.tasks],
        {task: cv_scores[task] for task in examples.tasks if task in cv_scores},
    )


def _cross_validate(probe: KernelRidge, joint: JointTargets, examples: Dataset) -> dict[Task, float]:
    """Score the rows that no model selected. The hard cases would make the learning curve fall."""
    groups = examples.groups[joint.rows]
    is_scored = ~np.isin(joint.rows, examples.augmented_rows)
    if len(np.unique(groups)) < 2 or not is_scored.any():
        return {}
    batches, batch_scores = zip(*probe.iter_held_out_predictions(groups), strict=True)
    indices: Indices = np.concatenate(batches)
    scores_by_task = joint.split_columns(np.vstack(batch_scores)[is_scored[indices]])
    return {
        task: _score_task(task, scores, targets[indices[is_scored[indices]]])
        for task, scores, targets in zip(joint.tasks, scores_by_task, joint.targets, strict=True)
    }


def _score_task(task: Task, scores: Floats, targets: Targets) -> float:
    task_type = get_task_type(task)
    labeled = LabeledOutputs(
        task=task,
        task_type=task_type,
        rows=np.arange(len(scores)),
        outputs=task_type.probe_head.compute_outputs(task, scores),
        targets=targets,
        calibration={},
    )
    return task_type.compute_selection_score(labeled, task_type.headline_metric[0])
