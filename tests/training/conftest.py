from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch

from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import create_plan
from mtl_core.settings.commands import TrainSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.settings.resolved import StoredDefaults
from mtl_core.training import checkpoints
from mtl_core.training.trainer import Trainer

PLAN_OPTIONS = {"backbone", "backbone_file", "pretrained", "folds", "hierarchy", "device"}


def train_to_end(trainer):
    """Train every trial, and return the first one's state."""
    for _ in trainer.iter_epochs():
        pass
    return trainer.states[0]


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def assert_resumes_exactly(uninterrupted, resumed, snapshot_file):
    """Train both to the end, `resumed` from a snapshot of the first epoch of `uninterrupted`."""
    next(uninterrupted.iter_epochs())
    snapshot_file.write_bytes(checkpoints.serialize(uninterrupted.create_snapshot(0)))
    expected_history = train_to_end(uninterrupted).history
    resumed.restore(0, checkpoints.read_state(snapshot_file))
    assert train_to_end(resumed).history == expected_history
    assert are_weights_equal(
        *(trainer.learners[0].network.state_dict() for trainer in (resumed, uninterrupted))
    )


@pytest.fixture(scope="module")
def create_trainer(shapes, tiny):
    """Trainers with the same `PLAN_OPTIONS` share one context, as the trials of a study do."""

    @cache
    def open_context(**options):
        plan, backbone = create_plan(TrainSettings(**{"data": shapes, "device": "cpu", **tiny} | options))
        return stack.enter_context(closing(ExperimentContext(plan, backbone)))

    def create_trainer(modify_targets=None, trials=({},), **options):
        """Create a trainer for `trials`, each a dict of further options.

        `modify_targets(targets, data)` may edit a copy of the targets in place.
        """
        context = open_context(**{key: value for key, value in options.items() if key in PLAN_OPTIONS})
        plan = context.plan
        configs = [
            context.resolve_settings(
                replace_settings(plan.settings, **{"epochs": 2, "rank": 32} | options | trial),
                StoredDefaults(),
                plan.config.row_count,
            ).config
            for trial in trials
        ]
        data = context.create_training_data(configs[0], *plan.select_rows())
        if modify_targets:
            data = replace(data, targets=deepcopy(data.targets))
            modify_targets(data.targets, data)
        return Trainer(data, configs)

    with ExitStack() as stack:
        yield create_trainer
