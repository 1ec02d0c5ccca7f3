"""Click options generated from the settings' fields, and the command class that parses them."""

from collections import deque
from collections.abc import Callable
from typing import Any, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from mtl_core.cli.prompts import prompt_for_choice
from mtl_core.errors import AmbiguousDataError
from mtl_core.settings.signatures import format_default, get_choices, get_field_types, get_public_fields
from mtl_core.settings.types import DataLocation, DataLocations, LocalPath, LocationTuple, SettingsGroup

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

config_option = click.option("--config", metavar="FILE", help="A YAML file of settings. Options override it.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
resume_option = click.option(
    "--resume", metavar="RUN_ID", help="Go on with an interrupted run, or extend a finished one."
)


class SettingsCommand(click.Command):
    """A command that also accepts the syntax of `mlflow run`: `--image_size 224` and `--promote true`.

    If the data is ambiguous, it prompts for the setting that resolves the ambiguity, and runs again.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name: option for option in self.params for name in option.opts if name.startswith("--")}
        normalized: list[str] = []
        remaining = deque(args)
        while remaining:
            argument = remaining.popleft()
            name, separator, inline_value = argument.partition("=")
            option = options.get(name.replace("_", "-"))
            if option is None:
                normalized.append(argument)
            elif isinstance(option, click.Option) and option.is_flag:
                value = inline_value if separator else _pop_flag_value(remaining)
                normalized += _normalize_flag(ctx, option, value)
            elif separator or remaining:
                value = inline_value if separator else remaining.popleft()
                normalized += _normalize_option(ctx, option, value)
            else:
                raise click.BadOptionUsage(name, f"Option {name!r} requires an argument.", ctx)
        return super().parse_args(ctx, normalized)

    def invoke(self, ctx: click.Context) -> Any:
        while True:
            try:
                return super().invoke(ctx)
            except AmbiguousDataError as error:
                if error.setting not in ctx.params:
                    raise
                ctx.params[error.setting] = prompt_for_choice(error, ctx)


def add_settings_options[F: Callable[..., Any]](settings_class: type[SettingsGroup]) -> Callable[[F], F]:
    """Return a decorator that adds an option for each setting.

    The command receives a string, a tuple for a repeatable option, a flag's bool, or None if the option is
    absent. The settings validate it.
    """

    def decorate(function: F) -> F:
        for key, field in reversed(get_public_fields(settings_class).items()):
            name = key.replace("_", "-")
            if bool in get_field_types(field):
                click.option(f"--{name}/--no-{name}", default=None, help=_format_help(field))(function)
            elif DataLocations in get_field_types(field):
                click.option(
                    f"--{name}",
                    metavar="PATH",
                    multiple=True,
                    callback=_collect_locations,
                    help=_format_help(field),
                )(function)
            elif key == "tag":
                click.option(
                    f"--{name}",
                    metavar="KEY=VALUE",
                    multiple=True,
                    callback=lambda _context, _option, values: values or None,
                    help=_format_help(field),
                )(function)
            else:
                click.option(f"--{name}", metavar=_get_metavar(field), help=_format_help(field))(function)
        return function

    return decorate


def _collect_locations(
    _context: click.Context, _option: click.Parameter, values: tuple[str, ...]
) -> str | LocationTuple | None:
    return LocationTuple(values) if len(values) > 1 else next(iter(values), None)


def _pop_flag_value(remaining: deque[str]) -> str:
    """Consume the next argument if it is a Boolean or empty. Otherwise the flag has no value, and is true."""
    return remaining.popleft() if remaining and remaining[0].lower() in (*_BOOLEANS, "") else "true"


def _normalize_flag(context: click.Context, option: click.Parameter, value: str) -> list[str]:
    if value.lower() not in _BOOLEANS:
        raise click.BadParameter(f"got {value!r}; expected true or false.", context, option)
    return option.opts if _BOOLEANS[value.lower()] else option.secondary_opts


def _normalize_option(context: click.Context, option: click.Parameter, value: str) -> list[str]:
    if not value.strip():  # This usually comes from an unset variable, and must not select the default.
        raise click.BadParameter("it is empty. Pass a value, or omit the option.", context, option)
    return [option.opts[0], value]


def _get_metavar(field: FieldInfo) -> str:
    if get_choices(field):
        return "CHOICE"
    if get_origin(field.annotation) is dict or get_args(field.annotation) == (int, str):
        return "TEXT"
    metavars = {LocalPath: "PATH", DataLocation: "PATH", int: "N", float: "X"}
    field_types = get_field_types(field)
    return next((metavar for annotation, metavar in metavars.items() if annotation in field_types), "TEXT")


def _format_help(field: FieldInfo) -> str:
    text = str(field.description)
    if choices := get_choices(field):
        text += f" One of: {', '.join(choices)}."
    if default := format_default(field):
        text += f"  [default: {default}]"
    return text
