"""An executor on a Ray cluster."""

import logging
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, override

from mtl_core.errors import MtlError
from mtl_core.executors.base import Executor
from mtl_core.runtime.processes import raise_malloc_thresholds


class RayExecutor(Executor):
    """Runs each call as a Ray task, with an equal part of a node's cores and a GPU if every node has one."""

    is_distributed = True

    def __init__(self, address: str, worker_count: int | None, environment: Mapping[str, str]) -> None:
        try:
            import ray
        except ImportError:
            raise MtlError('--ray needs Ray. Install it with: pip install ray "psycopg[binary]"') from None
        self._ray, self._environment = ray, dict(environment)
        self._tasks: dict[int, Any] = {}  # each worker's latest
        self._is_connection_owner = not ray.is_initialized()
        try:
            if self._is_connection_owner:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise MtlError(f"Can't connect to the Ray cluster at {address}: {error}") from None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            self.close()
            raise MtlError(
                f"The Ray cluster at {address} has no node with a CPU. Start one with `ray start`."
            )
        cpus_per_node = int(min(node["CPU"] for node in nodes))
        gpus_per_node = int(min(node.get("GPU", 0) for node in nodes))
        self.worker_count = worker_count or len(nodes) * max(gpus_per_node, 1)
        cpu_count = min(max(cpus_per_node * len(nodes) // self.worker_count, 1), cpus_per_node)
        self._remote_function = create_remote_function(cpu_count, min(gpus_per_node, 1))
        self.lost_worker_errors = (
            ray.exceptions.WorkerCrashedError,
            ray.exceptions.NodeDiedError,
            ray.exceptions.OutOfMemoryError,
            ray.exceptions.ObjectLostError,
            ray.exceptions.LocalRayletDiedError,
        )

    @override
    def submit[T](self, worker_index: int, function: Callable[[], T]) -> Future[T]:
        # The environment may hold passwords. Ray logs a runtime_env, but not a task's arguments.
        self._tasks[worker_index] = self._remote_function.remote(self._environment, function)
        future: Future[T] = Future()

        def forward_result(task: Future[T | MtlError]) -> None:
            result = task.exception() or task.result()
            if isinstance(result, BaseException):
                future.set_exception(result)
            else:
                future.set_result(result)

        self._tasks[worker_index].future().add_done_callback(forward_result)
        return future

    @override
    def close(self) -> None:
        if self._is_connection_owner:
            self._ray.shutdown()  # This ends the driver's tasks too.
        else:
            for task in self._tasks.values():
                self._ray.cancel(task, force=True)


def create_remote_function(cpu_count: int, gpu_count: int) -> Any:
    import ray

    # Without max_calls=0, Ray ends a process that had a GPU after each call, and its cached context with it.
    return ray.remote(num_cpus=cpu_count, num_gpus=gpu_count, max_retries=0, max_calls=0)(_call_on_worker)


def _call_on_worker[T](environment: Mapping[str, str], function: Callable[[], T]) -> T | MtlError:
    os.environ.update(environment)
    raise_malloc_thresholds()
    try:
        return function()
    except MtlError as error:  # If raised, it would arrive wrapped in Ray's traceback.
        return error
