"""Multilabel label issues: tags that are probably missing from a row, or probably spurious."""

import json
from collections.abc import Iterator
from itertools import compress
from typing import override

import numpy as np

from mtl_core.inference.postprocessing.multilabel import compute_log_odds
from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task
from mtl_core.statistics.label_noise import MIN_ERROR_PROBABILITY, LabelNoiseModel, fit_label_noise
from mtl_core.tasks.base import (
    MIN_OUT_OF_GROUP_EXAMPLES,
    PROBE_LOGIT_SCALE,
    LabelIssue,
    LabelIssueDetector,
    Targets,
)
from mtl_core.tasks.multilabel.calibration import fit_platt_scaling


class MultilabelIssueDetector(LabelIssueDetector):
    def __init__(self, task: Task, targets: Targets, groups: Indices) -> None:
        self._targets: Mask = targets.values
        self._tag_counts = self._targets.sum(axis=0)
        self._groups = np.unique(groups, return_inverse=True)[1]
        self._rows_by_group = np.split(np.argsort(self._groups), np.bincount(self._groups).cumsum()[:-1])
        # The probe scores every tag of the targets, and its scores already include the priors.
        self._task = Task(task.name, targets.labels, task.type_name, (0.0,) * len(targets.labels))
        self._calibration: Calibration = {}
        self._noise_model: LabelNoiseModel | None = None

    @override
    def find_issues(self, rows: Indices, scores: Floats) -> Iterator[LabelIssue]:
        targets, outputs = self._targets[rows], PROBE_LOGIT_SCALE * (scores - 0.5)
        self._calibration = self._calibration or fit_platt_scaling(self._task, outputs, targets)
        log_odds = compute_log_odds(self._task, outputs, self._calibration)
        # Each pair of a row and a tag is an example with two classes.
        logits, classes = log_odds.reshape(-1, 1) * [0, 1], targets.ravel().astype(np.intp)
        self._noise_model = self._noise_model or fit_label_noise(logits, classes)
        error_probabilities = self._noise_model.compute_error_probabilities(logits, classes)
        error_probabilities = error_probabilities.reshape(targets.shape)
        is_issue = (error_probabilities >= MIN_ERROR_PROBABILITY) & ((log_odds > 0) != targets)
        for index, tag_index in np.argwhere(is_issue).tolist():
            example_count = self._count_out_of_group_examples(int(rows[index]), tag_index)
            is_issue[index, tag_index] = example_count >= MIN_OUT_OF_GROUP_EXAMPLES
        for index, tag_index in np.argwhere(is_issue).tolist():
            tag, has_tag = self._task.labels[tag_index], targets[index, tag_index]
            suggested_tags = compress(self._task.labels, targets[index] ^ is_issue[index])
            yield LabelIssue(
                row=int(rows[index]),
                observed_label=tag if has_tag else f"no {tag}",
                predicted_label=f"no {tag}" if has_tag else tag,
                suggested_cell=json.dumps(sorted(suggested_tags), ensure_ascii=False),
                confidence=float(error_probabilities[index, tag_index]),
            )

    def _count_out_of_group_examples(self, row: int, tag_index: int) -> int:
        """Count the rows of other groups that agree with `row` on the presence of the tag."""
        has_tag, positive_count = self._targets[row, tag_index], self._tag_counts[tag_index]
        total_count = positive_count if has_tag else len(self._targets) - positive_count
        group_rows = self._rows_by_group[self._groups[row]]
        return int(total_count - (self._targets[group_rows, tag_index] == has_tag).sum())
