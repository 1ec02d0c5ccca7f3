import optuna
import pytest

from mtl_core.errors import MtlError
from mtl_core.tuning.storage import open_storage
from mtl_core.tuning.study import Study
from tests.tuning.conftest import ADAPTIVE_GROUP


def load_optuna_study(study):
    return optuna.load_study(study_name=study.name, storage=open_storage(study.location))


def test_running_trial_gets_same_parameters_on_retry(open_study):
    study = open_study()
    first_attempts = [study.ask(number, ADAPTIVE_GROUP) for number in range(2)]
    retry = open_study().ask(1, ADAPTIVE_GROUP)
    assert (first_attempts[1].is_retry, retry.is_retry) == (False, True)
    assert retry.overrides == first_attempts[1].overrides != first_attempts[0].overrides


def test_format_1_result_gets_epoch_count_from_reports(open_study):
    study = open_study()
    study.ask(0, ADAPTIVE_GROUP)
    for epoch in (1, 2):
        study.report_epoch(ADAPTIVE_GROUP, epoch, {0: 0.5})
    stored_result = {
        "number": 0,
        "state": "pruned",
        "run_id": "abc",
        "params": {},
        "rank": 0.5,
        "score": 0.5,
        "accuracy": {},
        "cut_short": False,
        "error": None,
    }
    optuna_study = load_optuna_study(study)
    optuna.Trial(optuna_study, 0).set_user_attr("outcome", stored_result)
    optuna_study.tell(0, state=optuna.trial.TrialState.PRUNED)
    assert [result.epoch_count for result in study.get_results()] == [2]


def test_newer_format_is_rejected(open_study):
    load_optuna_study(open_study()).set_user_attr("format_version", 99)
    with pytest.raises(MtlError, match=r"99.*Upgrade mtl-core"):
        open_study()


def test_missing_study_is_rejected_if_it_must_exist(open_study, tmp_path):
    with pytest.raises(MtlError, match=r"other\.journal"):
        Study(tmp_path / "other.journal", "study", open_study().space, must_exist=True)
