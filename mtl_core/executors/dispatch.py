"""Distribution of work items over an executor, with a retry when a worker is lost."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mtl_core.executors.base import Executor

MAX_ATTEMPTS = 3
_POLL_INTERVAL = 0.5  # seconds; a signal that another thread received doesn't wake a waiting one


def dispatch_items[Item, Output](
    executor: Executor,
    items: Iterable[Item],
    create_call: Callable[[Item], Callable[[], Output]],
    can_start_next: Callable[[], bool] = lambda: True,
) -> Iterator[tuple[Item, Output | None]]:
    """Yield each item with its result, or with None if its worker was lost `MAX_ATTEMPTS` times.

    An item is taken, and its call created, only when a worker is idle and every result so far is consumed.
    """
    first_attempts = ((item, 1) for item in items)
    retries: deque[tuple[Item, int]] = deque()
    idle_workers = list(range(executor.worker_count))
    running: dict[Future[Output], tuple[int, Item, int]] = {}
    while True:
        while idle_workers and (retries or can_start_next()):
            if (entry := retries.popleft() if retries else next(first_attempts, None)) is None:
                break
            worker_index, (item, attempt) = idle_workers.pop(), entry
            running[executor.submit(worker_index, create_call(item))] = worker_index, item, attempt
        if not running:
            return
        for future in wait(running, timeout=_POLL_INTERVAL, return_when=FIRST_COMPLETED).done:
            worker_index, item, attempt = running.pop(future)
            idle_workers.append(worker_index)
            if not isinstance(future.exception(), executor.lost_worker_errors):
                yield item, future.result()
            elif attempt < MAX_ATTEMPTS:
                retries.append((item, attempt + 1))
            else:
                yield item, None
