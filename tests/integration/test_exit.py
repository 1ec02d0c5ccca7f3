"""Interpreter shutdown with Triton loaded, which torchvision imports through `torch._dynamo`.

Triton's bindings print a leak report if any of their objects outlive the final garbage collection.
"""

import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed.")


def assert_no_leak_report(*arguments):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "nanobind" not in process.stderr


def test_cli_exit_releases_triton_objects():
    assert_no_leak_report("-c", "import triton; from mtl_core.cli.main import main; main()", "--version")


@pytest.mark.slow
def test_tune_command_prints_no_leak_report(client, shapes, tiny):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in tiny.items()]
    assert_no_leak_report("-m", "mtl_core", "tune", f"--data={shapes}", "--trials=1", "--epochs=1", *options)


@pytest.mark.slow
def test_python_script_prints_no_leak_report(client, shapes, tiny):
    options = tiny | {"backbone_file": str(tiny["backbone_file"]), "trials": 1, "epochs": 1}
    script = f"import mtl_core; mtl_core.register(mtl_core.tune({str(shapes)!r}, **{options!r}).run_id)"
    assert_no_leak_report("-c", script)
