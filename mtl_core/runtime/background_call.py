"""Filling a cache ahead of its use, in another process, which doesn't compete for this one's GIL."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

_CHILD_CODE = f"from {__name__} import run_call_from_stdin; run_call_from_stdin()"


class BackgroundCall:
    """Calls a module-level `function` in a new process, and discards its result, its output and its errors.

    The function must be safe to kill. Its caller later repeats the work, finds whatever was cached, and
    reports any error itself.
    """

    def __init__[**P](self, function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(Exception):  # An argument that can't be pickled may raise any class.
            payload = pickle.dumps((function, args, kwargs))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _CHILD_CODE],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
            assert self._process.stdin
            self._process.stdin.write(payload)

    def close(self) -> None:
        """Kill the process if the call is still running."""
        if process := self._process:
            self._process = None
            with process:
                process.kill()


def run_call_from_stdin() -> None:
    """Run the call in the child process. It exits when standard input closes, as if its parent dies."""

    def exit_at_end_of_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    try:
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        threading.Thread(target=exit_at_end_of_input, daemon=True).start()
        function(*args, **kwargs)
    finally:
        os._exit(0)
