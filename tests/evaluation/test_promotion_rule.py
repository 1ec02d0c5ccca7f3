"""The promotion rule, on simulated predictions."""

import numpy as np
import pytest

from mtl_core.evaluation.promotion_rule import collect_evidence, decide_promotion
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.tasks.comparison import align_outputs_with_cells

LABELS = ("no", "yes")
DECODER = Decoder((Task("a", LABELS), Task("b", LABELS)))


def compare_correctness(champion_is_correct, challenger_is_correct, groups=None, classes=None, **options):
    """Compare two models that are correct where their (rows, 2) masks are true."""
    classes = np.zeros(champion_is_correct.shape, int) if classes is None else classes
    cells = {name: [LABELS[index] for index in column] for name, column in zip("ab", classes.T, strict=True)}

    def make_outputs(is_correct):
        logits = np.eye(2)[np.where(is_correct, classes, 1 - classes)].reshape(-1, 4)
        return align_outputs_with_cells(DECODER, logits, cells)

    groups = np.arange(len(classes)) if groups is None else groups
    return collect_evidence(
        make_outputs(champion_is_correct), make_outputs(challenger_is_correct), groups, **options
    )


def mask_first_rows(counts, row_count=100):
    return np.arange(row_count)[:, None] < counts


def is_promoted(evidence, changed_fraction, attempt_count=1):
    return decide_promotion(evidence, changed_fraction=changed_fraction, attempt_count=attempt_count)[0]


@pytest.mark.parametrize("row_count", [15, 45, 150])
def test_five_points_worse_model_is_rarely_promoted_on_new_data(row_count):
    rng, promotion_count = np.random.default_rng(row_count), 0
    for _ in range(60):
        draws = rng.random((row_count, 1)).repeat(2, axis=1)  # It loses 7% of the images, and wins 2%.
        evidence = compare_correctness(draws > 0.02, draws < 0.93)
        promotion_count += is_promoted(evidence, changed_fraction=1.0)
    assert promotion_count <= 3


@pytest.mark.parametrize(("row_count", "group_size"), [(30, 1), (200, 1), (200, 8)])
def test_equally_accurate_model_is_rarely_promoted_on_unchanged_data(row_count, group_size):
    rng, groups, promotion_count = np.random.default_rng(0), np.arange(row_count) // group_size, 0
    for _ in range(100):
        # A group has one difficulty for both models, and independent noise for each.
        difficulty = rng.normal(size=(row_count, 2))[groups]
        first, second = (difficulty + 0.7 * rng.normal(size=(row_count, 2))[groups] < 1 for _ in range(2))
        promotion_count += is_promoted(compare_correctness(first, second, groups), changed_fraction=0)
    assert promotion_count <= 5


@pytest.mark.parametrize(
    ("correct_counts", "importance", "expected_if_unchanged", "expected_if_doubled"),
    [
        ((80, 80), {}, False, True),
        ((81, 80), {}, False, True),
        ((79, 80), {}, False, False),
        ((92, 80), {}, True, True),
        ((84, 78), {}, False, True),
        ((84, 78), {"b": 3}, False, False),
        ((92, 70), {}, False, False),
        ((92, 70), {"b": 0}, True, True),
    ],
)
def test_decide_promotion_by_gain_and_data_change(
    correct_counts, importance, expected_if_unchanged, expected_if_doubled
):
    evidence = compare_correctness(
        mask_first_rows((80, 80)), mask_first_rows(correct_counts), importance=importance
    )
    assert is_promoted(evidence, 0) == is_promoted(evidence, 1 / 600) == expected_if_unchanged
    assert is_promoted(evidence, 0.5) == expected_if_doubled


def test_repeated_attempts_need_larger_gain_unless_data_has_doubled():
    champion, challenger = mask_first_rows((80, 80)), mask_first_rows((91, 91))
    challenger[:2] = False
    evidence = compare_correctness(champion, challenger)
    assert is_promoted(evidence, 0.01)
    assert not is_promoted(evidence, 0.01, attempt_count=20)
    assert is_promoted(evidence, 2 / 3, attempt_count=20)


def test_tie_is_not_promoted_if_few_rows_of_rare_label_carry_half_the_score():
    is_correct, classes = mask_first_rows((400, 400), 400), mask_first_rows((4, 4), 400).astype(int)
    assert is_promoted(compare_correctness(is_correct, is_correct, classes=classes), 1.0)
    balanced = compare_correctness(is_correct, is_correct, classes=classes, balanced_tasks=["a", "b"])
    assert not is_promoted(balanced, 1.0)


def test_majority_class_predictor_is_not_promoted_on_balanced_tasks():
    classes = mask_first_rows((20, 20), 400).astype(int)
    champion_is_correct, majority_is_correct = mask_first_rows((340, 340), 400), classes == 0
    unbalanced = compare_correctness(champion_is_correct, majority_is_correct, classes=classes)
    balanced = compare_correctness(
        champion_is_correct, majority_is_correct, classes=classes, balanced_tasks=["a", "b"]
    )
    assert is_promoted(unbalanced, changed_fraction=0)
    assert not is_promoted(balanced, changed_fraction=1)
