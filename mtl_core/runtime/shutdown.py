"""A fast exit for the command line's process."""

import atexit
import gc
import io
import os
import sys

_STDERR_DESCRIPTOR = 2


def skip_interpreter_finalization(exit_code: int) -> None:
    """End the process with `exit_code` once its threads and its exit handlers have finished.

    Finalization would go on to free the millions of objects that torch and MLflow create on import, which
    takes seconds. Call this last, so that its handler runs first. If a file is still open for writing, as
    in a user's callback, finalization does run, since nothing else would write that file's buffers.
    """

    def exit_after_other_handlers() -> None:
        atexit.unregister(exit_after_other_handlers)
        atexit._run_exitfuncs()
        try:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
        except OSError, ValueError:
            return  # Finalization flushes again, and reports the failure in the exit code.
        if not _has_open_output_file():
            os._exit(exit_code)

    atexit.register(exit_after_other_handlers)


def _has_open_output_file() -> bool:
    """Return whether any file but a standard stream or the null device is open for writing."""
    return any(
        not file.closed and file.writable() and file.fileno() > _STDERR_DESCRIPTOR and file.name != os.devnull
        for file in gc.get_objects()
        if type(file) is io.FileIO
    )
