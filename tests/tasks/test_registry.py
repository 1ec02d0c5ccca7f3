import subprocess
import sys

import pytest

from mtl_core.tasks import TASK_TYPE_NAMES, get_task_type, get_task_type_by_name

CELLS = {"label": ["a", "b"], "set": ['["a"]', "[]"], "number": ["1.0", "2.0"]}


def test_stored_type_names_are_stable():
    assert TASK_TYPE_NAMES == ("label", "number", "set")


@pytest.mark.parametrize("type_name", TASK_TYPE_NAMES)
def test_created_task_resolves_to_its_type(type_name):
    task_type = get_task_type_by_name(type_name)
    assert get_task_type(task_type.create_task("x", CELLS[type_name])) is task_type


def test_importing_task_types_loads_no_heavy_library(project):
    code = f"import sys, {get_task_type.__module__}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True).split()
    assert {"torch", "onnx", "scipy.optimize", "scipy.special", "scipy.stats"}.isdisjoint(modules)
