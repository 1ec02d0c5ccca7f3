"""The entry point of `mtl`: the command group, error handling and signal handling."""

import gc
import io
import os
import signal
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import click

from mtl_core.cli import commands, windows
from mtl_core.cli.predict import predict
from mtl_core.errors import MtlError
from mtl_core.inference.resources import build_thread_environment, get_usable_cpu_count, read_thread_limit
from mtl_core.runtime.out_of_memory import translate_memory_errors
from mtl_core.runtime.shutdown import skip_interpreter_finalization
from mtl_core.runtime.terminal import escape_control_characters
from mtl_core.runtime.timeouts import has_pending_requests
from mtl_core.version import VERSION

_SHELL_NAMES = ("bash", "cmd.exe")  # `mlflow run` starts its command through one of these.
_INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT


class _CommandGroup(click.Group):
    """A group that lists its commands in declaration order, and prints an MtlError without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if windows.has_literal_quotes(args):
            args = windows.restore_arguments(args, windows.get_command_line())
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with translate_memory_errors():
                return super().invoke(ctx)
        except MtlError as error:
            raise click.ClickException(escape_control_characters(str(error))) from None
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED_EXIT_CODE)


@click.group(
    cls=_CommandGroup,
    commands=[
        commands.tune,
        commands.train,
        commands.evaluate,
        predict,
        commands.explain,
        commands.export,
        commands.check,
        commands.select,
        commands.augment,
        commands.register,
        commands.compare,
        commands.promote,
        commands.clean,
        commands.cache,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(VERSION, prog_name="mtl-core")
@click.option("--caller", type=click.Path(exists=True, file_okay=False, path_type=Path), hidden=True)
def cli(caller: Path | None) -> None:
    """Multi-task image classification on MLflow and Optuna.

    \b
    Example:
      mtl tune --data photos/labels.csv
    """
    if caller:  # `mlflow run` starts the command in the project directory, which may be a temporary clone.
        os.chdir(caller)
        _terminate_on_launcher_exit()


def main() -> None:
    """Configure this process, which the command owns, and run the command line."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    _install_signal_handlers()
    # In a container, torch and NumPy would start a thread for each of the host's cores.
    if read_thread_limit() < (os.cpu_count() or 1):
        os.environ.update(build_thread_environment(get_usable_cpu_count()))
    # Pillow warns about malformed metadata, which viewers ignore, and about sizes that we reject anyway.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # Imports create millions of objects that live until exit. Scanning them for garbage would take seconds.
    gc.set_threshold(100_000, 50)
    try:
        cli(prog_name="mtl", windows_expand_args=not windows.has_literal_quotes(sys.argv[1:]))
    except SystemExit as system_exit:
        if system_exit.code == _INTERRUPTED_EXIT_CODE and has_pending_requests():
            os._exit(_INTERRUPTED_EXIT_CODE)
        if isinstance(system_exit.code, int):
            skip_interpreter_finalization(system_exit.code)
        raise


def _install_signal_handlers() -> None:
    """Treat SIGINT, SIGTERM and SIGHUP as Ctrl-C, but leave SIGHUP ignored under `nohup`."""
    signal.signal(signal.SIGINT, _raise_interrupt)
    signal.signal(signal.SIGTERM, _raise_interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _raise_interrupt)


def _raise_interrupt(_signal_number: int, _frame: FrameType | None) -> None:
    # `mlflow run` follows Ctrl-C with SIGTERM, which must not interrupt the closing of runs.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _terminate_on_launcher_exit() -> None:
    """Raise SIGTERM when `mlflow run` exits. If it is killed, its study would otherwise keep running."""
    import psutil

    from mtl_core.runtime.processes import call_on_process_exit

    ancestors = psutil.Process().parents()
    if launcher := next((process for process in ancestors if process.name() not in _SHELL_NAMES), None):
        call_on_process_exit(launcher, lambda: signal.raise_signal(signal.SIGTERM))
