"""An executor whose workers each have the plan's context."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from mtl_core.errors import StoreError
from mtl_core.executors.base import Executor
from mtl_core.executors.dispatch import MAX_ATTEMPTS, dispatch_items
from mtl_core.executors.local import InlineExecutor, ProcessExecutor, ThreadExecutor
from mtl_core.executors.ray import RayExecutor
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import Plan
from mtl_core.features.extraction import extract_to_cache
from mtl_core.features.view import ImageView
from mtl_core.inference.task import Indices
from mtl_core.models.devices import count_gpus
from mtl_core.settings.loading import get_cache_directory
from mtl_core.settings.resolved import TrainingConfig, TrunkSpec
from mtl_core.tracking import store
from mtl_core.training.threads import get_threads_per_trial, get_trial_concurrency, use_thread_count

_SHARDS_PER_WORKER = 4
_KEYS_THAT_CHANGE_FEATURES = {"augmentation", "blocks", "image_size", "normalise"}

# A worker in another process keeps the context of one run from call to call.
_context_by_run_id: dict[str, ExperimentContext] = {}


@dataclass(frozen=True)
class WorkerPool:
    context: ExperimentContext  # of this process
    run_id: str
    executor: Executor

    def bind_context[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function` with its first argument bound to the context of the worker that calls it."""
        if self.executor.is_in_process:
            return partial(function, self.context)
        return partial(_call_with_context, self.context.plan, self.run_id, function)

    def extract_features(
        self, configs: Sequence[TrainingConfig], train_rows: Indices, other_rows: Indices
    ) -> None:
        """Extract, in one pass, the features of every config that shares the first one's cached trunk."""
        partitions = self.context.partitions
        if (first := partitions.get(configs[0].trunk)).depth.is_cached:
            configs = [
                config for config in configs if partitions.get(config.trunk).cache_key == first.cache_key
            ]
            fill = partial(self._extract_on_workers, first.spec) if self.executor.is_distributed else None
            self.context.features.load_store(configs, train_rows, other_rows, fill)

    def _extract_on_workers(
        self, spec: TrunkSpec, names: Sequence[str], views: Sequence[ImageView]
    ) -> Iterator[int]:
        shard_size = math.ceil(len(views) / self.executor.worker_count / _SHARDS_PER_WORKER)
        shards = (views[start : start + shard_size] for start in range(0, len(views), shard_size))
        extract = partial(self.bind_context(_extract_shard), spec, names)
        for shard, image_count in dispatch_items(
            self.executor, shards, lambda shard: partial(extract, shard)
        ):
            if image_count is None:
                raise StoreError(
                    f"{MAX_ATTEMPTS} workers died on the {len(shard)} images from {shard[0].image.name} on. "
                    "Check their memory."
                )
            yield image_count


@contextmanager
def open_worker_pool(context: ExperimentContext, run_id: str) -> Iterator[WorkerPool]:
    """Start the workers that the plan asks for, and divide the cores between them."""
    is_cached = context.partitions.get(context.plan.config.trunk).depth.is_cached
    concurrency = get_trial_concurrency(is_cached, context.device.type) if context.plan.resolved.search else 1
    # Warning filters are global: threads that each set and restored their own would undo each other.
    with (
        warnings.catch_warnings(action="ignore"),
        use_thread_count(get_threads_per_trial(concurrency)),
        closing(_create_executor(context, is_cached, concurrency)) as executor,
    ):
        yield WorkerPool(context, run_id, executor)


def _create_executor(context: ExperimentContext, is_cached: bool, concurrency: int) -> Executor:
    if (search := context.plan.resolved.search) is None:
        return InlineExecutor()
    environment = {key: value for key, value in os.environ.items() if key.startswith(("MLFLOW_", "MTL_"))}
    environment |= {
        "MLFLOW_TRACKING_URI": store.get_tracking_uri(),
        "MTL_CACHE_DIR": str(get_cache_directory()),
    }
    if search.ray_address:
        return RayExecutor(search.ray_address, search.worker_count, environment)
    if search.worker_count and search.worker_count > 1:
        return ProcessExecutor(
            search.worker_count, count_gpus() if context.device.type == "cuda" else 0, environment
        )
    if is_cached and context.device.type == "cpu" and _KEYS_THAT_CHANGE_FEATURES.isdisjoint(search.ranges):
        return ThreadExecutor(search.worker_count or concurrency)
    return InlineExecutor()


def _call_with_context[T](plan: Plan, run_id: str, function: Callable[..., T], *arguments: Any) -> T:
    if run_id not in _context_by_run_id:
        _context_by_run_id.clear()
        _context_by_run_id[run_id] = ExperimentContext(plan)
    return function(_context_by_run_id[run_id], *arguments)


def _extract_shard(
    context: ExperimentContext, spec: TrunkSpec, names: Sequence[str], views: Sequence[ImageView]
) -> int:
    if not get_cache_directory().is_dir():
        raise StoreError(
            f"A worker can't see {get_cache_directory()}. Put MTL_CACHE_DIR on a disk that all machines "
            "share."
        )
    return sum(extract_to_cache(context.partitions.get(spec), context.device, names, views))
