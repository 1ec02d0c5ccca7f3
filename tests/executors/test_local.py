import os
import signal
from collections import Counter
from contextlib import closing
from functools import partial

from mtl_core.executors.dispatch import dispatch_items
from mtl_core.executors.local import ProcessExecutor, ThreadExecutor


def test_killed_worker_process_is_replaced():
    attempt_counts = Counter()

    def create_call(item):
        attempt_counts[item] += 1
        if item == "killed" and attempt_counts[item] == 1:
            return partial(signal.raise_signal, getattr(signal, "SIGKILL", signal.SIGTERM))
        return os.getpid

    with closing(ProcessExecutor(2, 0, {})) as executor:
        pids = dict(dispatch_items(executor, ["killed", "healthy"], create_call))
    assert attempt_counts == {"killed": 2, "healthy": 1}
    assert not {None, os.getpid()} & set(pids.values())


def test_worker_process_gets_environment_thread_count_and_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    with closing(ProcessExecutor(2, 2, {"MTL_EXAMPLE": "value"})) as executor:
        environment = executor.submit(1, lambda: dict(os.environ)).result(timeout=60)
    assert (environment["MTL_EXAMPLE"], environment["CUDA_VISIBLE_DEVICES"]) == ("value", "7")
    assert int(environment["OMP_NUM_THREADS"]) <= max(os.cpu_count() // 2, 1)


def test_closing_thread_executor_signals_cancellation():
    with closing(ThreadExecutor(1)) as executor:
        is_cancelled = executor.get_cancellation_check()
        assert not is_cancelled()
    assert is_cancelled()
