"""Loading and validation of settings from YAML, options and the environment.

Values from the environment describe the machine, not the run, and are never logged.
"""

import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import platformdirs
import yaml
from pydantic import ValidationError

from mtl_core.errors import MtlError
from mtl_core.extensions.parsing import ImportDirectories
from mtl_core.runtime.format_version import check_format_version
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.types import (
    DataLocation,
    DataLocations,
    LocalPath,
    SettingsGroup,
    expand_user,
    is_url,
    split_locations,
)

FORMAT_VERSION = 3

_YAML_NULL_TAG = "tag:yaml.org,2002:null"


def load_settings[S: SettingsGroup](
    settings_class: type[S], config: str | Path | None, options: Mapping[str, Any]
) -> S:
    """Return the defaults, overridden by the YAML file `config`, and then by the options that aren't None.

    These values are the user's own, so their import paths are imported. No other function imports any.
    """
    reject_empty_strings({**options, "config": config})
    file_values = _read_config_file(settings_class, expand_user(config)) if config else {}
    overrides = {key: value for key, value in options.items() if value is not None}
    directories = (*([expand_user(config).absolute().parent] if config else []), Path.cwd())
    return validate_settings(settings_class, file_values | overrides, directories)


def reject_empty_strings(values: Mapping[str, Any]) -> None:
    """Raise MtlError for a blank string. It usually comes from an unset variable, and means no default."""
    for key, value in values.items():
        if isinstance(value, str) and not value.strip():
            raise MtlError(f"{key} is empty. Pass a value, or omit it.")


def validate_settings[S: SettingsGroup](
    settings_class: type[S], values: Mapping[str, Any], import_directories: ImportDirectories = None
) -> S:
    """Build settings from `values`. Raise MtlError for an unknown key, or for all the invalid values."""
    for key in values:
        if key not in settings_class.model_fields:
            raise MtlError(
                f"Unknown setting {key!r}. {suggest_closest_match(str(key), settings_class.model_fields)}"
            )
    try:
        return settings_class.model_validate(values, context=import_directories)
    except ValidationError as error:
        raise MtlError(_format_validation_error(error, values)) from None


def replace_settings[S: SettingsGroup](settings: S, **changes: Any) -> S:
    """Return a validated copy of `settings` with `changes` applied."""
    return validate_settings(type(settings), settings.model_dump() | changes)


def suggest_closest_match(name: str, candidates: Iterable[str]) -> str:
    """Return a sentence that suggests the candidate closest to `name`, or lists all if none is close."""
    candidates = list(candidates)
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=0.5)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(candidates)}."


def dump_settings_yaml(settings: SettingsGroup) -> str:
    """Serialize `settings` in the current format. The keys are the fields' names, which are public."""
    values = {"format_version": FORMAT_VERSION} | settings.model_dump(mode="json")
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def parse_settings_yaml(settings_class: type[SettingsGroup], text: str, source: str) -> dict[str, Any]:
    """Parse YAML of any supported format into unvalidated values. `source` names the text in errors.

    Keys of `tune` that `settings_class` lacks are dropped, so that one file serves every command.
    """
    try:
        values = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise MtlError(f"{source} is not valid YAML: {error}") from None
    if not isinstance(values, dict):
        raise MtlError(f"{source} is not a YAML mapping; expected one 'key: value' line for each setting.")
    _reject_empty_values(text, source)
    version = values.pop("format_version", FORMAT_VERSION)
    if not isinstance(version, int):
        raise MtlError(f"Invalid format_version={version!r} in {source}; expected an integer. Omit the key.")
    check_format_version(source, version, FORMAT_VERSION)
    if version == 1:
        values = _migrate_format_1(values)
    if version < 3 and isinstance(filled_in := values.get("filled_in"), dict) and filled_in:
        values["filled_in"] = {"rank": 0} | filled_in  # Runs of those formats trained whole matrices.
    values = {str(key).replace("-", "_"): value for key, value in values.items() if value is not None}
    ignored_keys = TuneSettings.model_fields.keys() - settings_class.model_fields.keys()
    return {key: value for key, value in values.items() if key not in ignored_keys}


