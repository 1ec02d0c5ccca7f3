import json
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.errors import MtlError
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import HierarchyEdge
from mtl_core.inference.task import Task
from mtl_core.reports.tables import format_group_suffix
from mtl_core.tasks.scoring import (
    ValidationScore,
    align_outputs,
    compute_gain,
    compute_validation_score,
    score_tasks,
)

DECODER = Decoder((Task("a", ("x", "y")), Task("b", ("x", "y"))))
LOGITS = np.log([[0.8, 0.2, 0.5, 0.5]] * 3 + [[0.4, 0.6, 0.5, 0.5]] * 3)
CLASSES = np.array([[0, -1], [0, -1], [2, -1], [0, -1], [1, -1], [-1, -1]])

CALIBRATED_DECODER = Decoder(
    (Task("seen", ("x", "y")), Task("unseen", ("x",)), Task("unlabeled", ("x",))),
    (),
    {"seen": {"temperature": 0.5}},
)
SPARSE_CLASSES = np.array([[0, 1, -1], [0, 1, -1], [0, 2, -1], [1, -1, -1], [-1, -1, -1]])


def score_logits(decoder, logits, targets, metric="accuracy"):
    return compute_validation_score(align_outputs(decoder, logits, targets), dict.fromkeys("ab", metric))


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("accuracy", 3 / 5), ("balanced_accuracy", (2 / 3 + 1 + 0) / 3), ("macro_f1", (2 / 3 + 2 / 3 + 0) / 3)],
)
def test_validation_score_skips_missing_labels_and_counts_unseen_as_errors(make_targets, metric, expected):
    validation = score_logits(DECODER, LOGITS, make_targets(CLASSES), metric)
    assert validation.score == pytest.approx(expected)
    assert validation.loss == pytest.approx(-np.log([0.8, 0.8, 0.4, 0.6]).mean())


def test_validation_score_uses_hierarchical_decoding(make_targets):
    decoder = Decoder(DECODER.tasks, (HierarchyEdge(0, 1, (0, 1)),))
    assert score_logits(decoder, np.array([[0, 5, 1, 0]]), make_targets([[1, 1]])).score == 1


def test_objective_value_is_finite_for_label_that_hierarchy_rules_out(make_targets):
    decoder = Decoder(DECODER.tasks, (HierarchyEdge(0, 1, (0, 0)),))
    assert score_logits(
        decoder, np.array([[1, 0, 0, 1]]), make_targets([[0, 1]])
    ).objective_value == pytest.approx(0.5)


def test_validation_score_requires_a_label(make_targets):
    with pytest.raises(MtlError, match=r"\b0\b.*label"):
        score_logits(DECODER, LOGITS, make_targets(np.full((6, 2), -1)))


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 999_999), st.floats(0, 30), st.floats(0, 30))
def test_objective_value_uses_loss_only_to_break_ties(correct_count, loss, other_loss):
    score = correct_count / 1e6
    assert (
        ValidationScore(score + 1e-6, loss).objective_value
        > ValidationScore(score, other_loss).objective_value
    )
    assert (
        ValidationScore(score, loss).objective_value
        > ValidationScore(score + 1e-16, loss + 0.001).objective_value
    )
    assert round(ValidationScore(score, loss).objective_value, 7) == score


@pytest.mark.parametrize(("importance", "expected"), [({}, 0), ({"a": 3}, 0.5), ({"a": 0}, -1)])
def test_gain_is_weighted_by_importance(make_targets, importance, expected):
    targets = make_targets(np.zeros((40, 2), int))
    correct_on_a = align_outputs(DECODER, np.tile([1, 0, 0, 1], (40, 1)), targets)
    correct_on_b = align_outputs(DECODER, np.tile([0, 1, 1, 0], (40, 1)), targets)
    assert compute_gain(correct_on_a, correct_on_b, np.arange(40), importance).value == pytest.approx(
        expected
    )


def test_score_tasks_matches_hand_computed_values(make_targets):
    labeled_outputs = align_outputs(
        CALIBRATED_DECODER, np.log([[3, 1, 1, 1]] * 5), make_targets(SPARSE_CLASSES)
    )
    scores = score_tasks(labeled_outputs, np.arange(5))
    seen = scores["seen"]
    assert (seen.accuracy, seen.balanced_accuracy, seen.commonest, seen.images) == (0.75, 0.5, 0.75, 4)
    assert seen.macro_f1 == pytest.approx(3 / 7)
    assert seen.calibration_error == pytest.approx(0.9 - 0.75)
    assert seen.log_loss == pytest.approx(-np.log([0.9, 0.9, 0.9, 0.1]).mean())
    assert scores["unseen"].accuracy == scores["unseen"].interval[0] == 0
    assert "unlabeled" not in scores


@pytest.mark.parametrize("groups", [np.arange(5), np.zeros(5, int)])
def test_scores_of_extreme_logits_are_strict_json(make_targets, groups):
    logits = np.eye(5, 4, dtype=np.float32) * 1e4
    scores = score_tasks(align_outputs(CALIBRATED_DECODER, logits, make_targets(SPARSE_CLASSES)), groups)
    text = json.dumps([asdict(task_scores) for task_scores in scores.values()], allow_nan=False)
    assert [task_scores["images"] for task_scores in json.loads(text)] == [4, 3]


def test_scores_and_their_table_count_groups(make_targets):
    logits = np.zeros((len(SPARSE_CLASSES), sum(CALIBRATED_DECODER.output_widths)))
    outputs = align_outputs(CALIBRATED_DECODER, logits, make_targets(np.zeros_like(SPARSE_CLASSES)))
    scores = score_tasks(outputs, np.array([4, 4, 4, 9, 9]))
    assert {task.format_cells()["images"] for task in scores.values()} == {"5 in 2 groups"}
    assert (format_group_suffix(scores, 5), format_group_suffix(scores, 6)) == (" in 2 groups", "")
    assert format_group_suffix(score_tasks(outputs, np.arange(5)), 5) == ""
