"""Executors on this machine: the calling thread, a thread pool, or worker processes."""

import os
import signal
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, override

import loky
import psutil

from mtl_core.executors.base import Executor
from mtl_core.inference.resources import build_thread_environment, get_usable_cpu_count
from mtl_core.runtime.processes import call_on_process_exit, raise_malloc_thresholds
from mtl_core.runtime.timeouts import run_with_cancellation


class InlineExecutor(Executor):
    is_in_process = True

    @override
    def submit[T](self, worker_index: int, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function())
        return future

    @override
    def close(self) -> None:
        pass


class ThreadExecutor(Executor):
    """Suits steps that are too small to fill several cores. Threads share the features and the imports."""

    is_in_process = True

    def __init__(self, worker_count: int) -> None:
        self.worker_count, self._pool = worker_count, ThreadPoolExecutor(worker_count)
        self._cancelled = threading.Event()

    @override
    def submit[T](self, worker_index: int, function: Callable[[], T]) -> Future[T]:
        return self._pool.submit(lambda: run_with_cancellation(self._cancelled, function))

    @override
    def close(self) -> None:
        self._cancelled.set()
        self._pool.shutdown(cancel_futures=True)

    @override
    def get_cancellation_check(self) -> Callable[[], bool]:
        return self._cancelled.is_set


class ProcessExecutor(Executor):
    """Divides the cores equally between its processes, and assigns the GPUs round-robin.

    The processes are loky's, which unlike multiprocessing's don't rerun the user's script as they start.
    """

    lost_worker_errors = (loky.BrokenProcessPool,)

    def __init__(self, worker_count: int, gpu_count: int, environment: Mapping[str, str]) -> None:
        self.worker_count, self._gpu_count, self._environment = worker_count, gpu_count, dict(environment)
        self._pools: dict[int, Any] = {}  # one process each, so that a crash breaks no other worker

    @override
    def submit[T](self, worker_index: int, function: Callable[[], T]) -> Future[T]:
        if worker_index not in self._pools:
            environment = self._build_environment(worker_index)
            self._pools[worker_index] = loky.ProcessPoolExecutor(
                1, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
            )
        try:
            future: Future[T] = self._pools[worker_index].submit(function)
        except loky.BrokenProcessPool:
            del self._pools[worker_index]
            return self.submit(worker_index, function)
        return future

    @override
    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)

    def _build_environment(self, worker_index: int) -> dict[str, str]:
        environment = self._environment | build_thread_environment(
            max(get_usable_cpu_count() // self.worker_count, 1)
        )
        if self._gpu_count:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            devices = visible.split(",") if visible else [str(index) for index in range(self._gpu_count)]
            environment["CUDA_VISIBLE_DEVICES"] = devices[worker_index % self._gpu_count]
        return environment


def _initialize_worker(parent_pid: int) -> None:
    raise_malloc_thresholds()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    call_on_process_exit(psutil.Process(parent_pid), lambda: os._exit(1))
