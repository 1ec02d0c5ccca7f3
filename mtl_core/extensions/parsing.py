"""Parsing of extensions from objects, import paths and YAML mappings.

An import path is imported only if the caller passes `directories`, which it does for what the user provided.
"""

import json
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from mtl_core.extensions.extension import IMPORT_PATH_PATTERN, Extension, ExtensionRecord

type ImportDirectories = tuple[Path, ...] | None

# By setting and name: the import path, or None where the name alone selects the behavior.
_BUILT_INS: Mapping[str, Mapping[str, str | None]] = {
    "loss": {"focal": "mtl_core.extensions.focal:FocalLoss"},
    "sampler": dict.fromkeys(["tpe", "random", "grid"]),
}
_OPTIONAL_KEYS = {"loss": ("tasks",), "metrics": ("tasks", "name")}


def parse_extensions(setting: str, value: Any, directories: ImportDirectories) -> tuple[Extension, ...]:
    """Parse one extension, a list of them, a mapping by task name, or `task=path,path`."""
    value = _parse_inline_yaml(value)
    if isinstance(value, str):
        pairs = (item.rpartition("=") for item in value.split(","))
        value = [{"path": path.strip(), "tasks": task.strip() or []} for task, _, path in pairs]
    if isinstance(value, list | tuple):
        return tuple(parse_extension(setting, item, directories) for item in value)
    if isinstance(value, Mapping) and "path" not in value:
        items = ((task, item) for task, items in value.items() for item in _wrap_in_list(items))
        value = [{**_convert_to_mapping(item), "tasks": [task]} for task, item in items]
        return parse_extensions(setting, value, directories)
    return (parse_extension(setting, value, directories),)


def parse_extension(setting: str, value: Any, directories: ImportDirectories) -> Extension:
    """Parse an object, an import path, or a mapping with either under `path`. Raise ValueError if invalid."""
    if isinstance(value, Extension):
        return value
    values = _convert_to_mapping(_parse_inline_yaml(value))
    record, target = _parse_record(setting, values), values.get("path")
    built_ins = _BUILT_INS.get(setting, {})
    if not isinstance(target, str):
        if target is None or isinstance(target, bool | int | float | list | Mapping):
            raise ValueError("expected an import path, as my_module:name, or a mapping with one under `path`")
        return Extension.from_object(setting, record, target)
    if target in built_ins:
        if not (path := built_ins[target]) and record.args:
            raise ValueError(f"{target} takes no args")
        return Extension(
            setting, replace(record, digest=None), pkgutil.resolve_name(path) if path else target
        )
    if not (IMPORT_PATH_PATTERN.fullmatch(target) or record.digest):
        choices = "".join(f"{name}, " for name in built_ins) + "or " * bool(built_ins)
        raise ValueError(f"expected {choices}an import path, as my_module:name, but got {target!r}")
    if directories is None:
        return Extension(setting, record)
    return Extension.from_import(setting, record, directories)


def _parse_record(setting: str, values: Mapping[str, Any]) -> ExtensionRecord:
    keys = ("path", "args", *_OPTIONAL_KEYS.get(setting, ()))
    if unknown := [key for key in values if values[key] and key not in (*keys, "digest", "instance")]:
        raise ValueError(f"unknown key {unknown[0]!r}; expected {', '.join(keys)}")
    if not isinstance(arguments := values.get("args") or {}, Mapping):
        raise ValueError("args must be a mapping of keyword arguments")
    try:
        arguments = json.loads(json.dumps(arguments), parse_constant=float)
    except TypeError:
        raise ValueError(
            "args must be numbers, strings, lists or mappings. Pass an instance instead"
        ) from None
    return ExtensionRecord(
        path=path if isinstance(path := values.get("path"), str) else "",
        args=arguments,
        name=str(values["name"]) if values.get("name") else None,
        tasks=tuple(map(str, _wrap_in_list(values.get("tasks") or []))),
        digest=values.get("digest"),
        instance=bool(values.get("instance")),
    )


def _parse_inline_yaml(value: Any) -> Any:
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    try:
        return yaml.safe_load(value)
    except yaml.YAMLError:
        raise ValueError("it is not valid YAML") from None


def _convert_to_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {"path": value}


def _wrap_in_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
