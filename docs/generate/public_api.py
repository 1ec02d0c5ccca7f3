"""Introspection of the functions that `mtl_core` exports."""

import ast
import inspect
from collections.abc import Callable, Container
from typing import Any

import mtl_core
from mtl_core import api


def list_functions() -> list[Callable[..., Any]]:
    """Return the exported functions, in the order of their definitions in `api.py`."""
    functions = [value for name in mtl_core.__all__ if inspect.isfunction(value := getattr(mtl_core, name))]
    return sorted(functions, key=lambda function: function.__code__.co_firstlineno)


def list_type_checking_imports() -> list[ast.stmt]:
    """Return the statements under `if TYPE_CHECKING` in `api.py`."""
    return next(node.body for node in ast.parse(inspect.getsource(api)).body if isinstance(node, ast.If))


def format_signature(function: Callable[..., Any], omitted_keywords: Container[str] = ()) -> str:
    """Format the function's name and signature as source code. Only keyword-only parameters are omitted."""
    signature = inspect.signature(function)
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not inspect.Parameter.KEYWORD_ONLY or parameter.name not in omitted_keywords
    ]
    return function.__name__ + signature.replace(parameters=parameters).format(quote_annotation_strings=False)
