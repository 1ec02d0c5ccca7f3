import math
from dataclasses import replace

import pytest

from mtl_core.tuning.schedule import plan_groups


@pytest.mark.parametrize("depth", ["token", "full"])
def test_groups_partition_trials_and_know_only_earlier_ones(open_study, depth):
    space = open_study(depth=depth).space
    for trial_count in (*range(1, 45), 300):
        for worker_count in (1, 2, 3, 16):
            groups = plan_groups(
                replace(space, search=replace(space.search, trial_count=trial_count)), worker_count
            )
            assert [number for group in groups for number in group.numbers] == list(range(trial_count))
            assert all(group.known_count <= group.numbers.start for group in groups)
            assert [group.known_count for group in groups] == sorted(group.known_count for group in groups)


def test_coverage_group_has_one_trial_in_each_stratum_of_rate(open_study):
    study = open_study(trials=30)
    reference, group, *_ = plan_groups(study.space, 1)
    study.ask(0, reference)
    rates = [study.ask(number, group).overrides["lr"] for number in group.numbers]
    assert sorted(int(8 * math.log(rate / 1e-4, 100)) for rate in rates) == list(range(8))


def test_coverage_group_has_each_integer_and_choice_equally_often(open_study):
    study = open_study(search={"epochs": {"low": 1, "high": 4}, "optimizer": ["adamw", "sgd"]})
    reference, group, *_ = plan_groups(study.space, 1)
    study.ask(0, reference)
    trials = [study.ask(number, group).overrides for number in group.numbers]
    assert sorted(trial["epochs"] for trial in trials) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert sum(trial["optimizer"] == "sgd" for trial in trials) == 4
