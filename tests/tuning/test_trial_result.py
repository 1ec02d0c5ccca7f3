from dataclasses import replace
from itertools import permutations

import pytest

from mtl_core.errors import MtlError
from mtl_core.tuning.trial_result import TrialResult, get_best_trial, rank_trials

RESULT = TrialResult(
    number=3,
    state="pruned",
    run_id="abc",
    params={"lr": 0.01},
    objective_value=0.74,
    score=0.75,
    task_scores={"colour": 0.5},
    epoch_count=2,
    timed_out=True,
    error="cause",
)
STORED_RESULT = {
    "number": 3,
    "state": "pruned",
    "run_id": "abc",
    "params": {"lr": 0.01},
    "rank": 0.74,
    "score": 0.75,
    "accuracy": {"colour": 0.5},
    "epochs": 2,
    "cut_short": True,
    "error": "cause",
}
FORMAT_1_RESULT = {key: value for key, value in STORED_RESULT.items() if key != "epochs"}


def test_result_uses_stored_keys():
    result, added = (
        replace(RESULT, task_losses={"colour": 0.9}, task_objectives={"colour": 0.4}, repeat=1),
        {"losses": {"colour": 0.9}, "objectives": {"colour": 0.4}, "repeat": 1},
    )
    assert result.to_dict() == STORED_RESULT | added
    assert TrialResult.from_dict(STORED_RESULT | added) == result
    assert TrialResult.from_dict(STORED_RESULT, last_step=9) == RESULT


def test_format_1_result_takes_epoch_count_from_last_step():
    assert TrialResult.from_dict(FORMAT_1_RESULT, last_step=2) == RESULT


def test_format_1_failed_result_gets_zero_scores():
    result = TrialResult.from_dict(FORMAT_1_RESULT | {"state": "failed", "rank": None, "score": None})
    assert result == replace(RESULT, state="failed", objective_value=0, score=0, epoch_count=0)


def test_trials_rank_by_state_then_objective_value_then_number():
    expected = [
        TrialResult(number=4, state="complete", objective_value=0.5),
        TrialResult(number=2, state="complete", objective_value=-1),
        TrialResult(number=5, state="complete", objective_value=-1),
        TrialResult(number=3, state="pruned", objective_value=1),
        TrialResult(number=1, state="pruned", objective_value=-2),
        TrialResult(number=0, state="failed"),
    ]
    for results in permutations(expected):
        assert rank_trials(results) == expected
        assert get_best_trial(results) == expected[0]


def test_best_trial_error_counts_causes_if_none_is_complete():
    errors = ["diverged", "out of memory", "out of memory"]
    results = [TrialResult(number=number, state="failed", error=error) for number, error in enumerate(errors)]
    with pytest.raises(MtlError, match=r"2 of 3: out of memory\s+1 of 3: diverged"):
        get_best_trial(results)
