"""Where a command logs, what it reports, and what it registers."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from mtl_core.settings.types import SettingsGroup

_TAG_KEY_PATTERN = r"\w[\w.\- ]*(?:/\w[\w.\- ]*)*"  # accepted by MLflow on every OS
_RESERVED_TAG_PATTERN = r"(?i)(mtl|mlflow)\..*|data|error|role|state|trial"
_MAX_NAME_LENGTH = 250  # MLflow's limit for a tag's key and for a run's name
_MAX_TAG_VALUE_LENGTH = 5000


def _parse_tags(value: Any) -> Any:
    """Parse `a=1,b=2`, or a list of such strings. A comma is literal unless `key=` follows it."""
    if isinstance(value, Mapping):  # YAML parses some scalars as dates and Booleans.
        return {
            str(key): item if item is None or isinstance(item, list | Mapping) else str(item)
            for key, item in value.items()
        }
    texts = value if isinstance(value, list | tuple) else [value]
    pairs = [
        item.partition("=") for text in texts for item in re.split(rf",\s*(?={_TAG_KEY_PATTERN}=)", str(text))
    ]
    if not all(separator for _, separator, _ in pairs):
        raise ValueError("expected key=value")
    return {key.strip(): item.strip() for key, _, item in pairs}


def _validate_tags(tags: dict[str, str]) -> dict[str, str]:
    for key, value in tags.items():
        if re.fullmatch(_RESERVED_TAG_PATTERN, key):
            raise ValueError(f"the key {key!r} is reserved for mtl-core or MLflow. Choose another")
        if not re.fullmatch(_TAG_KEY_PATTERN, key) or len(key) > _MAX_NAME_LENGTH:
            raise ValueError(
                f"the key {key!r} is invalid; expected up to {_MAX_NAME_LENGTH} letters, digits, spaces "
                "and _ . - /"
            )
        if len(value) > _MAX_TAG_VALUE_LENGTH:
            raise ValueError(f"{key} has {len(value)} characters; expected at most {_MAX_TAG_VALUE_LENGTH}")
    return tags


Tags = Annotated[dict[str, str], BeforeValidator(_parse_tags), AfterValidator(_validate_tags)]


class OutputSettings(SettingsGroup):
    experiment: str | None = Field(
        None, description="The MLflow experiment. By default the active run's, or else the model's name."
    )
    run_name: str | None = Field(
        None, max_length=_MAX_NAME_LENGTH, description="The run's name. By default the command and the model."
    )
    tag: Tags = Field({}, description="Tags for the run, as key=value. Repeat the option, or write a=1,b=2.")
    gallery: bool | None = Field(
        None,
        description="Store photos, thumbnails and file names with the run. By default on a local store only.",
    )


class SliceSettings(SettingsGroup):
    slice_by: str | None = Field(
        None, description="A column or a directory level. Each of its values also gets scores of its own."
    )


class RegistrySettings(SettingsGroup):
    name: str | None = Field(None, description="The registered model. By default the data's folder name.")
    promote: bool = Field(
        False, description="Move @champion if the new version passes a non-inferiority test."
    )
