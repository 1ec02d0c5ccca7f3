"""Prompts in a terminal. Without one, each raises an error with the command line that answers it."""

import shlex
import sys

import click

from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.runtime.result import Result
from mtl_core.runtime.terminal import escape_control_characters


def prompt_for_choice(error: AmbiguousDataError, context: click.Context) -> str:
    """Prompt for one of the error's choices, and return its value.

    Raise `click.Abort` if the user declines. Without a terminal, raise an MtlError that lists the commands.
    """
    commands = [
        f"{_format_command(context, error.setting, value)}    # {effect}"
        for value, effect in error.choices.items()
    ]
    if not _has_terminal():
        heading = "Run this command:" if len(commands) == 1 else "Run one of these:"
        raise MtlError("\n  ".join([f"{error.description}\n{heading}", *commands]))
    lines = [error.description, "", *(f"{number}) {command}" for number, command in enumerate(commands, 1))]
    click.echo(escape_control_characters("\n".join(lines)), err=True)
    valid_replies = click.Choice(["y", "n", *map(str, range(1, len(commands) + 1))], case_sensitive=False)
    reply = click.prompt("Go on with the first, or another?", "n", type=valid_replies, err=True)
    if reply == "n":
        raise click.Abort
    return list(error.choices)[0 if reply == "y" else int(reply) - 1]


def confirm_deletion(listing: Result) -> bool:
    """Print `listing`, and return True if the user confirms. Raise `click.Abort` if the user declines."""
    click.echo(escape_control_characters("\n".join(listing.format_summary())), err=True)
    if not _has_terminal():
        command = _format_command(click.get_current_context(), "yes", True)
        raise MtlError(f"Nothing was deleted: there is no terminal to confirm in. Run:\n  {command}")
    return click.confirm("Delete these permanently?", abort=True, err=True)


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def _format_command(context: click.Context, setting: str, value: str | bool) -> str:
    """Rebuild the current command line, with `setting` set to `value`."""
    if context.find_root().params.get("caller"):  # The other arguments of `mlflow run` are unknown here.
        return f"mlflow run ... -P {shlex.quote(f'{setting}={value}')}"
    parameter_values = context.params | {setting: value}
    arguments = ["mtl", str(context.command.name)]
    for parameter in context.command.params:
        parameter_value = parameter_values.get(str(parameter.name))
        if parameter_value is None:
            continue
        if isinstance(parameter_value, bool):
            arguments += parameter.opts if parameter_value else parameter.secondary_opts
        elif isinstance(parameter, click.Argument):
            arguments.append(parameter_value)
        else:
            for item in parameter_value if isinstance(parameter_value, tuple) else [parameter_value]:
                arguments += [parameter.opts[0], item]
    return shlex.join(arguments)
