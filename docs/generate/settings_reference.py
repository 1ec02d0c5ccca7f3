"""docs/settings-reference.md: a table for each class that declares settings."""

import annotationlib
from collections import defaultdict

from pydantic.fields import FieldInfo

from docs.generate import GENERATED_NOTICE
from docs.generate.public_api import list_functions
from mtl_core.settings.signatures import format_default, get_choices, get_public_fields
from mtl_core.settings.types import SettingsGroup

_INTRODUCTION = f"""\
<!-- {GENERATED_NOTICE} -->

# Every setting

`image_size` is the option `--image-size`, the parameter `-P image_size=`, a YAML key and a Python keyword. \
A setting that is true or false is `--blend` or `--no-blend` as an option. \
[settings.md](settings.md) says which to change, and when.
"""


def render_page() -> str:
    lines = [_INTRODUCTION]
    for settings_class, commands_by_key in _group_settings().items():
        lines += [f"## {settings_class.__name__.removesuffix('Settings')}", ""]
        lines += ["| Setting | Default | Meaning | Commands |", "|---|---|---|---|"]
        for key, commands in commands_by_key.items():
            field = settings_class.model_fields[key]
            default = f"`{text}`" if (text := format_default(field)) else ""
            lines.append(f"| `{key}` | {default} | {_format_description(field)} | {', '.join(commands)} |")
        lines.append("")
    return "\n".join(lines)


def escape_cell(text: str) -> str:
    """Make `text` valid as one cell of a Markdown table."""
    return " ".join(text.split()).replace("|", "\\|")


def _group_settings() -> dict[type[SettingsGroup], dict[str, list[str]]]:
    """Map each class to the settings that it declares, and each setting to the commands that accept it."""
    groups = defaultdict(lambda: defaultdict(list))
    for function in list_functions():
        if settings_class := getattr(function, "settings_class", None):
            for key in get_public_fields(settings_class):
                groups[_find_declaring_class(settings_class, key)][key].append(function.__name__)
    return groups


def _find_declaring_class(settings_class: type[SettingsGroup], key: str) -> type[SettingsGroup]:
    """Return the most basic class that declares `key` with the description that `settings_class` has."""
    description = settings_class.model_fields[key].description
    return next(
        base
        for base in reversed(settings_class.__mro__)
        if key in annotationlib.get_annotations(base) and base.model_fields[key].description == description
    )


def _format_description(field: FieldInfo) -> str:
    description = str(field.description)
    if choices := get_choices(field):
        description += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return escape_cell(description)
