"""A user's object as a setting: what a run logs about it, and the object itself if the user provided it."""

import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from typing import Any, Self

from mtl_core.errors import MtlError
from mtl_core.extensions.errors import ExtensionError, translate_extension_errors
from mtl_core.extensions.identity import (
    compute_source_digest,
    describe_arguments,
    format_import_path,
    get_definition,
    list_parameters,
)

IMPORT_PATH_PATTERN = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")

# These change as they run, so their state is no part of their identity.
_STATEFUL_SETTINGS = ("callbacks", "sampler", "pruner")


@dataclass(frozen=True, kw_only=True)
class ExtensionRecord:
    """What a run stores. It never causes an import."""

    path: str  # `module:name`, or the name of a built-in
    args: Mapping[str, Any]
    name: str | None = None  # of a metric
    tasks: tuple[str, ...] = ()  # for a loss or a metric; empty for all tasks
    digest: str | None = None  # None for a built-in
    instance: bool = False  # `path` is its class, and `args` only describe it

    def to_dict(self) -> dict[str, Any]:
        values = {
            "path": self.path,
            "args": dict(self.args),
            "name": self.name,
            "tasks": list(self.tasks),
            "digest": self.digest,
            "instance": self.instance,
        }
        return {key: value for key, value in values.items() if value}


class Extension:
    """One value of the setting `setting`. It isn't a dataclass, which pydantic would dump as a dict."""

    def __init__(self, setting: str, record: ExtensionRecord, target: Any = None) -> None:
        self.setting, self.record, self.target = setting, record, target
        self._import_directories: tuple[Path, ...] | None = None

    @classmethod
    def from_object(cls, setting: str, record: ExtensionRecord, target: object) -> Self:
        """Identify `target`. `record` holds the options that came with it."""
        include_state = setting not in _STATEFUL_SETTINGS
        is_instance = get_definition(target) is not target
        if is_instance and record.args:
            raise ValueError("args apply to a class or a function, and this is an instance")
        record = replace(
            record,
            path=format_import_path(target),
            args=describe_arguments(target, include_state) if is_instance else record.args,
            digest=compute_source_digest(target, include_state),
            instance=is_instance,
        )
        return cls(setting, record, target)

    @classmethod
    def from_import(cls, setting: str, record: ExtensionRecord, directories: tuple[Path, ...]) -> Self:
        """Import `record.path`, which the user must have provided. `directories` extend `sys.path`."""
        if record.instance or not IMPORT_PATH_PATTERN.fullmatch(record.path):
            raise MtlError(
                f"{setting} {record.path} was a Python object, which a file can't recreate. Pass it again "
                "from Python, or replace it with an import path, as my_module:MyClass."
            )
        target = _import_target(setting, record.path, directories)
        digest = compute_source_digest(target, setting not in _STATEFUL_SETTINGS)
        extension = cls(setting, replace(record, digest=digest), target)
        extension._import_directories = directories
        return extension

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extension) and (self.setting, self.record) == (other.setting, other.record)

    def __hash__(self) -> int:
        return hash((self.setting, self.record.path))

    def __repr__(self) -> str:
        return f"{self.setting} {self.record.path}"

    def __reduce__(self) -> tuple[Callable[..., Extension], tuple[object, ...]]:
        if self._import_directories is None:
            return Extension, (self.setting, self.record, self.target)
        return _import_in_worker, (self.setting, self.record, self._import_directories)

    @property
    def name(self) -> str:
        return self.record.name or re.split(r"[:.]", self.record.path)[-1].strip("<>")

    @property
    def is_available(self) -> bool:
        """Whether it may be called: it is built in, or the user provided it to this command."""
        return self.target is not None

    def applies_to(self, task_name: str) -> bool:
        return not self.record.tasks or task_name in self.record.tasks

    def accepts_argument(self, name: str) -> bool:
        """Return whether it is a class with a constructor parameter `name`."""
        return inspect.isclass(self.target) and name in list_parameters(self.target)

    def create(self, **overrides: Any) -> Any:
        """Return a new instance of a class, a function with its arguments bound, or the user's instance."""
        if not self.is_available:
            raise MtlError(self.format_refusal())
        arguments = {} if self.record.instance else {**self.record.args, **overrides}
        with self.translate_errors():
            if inspect.isclass(self.target):
                return self.target(**arguments)
            return partial(self.target, **arguments) if arguments else self.target

    def translate_errors(self) -> AbstractContextManager[None]:
        return translate_extension_errors(repr(self))

    def format_refusal(self) -> str:
        """Explain how to provide an extension that only a stored run names."""
        record, option = self.record, f"--{self.setting} "
        if record.instance or not IMPORT_PATH_PATTERN.fullmatch(record.path) or "__main__:" in record.path:
            remedy = f"Pass the object again from Python, as {self.setting}=."
        elif record.args or record.name or len(record.tasks) > 1:
            remedy = "If you trust it, pass it again with its arguments, as in the run's settings.yaml."
        else:
            task_prefix = "".join(f"{task}=" for task in record.tasks)
            remedy = f"If you trust it, pass it again: {option}{task_prefix}{record.path}"
        return f"The run used {self}, and code that only a stored run names is never imported. {remedy}"


def _import_in_worker(setting: str, record: ExtensionRecord, directories: tuple[Path, ...]) -> Extension:
    return Extension(setting, record, _import_target(setting, record.path, directories))


def _import_target(setting: str, path: str, directories: tuple[Path, ...]) -> Any:
    # Appended, so that a user's file can't shadow a module that is imported later.
    sys.path += [directory for directory in dict.fromkeys(map(str, directories)) if directory not in sys.path]
    invalidate_caches()
    module_name, _, name = path.partition(":")
    with translate_extension_errors(f"The import of {setting} {path}"):
        try:
            pkgutil.resolve_name(f"{module_name}:")
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}."):
                raise
            raise ExtensionError(
                f"{setting} {path} can't be imported: there is no module {module_name}. Put it in the "
                "working directory or beside the config file, or install it."
            ) from None
    try:
        return pkgutil.resolve_name(path)
    except AttributeError:
        file = getattr(sys.modules[module_name], "__file__", None) or module_name
        raise ExtensionError(f"{setting} {path} can't be imported: {file} doesn't define {name}.") from None
