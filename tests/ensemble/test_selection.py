import numpy as np
import pytest

from mtl_core.ensemble import selection
from mtl_core.ensemble.selection import MAX_ENSEMBLE_SIZE, allocate_refit_tails, select_ensemble_weights
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.tasks import Targets, get_task_type_by_name

ROW_COUNT = 600
DECODER = Decoder((Task("a", tuple("xyz")), Task("b", tuple("xyz"))))


@pytest.fixture
def targets() -> list[Targets]:
    class_indices = np.random.default_rng(0).integers(3, size=(2, ROW_COUNT))
    return [Targets(values, np.ones(ROW_COUNT, bool), tuple("xyz")) for values in class_indices]


def simulate_logits(targets: list[Targets], margins, seed, scale=1):
    """Return unit Gaussian noise, plus each task's margin on the true class, times `scale`."""
    noise = np.random.default_rng(seed).normal(size=(ROW_COUNT, 6))
    signal = [
        margin * np.eye(3)[task_targets.values] for margin, task_targets in zip(margins, targets, strict=True)
    ]
    return np.float32(scale * (np.hstack(signal) + noise))


def test_each_task_selects_its_most_accurate_candidate(targets):
    candidates = [simulate_logits(targets, (2, 0), 1), simulate_logits(targets, (0, 2), 2)]
    weights = select_ensemble_weights(DECODER, candidates, targets, ())
    assert (np.diag(weights) > 0.9 * weights.sum(axis=0)).all()


def test_accurate_underconfident_candidate_outweighs_confident_one(targets):
    confident, underconfident = (
        simulate_logits(targets, (1, 1), 2),
        simulate_logits(targets, (2, 2), 1, scale=0.5),
    )
    weights = select_ensemble_weights(DECODER, [confident, underconfident], targets, ())
    assert (0.5 * weights[1] > 1.5 * weights[0]).all()


def test_ensemble_of_independent_candidates_beats_each_within_size_limit(targets: list[Targets]):
    def compute_accuracy(logits):
        return (logits[:, :3].argmax(1) == targets[0].values).mean()

    candidates = [simulate_logits(targets, (1, 1), seed) for seed in range(1, 10)]
    weights = select_ensemble_weights(DECODER, candidates, targets, ())
    ensemble_logits = np.tensordot(weights[:, 0], candidates, axes=1)
    assert compute_accuracy(ensemble_logits) > max(map(compute_accuracy, candidates)) + 0.1
    assert np.count_nonzero(weights.any(axis=1)) == MAX_ENSEMBLE_SIZE


def test_shrinkage_moves_weights_of_equivalent_candidates_towards_uniform(targets, monkeypatch):
    def compute_weight_std(seed):
        base_logits = simulate_logits(targets, (1, 1), seed)
        candidates = [
            base_logits + 0.3 * simulate_logits(targets, (0, 0), 100 * seed + index) for index in range(4)
        ]
        weights = select_ensemble_weights(DECODER, candidates, targets, ())
        return (weights / weights.sum(axis=0)).std(axis=0).mean()

    std_with_shrinkage = np.mean([compute_weight_std(seed) for seed in range(1, 9)])
    monkeypatch.setattr(selection, "_SHRINKAGE_FACTORS", ())
    assert std_with_shrinkage < 0.7 * np.mean([compute_weight_std(seed) for seed in range(1, 9)])


@pytest.mark.parametrize("row_count", [10, 20, ROW_COUNT])
def test_shrinkage_skips_regression_tasks(targets, row_count, monkeypatch):
    rng, task_type = np.random.default_rng(0), get_task_type_by_name("number")
    cells = [str(value) for value in rng.normal(50, 10, row_count)]
    task = task_type.create_task("n", cells)
    regression_targets = task_type.build_targets(task, cells)
    accurate_outputs = task_type.encode_targets(task, regression_targets.values) + rng.normal(
        0, 0.3, row_count
    )
    candidates = [
        np.float32(
            np.column_stack([simulate_logits(targets, (margin, 0), 1 + margin)[:row_count, :3], outputs])
        )
        for margin, outputs in ((3, rng.normal(0, 0.1, row_count)), (0, accurate_outputs))
    ]
    decoder = Decoder((DECODER.tasks[0], task))
    all_targets = [targets[0][np.arange(row_count)], regression_targets]
    weights = select_ensemble_weights(decoder, candidates, all_targets, ())
    monkeypatch.setattr(selection, "_SHRINKAGE_FACTORS", ())
    assert weights[0, 0] > 0
    assert weights[:, 1] == pytest.approx(select_ensemble_weights(decoder, candidates, all_targets, ())[:, 1])


def test_task_without_validation_labels_uses_first_candidate(targets: list[Targets]):
    targets[1].is_labeled[:] = False
    candidates = [simulate_logits(targets, (0, 0), 1), simulate_logits(targets, (3, 3), 2)]
    assert select_ensemble_weights(DECODER, candidates, targets, ())[:, 1] == pytest.approx([1, 0])


@pytest.mark.parametrize(("task_name", "specialists"), [("a", slice(0, 4)), ("b", slice(4, 8))])
def test_important_task_gets_most_members(targets, task_name, specialists):
    candidates = [simulate_logits(targets, (1, 0) if index < 4 else (0, 1), index + 1) for index in range(8)]
    is_selected = select_ensemble_weights(DECODER, candidates, targets, (), {task_name: 10}).any(axis=1)
    assert is_selected[specialists].sum() > is_selected.sum() / 2


def test_extra_refit_tails_go_to_member_with_highest_weight():
    assert allocate_refit_tails(np.array([[0.1, 0.0], [0.9, 1.0]]), 4) == [1, 3]


def test_extra_refit_tails_go_to_member_of_important_task():
    assert allocate_refit_tails(np.eye(2), 4, np.array([1.0, 5.0])) == [1, 3]
