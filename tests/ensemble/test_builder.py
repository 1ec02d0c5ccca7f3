from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mtl_core.ensemble.builder import Blend, Candidate, select_members
from mtl_core.ensemble.selection import MAX_ENSEMBLE_SIZE
from mtl_core.experiment.plan import create_plan
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.reports.schema import BlendMember
from mtl_core.settings.commands import TrainSettings


@pytest.fixture(scope="module")
def plan(shapes, tiny, use_store, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        use_store(tmp_path_factory.mktemp("store"), patch)
        return create_plan(TrainSettings(data=shapes, **tiny))[0]


def create_candidate(plan, trial_number, correct_tasks):
    """Return a candidate whose logits favor the true label in `correct_tasks`, and penalize it elsewhere."""
    tasks = zip(plan.dataset.tasks, plan.dataset.get_split_targets("val"), strict=True)
    logits = np.hstack(
        [
            np.eye(len(task.labels), dtype=np.float32)[targets.values]
            * (0.25 if task.name in correct_tasks else -2)
            for task, targets in tasks
        ]
    )
    return Candidate(
        trial_number=trial_number,
        rank=trial_number,
        run=SimpleNamespace(id=f"run {trial_number}"),
        settings=plan.resolved,
        validation_logits=ValidationLogits.from_plan(plan, best_epoch=logits, last_epoch=-logits),
    )


@pytest.fixture(scope="module")
def candidates(plan):
    correct_tasks = {5: ["warmth", "colour"], 6: [], 7: ["shape"]}
    return [create_candidate(plan, number, tasks) for number, tasks in correct_tasks.items()]


def test_members_are_weighted_by_task_and_exclude_wrong_candidate(plan, candidates):
    members = select_members(plan, candidates)
    assert {index: (member.trial, member.run_id) for index, member in members.items()} == {
        0: (5, "run 5"),
        2: (7, "run 7"),
    }
    assert members[0].shares["colour"] > members[2].shares["colour"]
    assert members[0].shares["shape"] < members[2].shares["shape"]
    assert members[0].tail_start == plan.config.trunk.tail_start


def test_refit_tails_fill_ensemble_size(plan, candidates):
    tail_counts = [member.tails for member in select_members(plan, candidates).values()]
    assert sum(tail_counts) == MAX_ENSEMBLE_SIZE
    assert tail_counts[0] >= tail_counts[1] >= 1


def test_each_member_has_one_tail_without_test_split(plan, candidates):
    dataset = replace(plan.dataset, splits=np.where(plan.dataset.splits == "val", "val", "train"))
    members = select_members(replace(plan, data=replace(plan.data, dataset=dataset)), candidates)
    assert [member.tails for member in members.values()] == [1, 1]


def test_blend_uses_stored_keys():
    stored = {
        "run_id": "abc",
        "members": [{"trial": 3, "run_id": "def", "tail_start": 4, "shares": {"colour": 0.5}, "tails": 2}],
        "trained_again_on": ["train", "val"],
    }
    member = BlendMember(trial=3, run_id="def", tail_start=4, shares={"colour": 0.5}, tails=2)
    blend = Blend(run_id="abc", members=[member], trained_again_on=["train", "val"])
    assert blend.to_dict() == stored
    assert Blend.from_dict(stored) == blend
