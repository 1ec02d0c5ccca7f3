"""Grids, searched loss weights, objectives for each task, and the contracts of samplers and pruners."""

import math
from dataclasses import replace
from functools import partial

import optuna
import pytest

from mtl_core import MtlError
from mtl_core.executors.local import InlineExecutor, ThreadExecutor
from mtl_core.tuning.schedule import plan_groups
from mtl_core.tuning.trial_result import TrialResult
from tests.tuning.conftest import run_study, simulate_batch


def compute_value(trial, epoch):
    return epoch - abs(math.log(trial.overrides["lr"] / 0.003))


def run_batch(trials, control):
    failed = [
        TrialResult(number=item.number, state="failed", error=item.error) for item in trials if item.error
    ]
    return failed + simulate_batch(compute_value, 4, [item for item in trials if not item.error], control)


def list_proposals(study):
    groups = plan_groups(study.space, 1)
    return [study.ask(number, group) for group in groups for number in group.numbers]


def test_grid_has_every_combination_on_every_seed(open_study):
    search = {"weight.a": [0.1, 0.7], "lr": [0.001, 0.002], "batch_size": [8, 16]}
    study = open_study(
        tasks="abc", search=search, sampler="grid", repeats=2, weights={"a": 1, "b": 2, "c": 1}
    )
    baseline, *trials = list_proposals(study)
    assert baseline.overrides["weights"] == dict.fromkeys("abc", 1 / 3)
    assert len({(item.repeat, str(item.overrides)) for item in trials}) == len(trials) == 16
    assert trials[-1].overrides["weights"] == pytest.approx({"a": 0.7, "b": 0.2, "c": 0.1})
    assert (study.space.search.trial_count, study.pruner.rung) == (17, None)
    for group in plan_groups(study.space, 1):
        members = [trials[number - 1] for number in group.numbers if number]
        assert (len(members), len({(item.repeat, item.overrides["batch_size"]) for item in members})) == (
            4,
            1,
        )


def test_searched_weight_is_a_fraction_of_the_total(open_study):
    study = open_study(tasks="abc", search={"weight.b": {"low": 0.6, "high": 0.9}}, trials=6)
    baseline, *weights = [trial.overrides["weights"] for trial in list_proposals(study)]
    assert baseline == dict.fromkeys("abc", 1 / 3)
    for item in weights:
        assert (0.6 <= item["b"] <= 0.9, item["a"] != item["c"], sum(item.values())) == (
            True,
            True,
            pytest.approx(1),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": {"weight.aa": [0.5]}}, "Did you mean 'weight.a'"),
        ({"search": {"weight.a": [2]}}, "from 0 to 1"),
        ({"search": {"weight.a": [0.5], "weight.b": [0.5]}}, "Omit weight.b"),
        ({"search": {"weight.a": [0.5], "weight.b": [0.6]}, "tasks": "abc"}, "as much as 1.1"),
        ({"sampler": "grid"}, "a grid needs a list"),
        ({"sampler": "grid", "search": {"lr": [0.001, "1e-3"]}}, "a value of lr twice"),
        ({"repeats": 2}, "Add --sampler grid"),
        ({"pruner": optuna.pruners.NopPruner(), "objectives": "tasks"}, "has no effect"),
    ],
)
def test_invalid_search_is_rejected(open_study, options, message):
    with pytest.raises(MtlError, match=message):
        open_study(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": "random"},
        {"sampler": {"path": optuna.samplers.RandomSampler, "args": {"seed": 1}}},
        {"sampler": optuna.samplers.QMCSampler},
        {"pruner": optuna.pruners.MedianPruner(n_startup_trials=2)},
        {"pruner": optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)},
        {"pruner": optuna.pruners.HyperbandPruner},
    ],
)
def test_custom_study_prunes_and_resumes_exactly(open_default_study, options):
    def run_until_killed(trials, control):
        results = run_batch(trials, control)
        if any(trial.number == 10 for trial in trials):
            raise KeyboardInterrupt
        return results

    open_study = partial(open_default_study, trials=14, epochs=4, **options)
    expected = run_study(open_study("expected.journal"), run_batch, ThreadExecutor(2))
    with pytest.raises(KeyboardInterrupt):
        run_study(open_study(), run_until_killed, InlineExecutor())
    resumed = open_study()
    run_study(resumed, run_batch, InlineExecutor())
    assert resumed.get_results() == expected
    assert [result.params["tail_start"] for result in expected[:4]] == [4, 1, 2, 3]
    assert len({result.params["lr"] for result in expected[4:]}) == 10
    assert "pruned" in {result.state for result in expected[10:]}


class FailingSampler(optuna.samplers.RandomSampler):
    def sample_independent(self, study, trial, *arguments):
        if trial.number == 2:
            raise KeyError("no proposal")
        return super().sample_independent(study, trial, *arguments)


def test_sampler_error_fails_only_its_trial(open_study):
    study = open_study(trials=5, sampler=FailingSampler())
    errors = {
        result.number: result.error
        for result in run_study(study, run_batch, InlineExecutor())
        if result.error
    }
    assert list(errors) == [2]
    assert 'raise KeyError("no proposal")' in errors[2]


def test_each_task_is_an_objective(open_study):
    def run_trade_off(trials, control):
        return [
            replace(result, params={"lr": result.params["lr"]}, task_objectives=result.params["weights"])
            for result in run_batch(trials, control)
        ]

    study = open_study(trials=12, objectives="tasks")
    results = run_study(study, run_trade_off, InlineExecutor())
    assert [trial.values for trial in study.copy_to_memory().best_trials] == [
        list(result.task_objectives.values()) for result in results
    ]
