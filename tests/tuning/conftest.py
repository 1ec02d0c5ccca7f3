import math
from contextlib import closing
from dataclasses import replace

import pytest

from mtl_core.models.backbones import load_backbone
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.resolved import ResolvedSettings
from mtl_core.training.defaults import DataSummary, resolve_search_config, resolve_training_config
from mtl_core.tuning.schedule import TrialGroup, plan_groups
from mtl_core.tuning.scheduler import run_trials
from mtl_core.tuning.search_space import SearchSpace
from mtl_core.tuning.study import Study
from mtl_core.tuning.trial_result import TrialResult

ADAPTIVE_GROUP = TrialGroup(numbers=range(30), role="adaptive")


@pytest.fixture(scope="session")
def resolve_study_settings(tiny):
    backbone = load_backbone(ModelSettings(**tiny), 0)

    def resolve_settings(settings, tasks):
        data = DataSummary(task_names=list(tasks), row_count=1000)
        config = resolve_training_config(settings, backbone, "cpu", data)
        search = resolve_search_config(settings, backbone, config.trunk, data.row_count)
        return ResolvedSettings(settings, config, search)

    return resolve_settings


@pytest.fixture
def open_study(tmp_path, resolve_study_settings):
    """Open a study of the loss weights and the learning rate."""

    def open_study(journal="study.journal", tasks="ab", search=None, **options):
        search = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}} | (search or {})
        settings = TuneSettings(**{"lr": 1e-3, "epochs": 4, "depth": "neck", "search": search} | options)
        space = SearchSpace.from_settings(resolve_study_settings(settings, tasks))
        return Study(tmp_path / journal, "study", space)

    return open_study


@pytest.fixture
def open_default_study(tmp_path, tiny, resolve_study_settings):
    """Open a study of the default search space: the loss weights, the learning rate and four tail starts."""

    def open_study(journal="study.journal", **options):
        settings = resolve_study_settings(TuneSettings(**tiny | options), "ab")
        settings = replace(settings, search=replace(settings.search, tail_starts=(4, 1, 2, 3)))
        return Study(tmp_path / journal, "study", SearchSpace.from_settings(settings))

    return open_study


def run_study(study, objective, executor, deadline=math.inf):
    """Run a study in which each group is one batch, and return its new results by number."""
    groups = plan_groups(study.space, 1 if executor.is_in_process else executor.worker_count)
    with closing(executor):
        results = run_trials(study, groups, lambda trials: [list(trials)], objective, executor, deadline)
        return sorted(results, key=lambda result: result.number)


def simulate_batch(compute_value, epoch_count, trials, control):
    """Report `compute_value(trial, epoch)` for each trial until it is pruned, and return the results."""
    active, results = {trial.number: trial for trial in trials}, {}
    for epoch in range(1, epoch_count + 1):
        values = {number: compute_value(trial, epoch) for number, trial in active.items()}
        pruned = control.report_epoch(epoch, values)
        for number, value in values.items():
            results[number] = TrialResult(
                number=number,
                state="pruned" if number in pruned else "complete",
                objective_value=value,
                params=active[number].overrides,
                epoch_count=epoch,
            )
        active = {number: trial for number, trial in active.items() if number not in pruned}
    return list(results.values())
