"""The identity of a user's object: its name, its arguments and a digest of its source."""

import dis
import hashlib
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

_SCALAR_TYPES = (bool, int, float, str, type(None))
_MAX_ARGUMENT_LENGTH = 500


def get_definition(target: object) -> Any:
    """Return the function or the class that defines `target`."""
    if isinstance(target, partial):
        return get_definition(target.func)
    return target if inspect.isroutine(target) or inspect.isclass(target) else type(target)


def format_import_path(target: object) -> str:
    definition = get_definition(target)
    return f"{getattr(definition, '__module__', None)}:{definition.__qualname__}"


def list_parameters(target: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a callable, or none if it has no signature."""
    with suppress(TypeError, ValueError):
        return inspect.signature(target).parameters
    return {}


def describe_arguments(target: object, include_state: bool) -> dict[str, Any]:
    """Return as JSON a partial's keywords, or the attributes that are named as constructor parameters.

    Without `include_state`, only scalars are returned, since any other value may change during a run.
    """
    values = dict(target.keywords) if isinstance(target, partial) else {}
    if get_definition(target) is type(target):
        attributes = getattr(target, "__dict__", {})
        for name in list_parameters(type(target)):
            if (key := name if name in attributes else f"_{name}") in attributes:
                values[name] = attributes[key]
    return {
        name: value if type(value) in _SCALAR_TYPES else _format_value(value)
        for name, value in values.items()
        if include_state or type(value) in _SCALAR_TYPES
    }


def compute_source_digest(target: object, include_state: bool) -> str:
    """Hash the source of `target`, and of the user's functions, classes and constants that it refers to.

    `include_state` adds attributes, containers and arrays. Other code in the same file has no effect.
    """
    return hashlib.sha256("\0".join(_SourceWalker(include_state).walk(target)).encode()).hexdigest()[:16]


class _SourceWalker:
    """Yields text that determines an object's behavior, and is the same in every process."""

    def __init__(self, include_state: bool) -> None:
        self._include_state = include_state
        self._visited: dict[int, object] = {}  # Holding each object keeps its ID from being reused.

    def walk(self, value: Any) -> Iterator[str]:
        if isinstance(value, (*_SCALAR_TYPES, bytes, range, Enum, PurePath)):
            yield repr(value)
        elif id(value) not in self._visited:
            self._visited[id(value)] = value
            if get_definition(value) is value:
                yield from (value.__qualname__, _read_source(value))
            for part in self._list_parts(value):
                yield from self.walk(part)

    def _list_parts(self, value: Any) -> list[Any]:
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.items()]
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if inspect.isroutine(value):
            function = inspect.unwrap(value)
            has_references = isinstance(function, FunctionType) and _is_user_code(function)
            return _list_references(function) if has_references else []
        if inspect.isclass(value):
            members = vars(value).items() if _is_user_code(value) else ()
            attributes = [item for name, item in members if not name.startswith("__") or callable(item)]
            return [*filter(_is_user_code, value.__bases__), *attributes]
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, tuple):
            return list(value)
        return [type(value), *(_list_state(value) if self._include_state else ())]


def _list_state(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list):
        return value
    if isinstance(value, set | frozenset):
        return sorted(value, key=_format_value)
    if hasattr(value, "tolist"):  # an array or a tensor
        return [repr(value.tolist())]
    if callable(value) or _is_user_code(type(value)):  # not a logger or a generator, whose state changes
        return sorted(getattr(value, "__dict__", {}).items())
    return []


def _list_references(function: FunctionType) -> list[Any]:
    """Return a function's defaults, its closure, and the globals that it reads, also through a module."""
    instructions = [item for code in _iter_code(function.__code__) for item in dis.get_instructions(code)]
    global_names = [item.argval for item in instructions if item.opname == "LOAD_GLOBAL"]
    attribute_names = [item.argval for item in instructions if item.opname == "LOAD_ATTR"]
    values = [function.__globals__[name] for name in global_names if name in function.__globals__]
    for module in [value for value in values if isinstance(value, ModuleType) and _is_user_code(value)]:
        values += [vars(module)[name] for name in attribute_names if name in vars(module)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # an empty cell
            values.append(cell.cell_contents)
    return [function.__defaults__, *(function.__kwdefaults__ or {}).items(), *values]


def _iter_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code(constant)


def _read_source(definition: Any) -> str:
    """Return the source, or else the bytecode. A lambda's source would be its whole line."""
    if definition.__name__ != "<lambda>":
        with suppress(OSError, TypeError):
            return inspect.getsource(definition)
    codes = _iter_code(definition.__code__) if isinstance(definition, FunctionType) else ()
    return repr(
        [
            (code.co_code, code.co_names, [item for item in code.co_consts if type(item) is not CodeType])
            for code in codes
        ]
    )


def _is_user_code(definition: Any) -> bool:
    """Return whether a definition or a module is outside the standard library and the installed packages."""
    name = str(definition.__name__ if isinstance(definition, ModuleType) else definition.__module__)
    if name != "__main__" and name.partition(".")[0] in (*sys.stdlib_module_names, "mtl_core"):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _format_value(value: object) -> str:
    return " ".join(re.sub(r" at 0x\w+", "", repr(value)).split())[:_MAX_ARGUMENT_LENGTH]
