"""Execution of a study's batches of trials on any executor, in the order of `schedule`."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mtl_core.executors.base import Executor
from mtl_core.executors.dispatch import MAX_ATTEMPTS, dispatch_items
from mtl_core.tuning.schedule import TrialGroup
from mtl_core.tuning.study import Study, TrialParameters
from mtl_core.tuning.trial_result import TrialResult


@dataclass(frozen=True)
class BatchControl:
    """The calls through which a running batch learns which trials must stop."""

    # Takes the epoch, and each trial's best value so far by its number. Returns the numbers to prune.
    report_epoch: Callable[[int, Mapping[int, float]], set[int]]
    is_deadline_exceeded: Callable[[], bool]  # called after each step


type Objective = Callable[[Sequence[TrialParameters], BatchControl], list[TrialResult]]
type BatchSplitter = Callable[[Sequence[TrialParameters]], list[list[TrialParameters]]]


class TrialCancelled(BaseException):
    """The study is stopping. An `Exception` would count as the trial's own failure."""


@dataclass
class _Batch:
    group: TrialGroup
    trials: list[TrialParameters]


def run_trials(
    study: Study,
    groups: Sequence[TrialGroup],
    split_into_batches: BatchSplitter,
    objective: Objective,
    executor: Executor,
    deadline: float,
) -> Generator[TrialResult]:
    """Run the pending trials, and yield each result. After `deadline`, a Unix time, only trial 0 starts."""
    pending = set(study.list_pending_numbers())
    waiting_groups = deque(group for group in groups if not pending.isdisjoint(group.numbers))
    waiting_batches: deque[_Batch] = deque()
    untold: dict[int, TrialResult | None] = {}  # by number, in order; None until the trial has ended

    def tell_results(known_count: float) -> None:
        for number, result in list(untold.items()):
            if number < known_count and result:
                study.tell(result)
                del untold[number]

    def can_start_next() -> bool:
        if waiting_batches or not waiting_groups:
            return True
        return all(result for number, result in untold.items() if number < waiting_groups[0].known_count)

    def iter_batches() -> Iterator[_Batch]:
        while waiting_batches or waiting_groups:
            if _is_past(deadline) and (waiting_batches or 0 not in waiting_groups[0].numbers):
                return
            if not waiting_batches:
                group = waiting_groups.popleft()
                tell_results(group.known_count)
                trials = [study.ask(number, group) for number in group.numbers if number in pending]
                untold.update(dict.fromkeys(trial.number for trial in trials))
                waiting_batches.extend(_Batch(group, batch) for batch in split_into_batches(trials))
            yield waiting_batches.popleft()

    def create_call(batch: _Batch) -> Callable[[], list[TrialResult]]:
        trials, batch.trials = batch.trials, [replace(trial, is_retry=True) for trial in batch.trials]
        get_study: Callable[[], Study] = (
            (lambda: study)
            if executor.is_in_process
            else partial(Study, study.location, study.name, study.space, must_exist=True)
        )
        is_cancelled = executor.get_cancellation_check()
        return partial(_run_batch, get_study, objective, batch.group, trials, is_cancelled, deadline)

    error = f"Its worker died {MAX_ATTEMPTS} times, perhaps for lack of memory."
    for batch, results in dispatch_items(executor, iter_batches(), create_call, can_start_next):
        lost_results = (
            TrialResult(number=trial.number, state="failed", error=error) for trial in batch.trials
        )
        for result in results or lost_results:
            untold[result.number] = result
            yield result
    tell_results(math.inf)


def _run_batch(
    get_study: Callable[[], Study],
    objective: Objective,
    group: TrialGroup,
    trials: Sequence[TrialParameters],
    is_cancelled: Callable[[], bool],
    deadline: float,
) -> list[TrialResult]:
    def is_deadline_exceeded() -> bool:
        if is_cancelled():
            raise TrialCancelled
        return _is_past(deadline)

    return objective(trials, BatchControl(partial(get_study().report_epoch, group), is_deadline_exceeded))


def _is_past(deadline: float) -> bool:
    return time.time() > deadline
