"""docs/python-reference.md: the functions and their result classes, from docstrings and trailing comments."""

import ast
import dataclasses
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from docs.generate import GENERATED_NOTICE
from docs.generate.public_api import format_signature, list_functions, list_type_checking_imports
from docs.generate.settings_reference import escape_cell
from mtl_core.runtime.result import Result
from mtl_core.settings.signatures import get_public_fields

_INTRODUCTION = f"""\
<!-- {GENERATED_NOTICE} -->

# Python reference

[python.md](python.md) shows these in use. A problem that you can fix raises `mtl_core.MtlError`. \
`Data` is a path, a URL, or a [table in memory](sources.md), and `File` is a path. \
`Scores` holds each task's [scores](scores.md#scores) under its name.

## Functions
"""


class _Member(NamedTuple):
    name: str
    annotation: str
    description: str


def render_page() -> str:
    result_classes = _import_result_classes()
    lines = [_INTRODUCTION]
    documented_classes: list[type] = []
    for function in list_functions():
        lines += _render_function(function)
        if result_class := result_classes.get(inspect.signature(function).return_annotation):
            lines += [f"Returns {_format_link(result_class)}.", ""]
            documented_classes += _iter_related_classes(result_class)
    lines += ["## What they return", ""]
    for cls in dict.fromkeys(documented_classes):
        lines += _render_class(cls)
    return "\n".join(lines)


def _import_result_classes() -> dict[str, type]:
    """Import the classes of mtl_core that `api.py` names only in annotations."""
    return {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in list_type_checking_imports()
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mtl_core")
        for alias in node.names
    }


def _render_function(function: Callable[..., Any]) -> list[str]:
    fields = get_public_fields(function.settings_class) if hasattr(function, "settings_class") else {}
    signature = format_signature(function, omitted_keywords=fields)
    if fields:
        signature = signature.replace(") -> ", ", **settings) -> ")
    description = " ".join(inspect.getdoc(function).partition("\nArgs:")[0].split())
    lines = [f"### {function.__name__}", "", f"    mtl_core.{signature}", "", description, ""]
    if fields:
        lines += [f"[Settings](settings-reference.md): {', '.join(f'`{key}`' for key in fields)}.", ""]
    return lines


def _iter_related_classes(cls: type) -> Iterator[type]:
    """Yield `cls`, and recursively the dataclasses among its bases and in its fields' annotations.

    A class in an annotation is found only if the module of `cls` imports it at run time.
    """
    yield cls
    namespace = vars(inspect.getmodule(cls))
    names = re.findall(r"\w+", " ".join(field.annotation for field in _iter_fields(cls)))
    for candidate in (*cls.__bases__, *map(namespace.get, names)):
        if isinstance(candidate, type) and dataclasses.is_dataclass(candidate):
            yield from _iter_related_classes(candidate)


def _render_class(cls: type) -> list[str]:
    sentences = [ast.get_docstring(_parse_class(cls)) or ""]
    sentences += [
        f"It has all that {_format_link(base)} has."
        for base in cls.__bases__
        if dataclasses.is_dataclass(base)
    ]
    lines = [f"### {cls.__name__}", ""]
    if description := " ".join(" ".join(sentences).split()):
        lines += [description, ""]
    rows = [
        f"| `{member.name}` | `{escape_cell(member.annotation)}` | {escape_cell(member.description)} |"
        for member in (*_iter_fields(cls), *_iter_methods(cls))
    ]
    return [*lines, "| Name | Type | Holds |", "|---|---|---|", *rows, ""]


def _iter_fields(cls: type) -> Iterator[_Member]:
    """Yield the fields that a dataclass declares itself, each described by its trailing comment."""
    if not dataclasses.is_dataclass(cls):
        return
    source_lines = inspect.getsource(cls).splitlines()
    for node in _parse_class(cls).body:
        if isinstance(node, ast.AnnAssign):
            field_lines = source_lines[node.lineno - 1 : node.end_lineno]
            comment = "".join(line.partition("  # ")[2] for line in field_lines)
            annotation = _format_annotation(node.annotation)
            if match := re.fullmatch(r"PythonOnly\[(.*)\]", annotation):
                annotation, comment = match[1], f"{comment} (not in `--json`)"
            yield _Member(node.target.id, annotation, comment)


def _iter_methods(cls: type) -> Iterator[_Member]:
    """Yield the public methods and properties that have a docstring, except those of `Result`."""
    for node in _parse_class(cls).body:
        if not isinstance(node, ast.FunctionDef) or node.name.startswith("_") or hasattr(Result, node.name):
            continue
        if docstring := ast.get_docstring(node):
            name = node.name
            if not isinstance(vars(cls)[name], property):
                name += f"({', '.join(argument.arg for argument in node.args.args[1:])})"
            yield _Member(name, _format_annotation(node.returns), docstring)


def _parse_class(cls: type) -> ast.ClassDef:
    return ast.parse(inspect.getsource(cls)).body[0]


def _format_annotation(annotation: ast.expr) -> str:
    return ast.unparse(annotation).replace("'", "")


def _format_link(cls: type) -> str:
    return f"[`{cls.__name__}`](#{cls.__name__.lower()})"
