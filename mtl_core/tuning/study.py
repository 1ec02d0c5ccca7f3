"""A study in Optuna, through ask and tell: which trial to run, when to prune it, and how it ended."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import optuna
from optuna.samplers import BaseSampler, PartialFixedSampler
from optuna.study import StudyDirection
from optuna.trial import TrialState

from mtl_core.errors import MtlError
from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.runtime.format_version import check_format_version
from mtl_core.runtime.progress import suppress_loggers
from mtl_core.tuning.custom_pruner import BatchPruner
from mtl_core.tuning.history import RESULT_ATTRIBUTE, OptunaStudy, copy_study
from mtl_core.tuning.pruning import NeighborPruner
from mtl_core.tuning.samplers import SamplerFactory
from mtl_core.tuning.schedule import TrialGroup
from mtl_core.tuning.search_space import SearchSpace
from mtl_core.tuning.storage import StorageLocation, open_storage, translate_storage_errors
from mtl_core.tuning.trial_result import TrialResult

FORMAT_VERSION = 1

_OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


@dataclass(frozen=True)
class TrialParameters:
    number: int
    overrides: dict[str, Any]  # of the study's settings
    is_retry: bool = False  # an earlier attempt was interrupted
    repeat: int = 0  # added to the study's seed
    error: str | None = None  # that the user's sampler raised for this trial


class Study:
    """Each participating process opens its own. One of them asks and tells; all of them report epochs."""

    @translate_storage_errors()
    def __init__(
        self, location: StorageLocation, name: str, space: SearchSpace, must_exist: bool = False
    ) -> None:
        self.location, self.name, self.space = location, name, space
        self.pruner = NeighborPruner.from_search_space(space)
        self._storage = open_storage(location)
        self._batch_pruners: dict[int, BatchPruner] = {}  # by the number of each trial
        self._samplers: dict[int, BaseSampler] = {}  # by the number of each trial that is not yet told
        self._is_multi_objective = space.search.objectives == "tasks"
        directions = [StudyDirection.MAXIMIZE] * (
            len(space.settings.config.loss_weights) if self._is_multi_objective else 1
        )
        with suppress_loggers("optuna"):
            if must_exist and name not in optuna.get_all_study_names(self._storage):
                raise MtlError(
                    f"The trials of study {name} aren't in {location}. Resume it on the machine that began "
                    "it, with MTL_STORAGE as it was then."
                )
            self._study = optuna.create_study(
                storage=self._storage, study_name=name, directions=directions, load_if_exists=True
            )
            self._id = self._storage.get_study_id_from_name(name)
            if (version := self._study.user_attrs.get("format_version")) is None:
                self._study.set_user_attr("format_version", FORMAT_VERSION)
            else:
                check_format_version(f"Study {name}", version, FORMAT_VERSION)
            for reference in space.list_reference_trials()[len(self._study.get_trials(False)) :]:
                self._study.enqueue_trial(reference.params, reference.user_attrs)

    @cached_property
    def _sampler_factory(self) -> SamplerFactory:
        return SamplerFactory(self.space.search.sampler, self.space.settings.config.seed)

    @translate_storage_errors()
    def ask(self, number: int, group: TrialGroup) -> TrialParameters:
        """Return a trial's parameters. Ask in order; a number that was asked before gets the same again."""
        with warnings.catch_warnings(action="ignore"):
            sampler = self._samplers[number] = self._sampler_factory.create_sampler(group, number)
            if starts := self._rank_tail_starts(group.known_count):
                sampler = PartialFixedSampler({"tail_start": starts[group.start_rank % len(starts)]}, sampler)
            self._study.sampler = sampler
            is_retry = any(
                trial.number == number for trial in self._study.get_trials(False, [TrialState.RUNNING])
            )
            try:
                with self._translate_sampler_errors():
                    trial = self._get_trial(number) if is_retry else self._study.ask()
                    overrides = self.space.suggest_overrides(trial)
            except ExtensionError as error:
                return TrialParameters(number, {}, is_retry, error=str(error))
            return TrialParameters(trial.number, overrides, is_retry, trial.user_attrs.get("repeat", 0))

    @translate_storage_errors()
    def report_epoch(self, group: TrialGroup, epoch: int, values: Mapping[int, float]) -> set[int]:
        """Record one batch's best objective values after `epoch`, and return the trial numbers to prune."""
        for number, value in values.items():
            self._storage.set_trial_intermediate_value(self._get_trial_id(number), epoch, value)
        if self.space.search.pruner:
            return self._ask_custom_pruner(self.space.search.pruner, group, epoch, values)
        if epoch != self.pruner.rung or group.role != "adaptive":
            return set()
        trials = self._study.get_trials(False)
        batch = [trials[number] for number in values]
        others = [*trials[: group.known_count], *batch]
        return {trial.number for trial in batch if self.pruner.should_prune(trial, others)}

    @translate_storage_errors()
    def tell(self, result: TrialResult) -> None:
        self._batch_pruners.pop(result.number, None)
        self._storage.set_trial_user_attr(
            self._get_trial_id(result.number), RESULT_ATTRIBUTE, result.to_dict()
        )
        values, state = [result.objective_value], _OPTUNA_STATES[result.state]
        if self._is_multi_objective:
            values = [
                result.task_objectives.get(task, 0.0) for task in self.space.settings.config.loss_weights
            ]
            # Optuna's multi-objective samplers can't rank a trial that the timeout stopped.
            state = TrialState.FAIL if state == TrialState.PRUNED else state
        self._study.sampler = self._samplers.pop(result.number, self._study.sampler)
        with warnings.catch_warnings(action="ignore"), self._translate_sampler_errors():
            self._study.tell(result.number, values if result.state == "complete" else None, state)

    def count_started_trials(self) -> int:
        return len(self._get_started_trials())

    def list_pending_numbers(self) -> list[int]:
        finished = {result.number for result in self.get_results()}
        return [number for number in range(self.space.search.trial_count) if number not in finished]

    @translate_storage_errors()
    def get_results(self) -> list[TrialResult]:
        """Return the results of the finished trials, by number."""
        trials = self._study.get_trials(False, list(_OPTUNA_STATES.values()))
        return [
            TrialResult.from_dict(trial.user_attrs[RESULT_ATTRIBUTE], trial.last_step) for trial in trials
        ]

    def copy_to_memory(self) -> OptunaStudy:
        return copy_study(
            self.name, self._get_started_trials(), self.space.all_dimensions, len(self._study.directions)
        )

    def _ask_custom_pruner(
        self, extension: Extension, group: TrialGroup, epoch: int, values: Mapping[int, float]
    ) -> set[int]:
        if epoch == 1:
            pruner = BatchPruner(extension, self._study.get_trials(False), group.known_count, list(values))
            self._batch_pruners |= dict.fromkeys(values, pruner)
        pruner = self._batch_pruners[next(iter(values))]
        pruned_numbers = pruner.select_pruned(epoch, values, can_prune=group.role == "adaptive")
        for number in values:
            for key, value in pruner.get_system_attributes(number).items():
                self._storage.set_trial_system_attr(self._get_trial_id(number), key, value)
        return pruned_numbers

    @contextmanager
    def _translate_sampler_errors(self) -> Iterator[None]:
        sampler = self.space.search.sampler
        with (
            sampler.translate_errors() if sampler.record.digest else nullcontext(),
            translate_storage_errors(),
        ):
            yield

    def _rank_tail_starts(self, known_count: int) -> list[int]:
        """Return the tail starts that have a complete trial below number `known_count`, best first."""
        complete = self._study.get_trials(False, [TrialState.COMPLETE])
        known = [trial for trial in complete if trial.number < known_count and "tail_start" in trial.params]
        known.sort(key=lambda trial: -(trial.user_attrs[RESULT_ATTRIBUTE]["rank"] or 0))
        return list(dict.fromkeys(trial.params["tail_start"] for trial in known))

    @translate_storage_errors()
    def _get_started_trials(self) -> list[optuna.trial.FrozenTrial]:
        return [trial for trial in self._study.get_trials(False) if trial.state != TrialState.WAITING]

    def _get_trial(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._get_trial_id(number))

    def _get_trial_id(self, number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, number)
