"""The settings that hold users' own code."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo, field_validator

from mtl_core.extensions.extension import Extension
from mtl_core.extensions.parsing import parse_extension, parse_extensions
from mtl_core.settings.types import SettingsGroup


# The validation context is the directories to import from. Only `load_settings` passes one.
def _parse_one(value: Any, info: ValidationInfo) -> Extension | None:
    return None if value is None else parse_extension(str(info.field_name), value, info.context)


def _parse_many(value: Any, info: ValidationInfo) -> tuple[Extension, ...]:
    return parse_extensions(str(info.field_name), value, info.context)


def _serialize(value: Extension | tuple[Extension, ...] | None) -> Any:
    if isinstance(value, tuple):
        return list(map(_serialize, value))
    if value is None:
        return None
    values = value.record.to_dict()
    return values["path"] if len(values) == 1 else values


# `Any`, so that a keyword's signature accepts an object, and pydantic dumps the value as it is.
OptionalExtension = Annotated[Any, PlainValidator(_parse_one), PlainSerializer(_serialize, when_used="json")]
Extensions = Annotated[Any, PlainValidator(_parse_many), PlainSerializer(_serialize, when_used="json")]


class ExtensionSettings(SettingsGroup):
    """The extensions that decide a model's weights or scores."""

    loss: Extensions = Field(
        (), description="A loss for all tasks, or by task: focal, or dx=focal,age=my_module:MyLoss."
    )
    metrics: Extensions = Field(
        (), description="Further metrics, for all tasks or by task: sklearn.metrics:cohen_kappa_score."
    )
    transform: OptionalExtension = Field(
        None, description="An augmentation of PIL images, as my_module:transform. It replaces augmentation."
    )

    @field_validator("metrics")
    @classmethod
    def _require_distinct_names(cls, metrics: tuple[Extension, ...]) -> tuple[Extension, ...]:
        counts = Counter((metric.name, task) for metric in metrics for task in metric.record.tasks or [None])
        for (name, task), count in counts.items():
            if count > 1 or (task and (name, None) in counts):
                raise ValueError(f"two metrics are named {name}. Give each a `name`")
        return metrics


def remove_extensions[S: SettingsGroup](settings: S) -> S:
    """Return `settings` for a process that runs no user code, and may be unable to unpickle it."""
    fields = type(settings).model_fields
    keys = fields.keys() & {"score", *(extension.setting for extension in list_extensions(settings))}
    return settings.model_copy(update={key: fields[key].default for key in keys})


def list_extensions(settings: SettingsGroup) -> list[Extension]:
    """Return the extensions in all of the fields of `settings`."""
    values = (value if isinstance(value, tuple) else (value,) for value in vars(settings).values())
    return [item for items in values for item in items if isinstance(item, Extension)]
