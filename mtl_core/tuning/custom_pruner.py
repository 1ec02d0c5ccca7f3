"""A user's Optuna pruner, whose decisions don't depend on timing.

For each batch it sees a study in memory, with the trials that were known when the batch was proposed, and the
batch's own up to the current epoch.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.pruners import BasePruner
from optuna.samplers import RandomSampler
from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.runtime.progress import suppress_loggers


def create_pruner(extension: Extension) -> BasePruner:
    """Return a new pruner. An instance is copied, since it may cache what it has seen."""
    pruner = extension.create()
    if not isinstance(pruner, BasePruner):
        raise ExtensionError(f"{extension} is {type(pruner).__name__}; expected an Optuna BasePruner.")
    with extension.translate_errors():
        return copy.deepcopy(pruner)


class BatchPruner:
    """Decides for the trials `numbers`. The first `known_count` of the study's `trials` have ended."""

    def __init__(
        self, extension: Extension, trials: Sequence[FrozenTrial], known_count: int, numbers: Sequence[int]
    ) -> None:
        self._extension, self._storage = extension, InMemoryStorage()
        with suppress_loggers("optuna"):
            self._study = optuna.create_study(
                storage=self._storage,
                sampler=RandomSampler(),
                pruner=create_pruner(extension),
                study_name="study",  # Hyperband assigns its brackets by a hash of the name.
                direction="maximize",
            )
        for trial in trials[: max(numbers) + 1]:  # In this storage, a trial's ID is its number.
            if trial.number in numbers:  # without what an interrupted attempt reported
                trial = create_trial(
                    state=TrialState.RUNNING, params=trial.params, distributions=trial.distributions
                )
            elif trial.number >= known_count:
                trial = create_trial(state=TrialState.FAIL)
            self._study.add_trial(trial)

    def select_pruned(self, epoch: int, values: Mapping[int, float], can_prune: bool) -> set[int]:
        """Record the values of the remaining trials after `epoch`, and return the numbers to prune.

        The pruner is asked even without `can_prune`, since that is when it records a trial's rungs.
        """
        for number, value in values.items():
            self._storage.set_trial_intermediate_value(number, epoch, value)
        with self._extension.translate_errors():
            pruned = {
                number
                for number in values
                if self._study.pruner.prune(self._study, self._storage.get_trial(number))
            }
        if not can_prune:
            return set()
        for number in pruned:
            self._storage.set_trial_state_values(number, TrialState.PRUNED, [values[number]])
        return pruned

    def get_system_attributes(self, number: int) -> Mapping[str, Any]:
        """Return what the pruner stored about a trial, such as its rungs, which later batches must see."""
        return self._storage.get_trial(number).system_attrs