def _reject_empty_values(text: str, source: str) -> None:
    """Raise MtlError for a key with no value. An explicit `null`, which runs log, selects the default."""
    document = yaml.compose(text, yaml.SafeLoader)
    for key, value in document.value if isinstance(document, yaml.MappingNode) else ():
        if value.tag == _YAML_NULL_TAG and not value.value:
            raise MtlError(
                f"{key.value} in {source} line {key.start_mark.line + 1} is empty. Pass a value, or omit it."
            )


def _migrate_format_1(values: dict[str, Any]) -> dict[str, Any]:
    """Convert the values that a run logged in format 1 to format 2.

    A logged file has every key, and doesn't distinguish the user's values from derived defaults, so these
    go to `filled_in`. A file that lacks any of them was written by hand, and is returned unchanged.
    """
    moved_keys = (
        *("blocks", "trunk_precision", "augmentation", "label_smoothing"),
        *("lr", "head_lr_factor", "epochs", "weight_decay"),
    )
    copied_keys = ("backbone", "depth", "optimizer")
    if not values.keys() >= {*moved_keys, *copied_keys}:
        return values

    def rename_augmentation(name: object) -> object:
        return "crop_flip" if name == "crop" else name

    filled_in = {key: values[key] for key in (*moved_keys, *copied_keys)} | {
        "blocks": values["blocks"] or 0,
        "augmentation": rename_augmentation(values["augmentation"]),
        "patch_precision": "fp16",
        "lopsided": [],
        "starts": [],
    }
    migrated = {key: value for key, value in values.items() if key not in moved_keys}
    if "augmentation" in (search := values.get("search") or {}):
        migrated["search"] = search | {"augmentation": list(map(rename_augmentation, search["augmentation"]))}
    if values.get("gallery"):  # True was the default, so it may not have been the user's choice.
        del migrated["gallery"]
    return migrated | {"filled_in": filled_in, "blend": False}


def _read_config_file(settings_class: type[SettingsGroup], path: Path) -> dict[str, Any]:
    """Read the values of a YAML file, resolving relative paths against its directory."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MtlError(f"The config file {path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise MtlError(f"The config file {path} is not UTF-8. Save it as UTF-8.") from None
    values = parse_settings_yaml(settings_class, text, str(path))
    for key, field in settings_class.model_fields.items():
        is_path = any(member in (LocalPath, DataLocation) for member in get_args(field.annotation))
        if is_path and isinstance(value := values.get(key), str) and not is_url(value):
            reject_empty_strings({f"{key} in {path}": value})
            values[key] = path.parent / expand_user(value)
        elif DataLocations in get_args(field.annotation) and key in values:
            reject_empty_strings({f"{key} in {path}": values[key]})
            values[key] = [
                path.parent / expand_user(item)
                if isinstance(item, str) and item.strip() and not is_url(item)
                else item
                for item in split_locations(values[key], path.parent)
            ]
    return values


def _format_validation_error(error: ValidationError, values: Mapping[str, Any]) -> str:
    """Give the first reason for each invalid key; pydantic reports one for each member of a union."""
    reasons: dict[str, str] = {}
    for detail in error.errors():
        reasons.setdefault(str(detail["loc"][0]), detail["msg"].removeprefix("Value error, "))
    return "\n".join(
        f"Invalid {key}={values[key]!r}: {reason[0].lower()}{reason[1:]}." for key, reason in reasons.items()
    )


def get_cache_directory() -> Path:
    """Return `MTL_CACHE_DIR`, or else the user's cache directory for mtl-core."""
    return Path(os.environ.get("MTL_CACHE_DIR") or platformdirs.user_cache_dir("mtl-core")).absolute()


def get_cache_limit_bytes() -> int:
    """Return `MTL_CACHE_LIMIT_GB`, by default 50, in bytes."""
    gigabytes = os.environ.get("MTL_CACHE_LIMIT_GB") or "50"
    try:
        return int(float(gigabytes) * 1e9)
    except ValueError, OverflowError:
        raise MtlError(f"Invalid MTL_CACHE_LIMIT_GB={gigabytes!r}; expected a number of gigabytes.") from None


def get_optuna_storage_url() -> str | None:
    """Return `MTL_STORAGE`, the URL of a database for Optuna, if it is set."""
    return os.environ.get("MTL_STORAGE") or None
