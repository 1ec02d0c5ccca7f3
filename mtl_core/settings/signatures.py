"""Introspection of the settings' fields, for Python keywords, command-line options and the reference."""

import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from mtl_core.settings.types import SettingsGroup

TABLE_SETTINGS = ("data", "val", "test", "pool")  # In Python, these also accept an in-memory table.


def add_settings_keywords[F: Callable[..., Any]](settings_class: type[SettingsGroup]) -> Callable[[F], F]:
    """Return a decorator that documents a function's `**options` as one keyword for each setting.

    It sets `__signature__`, `__doc__` and `settings_class`. Validation is left to the function.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        fields = get_public_fields(settings_class)
        parameters = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind is not inspect.Parameter.VAR_KEYWORD
        ]
        parameters += [
            _make_parameter(key, field) for key, field in fields.items() if key not in signature.parameters
        ]
        descriptions = [
            textwrap.fill(
                f"{key}: {field.description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
            )
            for key, field in fields.items()
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *descriptions])
        vars(function).update(
            __signature__=signature.replace(parameters=parameters), settings_class=settings_class
        )
        return function

    return decorate


def get_public_fields(settings_class: type[SettingsGroup]) -> dict[str, FieldInfo]:
    """Return the fields that are options and keywords: all but `filled_in`, which only YAML files set."""
    return {key: field for key, field in settings_class.model_fields.items() if key != "filled_in"}


def get_field_types(field: FieldInfo) -> tuple[Any, ...]:
    """Return the field's annotation, followed by its arguments, such as the members of a union."""
    return field.annotation, *get_args(field.annotation)


def get_choices(field: FieldInfo) -> list[str]:
    """Return the values of a `Literal` field, and an empty list for any other."""
    literals = [annotation for annotation in get_field_types(field) if get_origin(annotation) is Literal]
    return [choice for literal in literals for choice in get_args(literal)]


def format_default(field: FieldInfo) -> str:
    """Format the field's default as an option's value. None and empty collections give an empty string."""
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    return "" if default in (None, {}) else str(default).lower()


def _make_parameter(key: str, field: FieldInfo) -> inspect.Parameter:
    type_names = dict.fromkeys([*_list_accepted_types(field.annotation), "None"])  # None selects the default.
    return inspect.Parameter(
        key,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if field.default in ((), {}) else field.default,
        annotation="Data" if key in TABLE_SETTINGS else " | ".join(type_names),
    )


def _list_accepted_types(annotation: Any) -> list[str]:
    """Return the source text of each type that a caller may pass. A collection also accepts a string."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _list_accepted_types(arguments[0])
    if origin is Union:
        return [
            name for member in arguments if member is not NoneType for name in _list_accepted_types(member)
        ]
    if origin is Literal:
        return [f"Literal{list(arguments)}"]
    if origin in (tuple, list):
        return ["str", f"Sequence[{' | '.join(_list_accepted_types(arguments[0]))}]"]
    if origin is dict:
        value_type = "float" if _list_accepted_types(arguments[1]) == ["float"] else "Any"
        return ["str", f"Mapping[str, {value_type}]"]
    if annotation is Path:
        return ["str", "Path"]
    return [annotation.__name__ if annotation in (bool, int, float, str) else "Any"]
