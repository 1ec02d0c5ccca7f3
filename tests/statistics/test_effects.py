"""Effects on simulated studies, in which every trial is scored on the same validation rows."""

from dataclasses import replace

import numpy as np
import pytest

from mtl_core.statistics.effects import TrialMeasurements, compute_mean_interval, estimate_effects
from mtl_core.statistics.jackknife import Jackknife

pytestmark = pytest.mark.filterwarnings("error")

TASKS = ["a", "b", "c"]
WEIGHTS = [f"weight.{task}" for task in TASKS]
STARTS = [10, 4, 6, 8] + [4] * 9 + [6] * 9 + [4] * 8


def draw_params(rng):
    """Return a default study's settings: four reference trials, and three batches at one start each."""
    weights, rates = 10 ** rng.uniform(-1, 0, (30, 3)), 1e-3 * 4 ** rng.uniform(-1, 1, 30)
    weights[:4], rates[:4] = 1, 1e-3
    weights /= weights.sum(axis=1, keepdims=True)
    return [
        dict(zip(WEIGHTS, row, strict=True)) | {"lr": lr, "tail_start": start}
        for row, lr, start in zip(weights.tolist(), rates.tolist(), STARTS, strict=True)
    ]


def simulate_study(
    seed, shift=lambda params: 0, row_slope_std=0.0, trial_std=0.03, group_size=1, params=None
):
    """Simulate 300 rows' margins for each trial and task. A row is correct if its margin is positive.

    `shift` moves all margins of a trial. Each group of rows also responds to the log of its task's weight,
    with a random slope whose mean is 0: an effect on this sample that new rows would not show.
    """
    rng = np.random.default_rng(seed)
    params = params or draw_params(rng)
    group_count = 300 // group_size
    log_weights = np.log([[trial[name] for name in WEIGHTS] for trial in params])
    shifts = np.array([np.broadcast_to(shift(trial), 3) for trial in params])
    margins = rng.normal(1, 1, (group_count, 1, 3)) + rng.normal(0, 0.3, (group_count, len(params), 3))
    margins += shifts + rng.normal(0, trial_std, shifts.shape)
    if row_slope_std:  # A rotation of two normal variates leaves their distribution as it is.
        angles = row_slope_std * log_weights
        margins = (
            1
            + (margins - 1) * np.cos(angles)
            + rng.normal(0, 1.09**0.5, (group_count, 1, 3)) * np.sin(angles)
        )
    row_values = np.stack([margins > 0, np.logaddexp(0, -2 * margins)], axis=-1).repeat(group_size, axis=0)
    jackknife = Jackknife.from_groups(np.arange(len(row_values)) // group_size, 300)
    replicates = np.array([row_values[rows].mean(axis=0) for rows in jackknife.replicates])
    return TrialMeasurements(
        numbers=range(len(params)),
        params=params,
        repeats=[0] * len(params),
        task_names=TASKS,
        score_names=["accuracy"] * 3,
        importance=np.ones(3),
        sample_sizes=np.full(3, group_count),
        values=row_values.mean(axis=0),
        deviations=jackknife.compute_deviations(replicates),
    )


def raise_task_a(params):
    """About 10 points of accuracy between the compared weights."""
    return 0.28 * np.log(params["weight.a"] / 0.3), 0, 0


def penalize_extreme_rates(params):
    return -0.25 * np.log(params["lr"] / 1e-3) ** 2


def get_statuses(trials):
    return {setting.setting: setting.status for setting in estimate_effects(trials).settings}


def get_score_effect(trials, name, task):
    (setting,) = (setting for setting in estimate_effects(trials).settings if setting.setting == name)
    return next(effect for effect in setting.select_effects("score") if effect.task == task)


@pytest.mark.parametrize("seed_count", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_weight_that_matters_is_ranked_first_in_nine_of_ten_studies(seed_count):
    firsts = [estimate_effects(simulate_study(seed, raise_task_a)).settings[0] for seed in range(seed_count)]
    assert np.mean([(first.setting, first.status) == ("weight.a", "significant") for first in firsts]) >= 0.9


@pytest.mark.parametrize("seed_count", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "noise",
    [{}, {"trial_std": 0.2}, {"row_slope_std": 0.7}, {"row_slope_std": 0.7, "group_size": 10}],
    ids=str,
)
def test_effect_is_claimed_in_at_most_one_of_ten_studies_without_any(noise, seed_count):
    claims = [
        "significant" in get_statuses(simulate_study(seed, **noise)).values() for seed in range(seed_count)
    ]
    assert np.mean(claims) <= 0.1


def test_sampling_of_rows_is_what_prevents_false_claims():
    studies = (simulate_study(seed, row_slope_std=0.7, trial_std=0) for seed in range(10))
    statuses = [get_statuses(replace(trials, deviations=0 * trials.deviations)) for trials in studies]
    assert sum("significant" in status.values() for status in statuses) >= 5


def test_interval_contains_true_change():
    from scipy.special import ndtr

    for seed in range(10):
        effect = get_score_effect(simulate_study(seed, raise_task_a), "weight.a", "a")
        start, end = (
            ndtr((1 + raise_task_a({"weight.a": x})[0]) / 1.09**0.5) for x in (effect.start, effect.end)
        )
        assert effect.interval[0] < end - start < effect.interval[1] <= effect.bound


def test_optimum_inside_the_range_is_an_effect_of_the_rate_alone():
    statuses = get_statuses(simulate_study(0, penalize_extreme_rates))
    assert [name for name, status in statuses.items() if status == "significant"] == ["lr"]


def test_weight_is_not_credited_with_the_start_that_it_follows():
    params = sorted(draw_params(np.random.default_rng(0)), key=lambda trial: trial["weight.a"])
    params = [trial | {"tail_start": start} for trial, start in zip(params, sorted(STARTS), strict=True)]
    studies = (
        simulate_study(seed, lambda trial: -0.6 * (trial["tail_start"] > 4), params=params)
        for seed in range(20)
    )
    claims = [
        {name for name, status in get_statuses(trials).items() if status == "significant"}
        for trials in studies
    ]
    assert sum("weight.a" in names for names in claims) <= 2
    assert sum("tail_start" in names for names in claims) >= 18


def test_difference_between_repeats_changes_no_interval():
    trials = replace(simulate_study(0), repeats=[number % 3 for number in range(30)])
    shifted = replace(trials, values=trials.values + 0.1 * np.reshape(trials.repeats, (-1, 1, 1)))
    first, second = (get_score_effect(study, "lr", "a").interval for study in (trials, shifted))
    assert first == pytest.approx(second)


def test_status_says_why_a_setting_has_no_estimate():
    params = [
        trial | {"lr": 1e-3, "optimizer": str(trial["tail_start"] == 4), "balance": number % 2 == 0}
        for number, trial in enumerate(draw_params(np.random.default_rng(0)))
    ]
    statuses = get_statuses(simulate_study(0, params=params))
    assert [statuses[name] for name in ("lr", "optimizer", "balance")] == [
        "not varied",
        "confounded",
        "not significant",
    ]
    assert get_statuses(simulate_study(0, params=params[:4]))["weight.a"] == "not varied"
    assert get_statuses(simulate_study(0, params=params[:7]))["weight.a"] == "too few trials"


def test_bound_is_positive_when_every_trial_is_perfect():
    effect = get_score_effect(simulate_study(0, lambda params: 20), "lr", "a")
    assert effect.change == pytest.approx(0)
    assert 3 / 300 < effect.bound < 5 / 300


def test_mean_interval_matches_students_t():
    assert compute_mean_interval([0.8, 0.9, 1.0]) == pytest.approx((0.6516, 1.1484), abs=1e-4)
    assert compute_mean_interval([0.8]) is None
