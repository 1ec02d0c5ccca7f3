import optuna
import pytest
from optuna.trial import TrialState

from mtl_core.tuning.history import build_trial_table
from mtl_core.tuning.trial_result import TrialResult
from tests.tuning.conftest import ADAPTIVE_GROUP

SEARCH = {"batch_size": {"low": 8, "high": 32}, "optimizer": ["adamw", "sgd"]}
STATES_AND_SCORES = [
    ("complete", 0.5),
    ("failed", None),
    ("pruned", 0.9),
    ("complete", 0.7),
    ("running", None),
    ("complete", 0.7),
]


@pytest.fixture
def study_and_params(open_study):
    """A study with a trial in every state, and the parameters that each trial trained with."""
    study, trained_params = open_study(search=SEARCH), []
    for number, (state, score) in enumerate(STATES_AND_SCORES):
        overrides = study.ask(number, ADAPTIVE_GROUP).overrides
        weights = {f"weight.{task}": weight for task, weight in overrides.pop("weights").items()}
        params = overrides | weights | {"lr": 1000 * overrides["lr"]}  # A scaled rate may leave its range.
        trained_params.append(params)
        if state == "failed":
            study.tell(TrialResult(number=number, state=state, error="Its worker died."))
        elif state != "running":
            study.report_epoch(ADAPTIVE_GROUP, 1, {number: score})
            study.tell(
                TrialResult(number=number, state=state, objective_value=score, score=score, params=params)
            )
    return study, trained_params


def test_copy_has_trained_params_and_leaves_stored_study_unchanged(study_and_params, open_study):
    study, params = study_and_params
    copy = study.copy_to_memory()
    assert [trial.params for trial in copy.trials] == [params[0], {}, *params[2:4], {}, params[5]]
    assert (copy.best_trial.number, copy.trials[4].state) == (3, TrialState.RUNNING)
    assert copy.trials[2].intermediate_values == {1: 0.9}
    assert optuna.importance.get_param_importances(copy).keys() == params[0].keys()
    assert open_study(search=SEARCH).ask(4, ADAPTIVE_GROUP).overrides["weights"]["a"] == pytest.approx(
        params[4]["weight.a"]
    )


def test_trial_table_ranks_finished_trials(study_and_params):
    table = build_trial_table(study_and_params[0].copy_to_memory())
    assert list(table.index) == [3, 5, 0, 2, 1]
    assert table.score.isna().tolist() == [False] * 4 + [True]
