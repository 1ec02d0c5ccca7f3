"""An ONNX Runtime session on the CPU, for one input or a stream of inputs."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this on import.

import onnxruntime as onnxruntime

from .resources import get_usable_cpu_count

_PREFETCH_PER_THREAD = 4

type Arrays = list[NDArray[Any]]


class OnnxSession:
    """A thread-safe session. `threads` defaults to the number of CPUs that the process may use.

    A single input is parallelized within operators, and a stream across inputs. Both use the same session
    and thus the same summation order, so their results are bitwise equal. Without `intra_op_parallelism`,
    each input runs on one thread, which makes a stream slightly faster and a single input slower.
    """

    def __init__(
        self,
        model: Path | bytes,
        threads: int | None = None,
        intra_op_parallelism: bool = True,
        optimize: bool = True,
    ) -> None:
        self.threads = threads or get_usable_cpu_count()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads if intra_op_parallelism else 1
        options.log_severity_level = 3  # errors only
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # A spinning thread would take CPU time from the threads that decode images.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.input_names = [graph_input.name for graph_input in self._session.get_inputs()]
        self.output_names = [graph_output.name for graph_output in self._session.get_outputs()]

    def run(self, *inputs: NDArray[Any]) -> Arrays:
        """Return the outputs for `inputs`, which are in the graph's input order."""
        return list(self._session.run(None, dict(zip(self.input_names, inputs, strict=True))))

    def map[T](
        self, preprocess: Callable[[T], Sequence[NDArray[Any]]], items: Iterable[T]
    ) -> Generator[Arrays, None, None]:
        """Yield `run(*preprocess(item))` for each item in order, in parallel and with bounded prefetching."""
        with closing(self.submit(preprocess, items)) as futures:
            for future in futures:
                yield future.result()

    def submit[T](
        self, preprocess: Callable[[T], Sequence[NDArray[Any]]], items: Iterable[T]
    ) -> Generator[Future[Arrays], None, None]:
        """Yield futures for the results of `map`, so that a failed item doesn't end the stream."""
        return submit_in_order(lambda item: self.run(*preprocess(item)), items, self.threads)


def submit_in_order[T](
    function: Callable[[T], Arrays], items: Iterable[T], threads: int, min_prefetch: int = 0
) -> Generator[Future[Arrays], None, None]:
    """Yield a future of `function(item)` for each item, with bounded prefetching.

    Wait for each future before requesting the next: pending ones are cancelled when the generator ends.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Arrays]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > max(_PREFETCH_PER_THREAD * threads, min_prefetch):
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        pool.shutdown(cancel_futures=True)
