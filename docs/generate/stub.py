"""`mtl_core/__init__.pyi`. Editors analyze source code, and `api.py` adds its keywords only at run time."""

import ast
import inspect
import subprocess
import sys
import textwrap

import mtl_core
from docs.generate import GENERATED_NOTICE, PROJECT_ROOT
from docs.generate.public_api import format_signature, list_functions, list_type_checking_imports

_IMPORTS = """\
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal
from mtl_core.api import Data, File
from mtl_core.errors import MtlError"""


def render_stub() -> str:
    statements = [
        f'"""{mtl_core.__doc__}"""',
        f"# {GENERATED_NOTICE}",
        _IMPORTS,
        *map(ast.unparse, list_type_checking_imports()),
        "__version__: str",
        f"__all__ = {mtl_core.__all__}",
    ]
    for function in list_functions():
        docstring = inspect.getdoc(function) or ""
        body = f'"""{docstring}\n"""' if "\n" in docstring else f'"""{docstring}"""'
        statements.append(f"def {format_signature(function)}:\n{textwrap.indent(body, '    ')}\n")
    source = _run_ruff("\n".join(statements), "check", "--select=I,F401", "--fix", "--quiet")
    return _run_ruff(source, "format")


def _run_ruff(source: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "--stdin-filename=mtl_core/stub.pyi"]
    return subprocess.check_output(command, input=source, encoding="utf-8", cwd=PROJECT_ROOT)
