import math
import random

import numpy as np
import pytest
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.trial import create_trial

from mtl_core.tuning.pruning import NeighborPruner

DISTRIBUTIONS = {"lr": FloatDistribution(1e-5, 1, log=True), "tail_start": IntDistribution(1, 10)}


def create_trials(reports):
    """Create a trial for each (learning rate, tail start, value at epoch 3)."""
    trials = [
        create_trial(
            params={"lr": lr, "tail_start": start},
            distributions=DISTRIBUTIONS,
            value=0,
            intermediate_values={3: value},
        )
        for lr, start, value in reports
    ]
    for number, trial in enumerate(trials):
        trial.number = number
    return trials


def list_kept(trials):
    return [trial for trial in trials if not NeighborPruner(3).should_prune(trial, trials)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 2),
        ({"epochs": 2}, 1),
        ({"epochs": 48}, 8),
        ({"prune": False}, None),
    ],
)
def test_rung_follows_warm_up(open_study, options, expected):
    assert open_study(**{"epochs": 12} | options).pruner.rung == expected


def test_trial_is_compared_only_at_its_tail_start():
    trials = create_trials([(1e-3, 10, 0.9), (2e-3, 10, 0.8), (1e-3, 4, 0.2), (2e-3, 4, 0.2), (1e-3, 6, 0.0)])
    assert [trial.number for trial in list_kept(trials)] == [0, 2, 3, 4]


def test_early_lead_of_high_rates_does_not_decide_which_trials_are_kept():
    rng, kept_quantiles = random.Random(0), []
    for _ in range(40):
        # Over the range, the rate is worth twice the noise. The best fifth would all be high rates.
        quantiles = [rng.random() for _ in range(14)]
        trials = create_trials(
            [(10 ** (quantile - 3), 4, rng.gauss(2 * quantile, 1)) for quantile in quantiles]
        )
        kept_quantiles += [math.log10(trial.params["lr"]) + 3 for trial in list_kept(trials)]
    assert len(kept_quantiles) / (40 * 14) == pytest.approx(1 / 5, abs=0.05)
    assert np.mean(kept_quantiles) == pytest.approx(0.5, abs=0.08)
