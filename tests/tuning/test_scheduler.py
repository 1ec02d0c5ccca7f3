import math
import pickle
import random
import threading
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial

import cloudpickle
import optuna
import pytest

from mtl_core.errors import StoreError
from mtl_core.executors.base import Executor
from mtl_core.executors.local import InlineExecutor, ThreadExecutor
from mtl_core.tuning.storage import open_storage, repair_journal
from tests.tuning.conftest import run_study, simulate_batch


class PicklingExecutor(Executor):
    """Runs a pickled copy of each call, as a worker process would, without the cost of starting one."""

    worker_count = 2
    lost_worker_errors = (ChildProcessError,)

    def submit(self, worker_index, function):
        future = Future()
        try:
            future.set_result(pickle.loads(cloudpickle.dumps(function))())
        except ChildProcessError as error:
            future.set_exception(error)
        return future

    def close(self):
        pass


def compute_value(trial, epoch):
    """Score highest at a learning rate of 0.003 and tail start 2, with noise that falls with the epoch."""
    distance = abs(math.log(trial.overrides["lr"] / 3e-3)) + 2 * abs(trial.overrides["tail_start"] - 2.2)
    return random.Random(trial.number + epoch / 100).gauss(-distance, 0.1 / epoch)


run_batch = partial(simulate_batch, compute_value, 4)


def run_interrupted_batch(interrupted_number, trials, control):
    results = run_batch(trials, control)
    if any(trial.number == interrupted_number for trial in trials):
        raise KeyboardInterrupt
    return results


def test_default_study_finds_optimum_and_completes_most_trials(open_default_study):
    results = run_study(open_default_study(epochs=4), run_batch, InlineExecutor())
    complete = [result for result in results if result.state == "complete"]
    assert 20 <= len(complete) < len(results) == 30
    best = max(complete, key=lambda result: result.objective_value)
    assert (best.params["tail_start"], best.params["lr"]) == (2, pytest.approx(3e-3, rel=0.15))
    assert Counter(result.params["tail_start"] for result in results) == {2: 14, 3: 14, 1: 1, 4: 1}


def test_results_are_independent_of_order_of_batches(open_default_study):
    later_batch_ended = {number: threading.Event() for number in (3, 12, 25)}

    def run_in_reverse_order(trials, control):
        number = trials[0].number
        if successor := {0: 3, 4: 12, 20: 25}.get(number):
            assert later_batch_ended[successor].wait(timeout=60)
        results = run_batch(trials, control)
        later_batch_ended.get(number, threading.Event()).set()
        return results

    expected = run_study(open_default_study("serial.journal", epochs=4), run_batch, InlineExecutor())
    assert run_study(open_default_study(epochs=4), run_in_reverse_order, ThreadExecutor(2)) == expected


@pytest.mark.parametrize("create_executor", [InlineExecutor, partial(ThreadExecutor, 3)])
def test_resumed_study_equals_uninterrupted_study(open_default_study, tmp_path, create_executor):
    for number in (0, 2, 13, 27):
        with pytest.raises(KeyboardInterrupt):
            run_study(open_default_study(epochs=4), partial(run_interrupted_batch, number), create_executor())
        with (tmp_path / "study.journal").open("ab") as journal:
            journal.write(b'{"op_code":4,"wor')  # as a full disk leaves it
        repair_journal(tmp_path / "study.journal")
    resumed = open_default_study(epochs=4)
    assert [result.number for result in run_study(resumed, run_batch, create_executor())] == [*range(20, 30)]
    uninterrupted = open_default_study("uninterrupted.journal", epochs=4)
    assert resumed.get_results() == run_study(uninterrupted, run_batch, InlineExecutor())


def test_store_error_cancels_other_batches_and_propagates(open_default_study):
    def fail_or_run_until_cancelled(trials, control):
        if trials[0].number == 1:
            raise StoreError("The disk is full.")
        while not control.is_deadline_exceeded():
            time.sleep(0.01)  # the poll interval

    study, thread_count, deadline = open_default_study(), threading.active_count(), time.time() + 60
    with pytest.raises(StoreError, match="The disk is full"):
        run_study(study, fail_or_run_until_cancelled, ThreadExecutor(3), deadline)
    assert (study.get_results(), threading.active_count()) == ([], thread_count)
    assert time.time() < deadline


@pytest.mark.parametrize("create_executor", [InlineExecutor, partial(ThreadExecutor, 4)])
def test_only_trial_zero_starts_after_deadline(open_default_study, create_executor):
    results = run_study(open_default_study(), run_batch, create_executor(), deadline=0)
    assert [result.number for result in results] == [0]


def test_batch_of_lost_worker_is_retried_and_then_fails_alone(open_study):
    def run_crashing_batch(trials, control):
        if trials[0].number == 3 or (trials[0].number == 1 and not trials[0].is_retry):
            raise ChildProcessError
        assert not control.is_deadline_exceeded()
        return simulate_batch(lambda trial, epoch: 0.5, 2, trials, control)

    run_study(study := open_study(trials=7), run_crashing_batch, PicklingExecutor())
    assert [result.number for result in study.get_results() if result.state != "complete"] == [3, 4]
    assert optuna.load_study(study_name=study.name, storage=open_storage(study.location)).trials[
        1
    ].intermediate_values == {1: 0.5, 2: 0.5}
