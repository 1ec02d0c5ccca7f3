"""The interface of an executor."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future


class Executor(ABC):
    """A fixed number of workers. Callers go by the attributes below, never by the class."""

    worker_count: int = 1
    is_in_process: bool = False  # calls run in this process, so their arguments are not pickled
    is_distributed: bool = False  # workers may be on other machines
    lost_worker_errors: tuple[type[BaseException], ...] = ()  # what a future raises if its worker died

    @abstractmethod
    def submit[T](self, worker_index: int, function: Callable[[], T]) -> Future[T]:
        """Run `function` on that worker, or on its replacement if it has died."""

    @abstractmethod
    def close(self) -> None:
        """Stop every worker."""

    def get_cancellation_check(self) -> Callable[[], bool]:
        """Return what a long call must poll to end on `close`. Workers that can be killed need no poll."""
        return lambda: False
