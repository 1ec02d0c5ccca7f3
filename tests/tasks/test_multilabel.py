import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score

from mtl_core.ensemble.selection import select_ensemble_weights
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.postprocessing.multilabel import compute_probabilities
from mtl_core.inference.task import Task
from mtl_core.reports.tables import format_score_tables
from mtl_core.tasks import Targets
from mtl_core.tasks.multilabel import Multilabel
from mtl_core.tasks.multilabel.intervals import compute_out_of_group_map
from mtl_core.tasks.multilabel.metrics import compute_chance_map, compute_mean_average_precision
from mtl_core.tasks.scoring import align_outputs, calibrate_decoder
from tests.statistics.simulations import simulate_multilabel

MULTILABEL = Multilabel()
TAGS = tuple("abcdef")
TASK = Task("x", TAGS, "set", (0.0, -1.0, -2.0, -3.0, -4.0, -6.0))
DECODER = Decoder((TASK,))


def sample_outputs_and_targets(row_count, seed):
    """Sample targets from the probabilities of random outputs, which are therefore calibrated."""
    rng = np.random.default_rng(seed)
    outputs = 2 * rng.normal(size=(row_count, len(TAGS)))
    indicators = rng.random(outputs.shape) < expit(outputs + TASK.constants)
    return outputs, Targets(indicators, np.ones(row_count, bool), TAGS)


def score_outputs(outputs, targets):
    (labeled,) = align_outputs(DECODER, outputs, [targets])
    return MULTILABEL.compute_scores(labeled, np.arange(len(labeled.rows)))


@pytest.mark.parametrize("seed", range(5))
def test_mean_average_precision_matches_sklearn_with_ties_and_weights(seed):
    outputs, targets = sample_outputs_and_targets(60, seed)
    scores, indicators = outputs.round(), targets.values
    weights, occurs = np.random.default_rng(seed).random((1, 60)), indicators.any(axis=0)
    expected = average_precision_score(indicators[:, occurs], scores[:, occurs], sample_weight=weights[0])
    assert compute_mean_average_precision(scores, indicators, weights) == pytest.approx([expected])


def test_chance_map_is_mean_of_random_rankings():
    indicators, rng = sample_outputs_and_targets(20, 0)[1].values, np.random.default_rng(0)
    samples = [
        compute_mean_average_precision(rng.random(indicators.shape), indicators, np.ones((1, 20)))
        for _ in range(500)
    ]
    assert compute_chance_map(indicators) == pytest.approx(np.mean(samples), abs=0.01)


def test_scores_include_empty_set_skip_missing_cell_and_count_unseen_tag():
    targets = MULTILABEL.build_targets(TASK, ['["a", "new"]', "[]", "", '["a"]'])
    scores = score_outputs(np.tile([5.0, -5, -5, -5, -5, -5], (4, 1)), targets)
    assert (scores.images, scores.f1, scores.macro_f1) == (3, pytest.approx(2 / 3), pytest.approx(0.4))


def test_scores_without_any_tag_are_zero():
    scores = score_outputs(np.full((3, len(TAGS)), -5.0), MULTILABEL.build_targets(TASK, ["[]"] * 3))
    assert (scores.map, scores.f1, scores.macro_f1, scores.chance) == (0, 0, 0, 0)


def test_calibration_recovers_true_probabilities():
    outputs, targets = sample_outputs_and_targets(300, 0)
    calibration = calibrate_decoder(DECODER, 3 * outputs + 1, [targets]).calibrations["x"]
    errors = compute_probabilities(TASK, 3 * outputs + 1, calibration) - expit(outputs + TASK.constants)
    assert np.abs(errors).mean(axis=0).max() < 0.04


def test_threshold_of_rare_tag_is_shrunk_to_shared_threshold():
    outputs, targets = sample_outputs_and_targets(300, 0)
    thresholds = calibrate_decoder(DECODER, 3 * outputs + 1, [targets]).calibrations["x"]["thresholds"]
    assert targets.values[:, -1].sum() < 10
    assert thresholds[-1] == pytest.approx(np.mean(thresholds), abs=0.04)


def test_ensemble_prefers_overconfident_accurate_member_to_noisy_one():
    outputs, targets = sample_outputs_and_targets(500, 0)
    noisy_outputs = 0.5 * (outputs + 2 * np.random.default_rng(1).normal(size=outputs.shape))
    weights = select_ensemble_weights(
        DECODER, [np.float32(noisy_outputs), np.float32(4 * outputs)], [targets], ()
    )
    assert 4 * weights[1, 0] > 0.8


def test_score_intervals_cover_population_scores():
    population = score_outputs(*sample_outputs_and_targets(20_000, 0))
    samples = [score_outputs(*sample_outputs_and_targets(200, seed)) for seed in range(1, 41)]
    for metric in ("map", "f1", "macro_f1"):
        low, high = np.transpose([getattr(sample, f"{metric}_interval") for sample in samples])
        expected = getattr(population, metric)
        assert np.mean((low <= expected) & (expected <= high)) >= 0.92
        assert np.mean(high - low) < 0.35


@pytest.mark.parametrize(
    "distribution", ["6 tags, one very rare", pytest.param("40 rare tags", marks=pytest.mark.slow)]
)
def test_intervals_of_80_rows_cover_population_scores(distribution):
    for coverage, reported_fraction in simulate_multilabel(distribution, 80, repeats=80).values():
        assert coverage >= 0.92
        assert reported_fraction == 1


def test_out_of_group_map_excludes_same_group_and_includes_ties():
    scores, targets = np.array([[4.0], [3], [2], [2], [1]]), np.array([[1], [1], [1], [0], [1]], bool)
    expected = np.mean([1 / 2, 1 / 2, 2 / 3, 3 / 4])
    assert compute_out_of_group_map(scores, targets, np.array([7, 7, 1, 2, 3])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cells", "expected_text"),
    [(['["a", "b", "c"]', '["d", "new"]'], "1 tag "), (['["a"]', '["b"]'], "2 of the model's 6")],
)
def test_means_over_unseen_or_mostly_absent_tags_have_reason_and_no_interval(cells, expected_text):
    scores = score_outputs(np.zeros((2, len(TAGS))), MULTILABEL.build_targets(TASK, cells))
    assert scores.map_interval is scores.macro_f1_interval is None
    assert scores.f1_interval[0] <= scores.f1 <= scores.f1_interval[1]
    assert expected_text in format_score_tables({"x": scores})[-1]
