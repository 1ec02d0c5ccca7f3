"""The Python version that the project declares, and how `make` obtains it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.specifiers import SpecifierSet


@pytest.fixture(scope="module")
def python_version(project):
    return (project / ".python-version").read_text().strip()


@pytest.fixture
def run_make(project, tmp_path):
    """Run the target that creates `.venv`, on a PATH that holds shell tools and `tmp_path/bin` only."""
    (tmp_path / "bin").mkdir()
    for tool in ("cat", "make", "mktemp", "rm"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    for name in ("Makefile", ".python-version"):
        shutil.copy(project / name, tmp_path)
    return lambda: subprocess.run(
        ["make", ".venv/pyvenv.cfg"],
        cwd=tmp_path,
        env={"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_configuration_files_declare_one_python_version(project, python_version):
    pyproject = tomllib.loads((project / "pyproject.toml").read_text())
    supported = SpecifierSet(pyproject["project"]["requires-python"])
    assert list(supported.filter(f"3.{minor}" for minor in range(30))) == [python_version]
    assert pyproject["tool"]["mypy"]["python_version"] == python_version
    assert pyproject["tool"]["ruff"]["target-version"] == f"py{python_version.replace('.', '')}"
    assert (
        yaml.safe_load((project / "conda.yaml").read_text())["dependencies"][0] == f"python={python_version}"
    )


@pytest.mark.parametrize("page", ["README.md", "docs/platforms.md"])
def test_docs_name_the_declared_python_version(project, python_version, page):
    assert set(re.findall(r"[Pp]ython ?(3\.\d+)", (project / page).read_text())) == {python_version}


@pytest.mark.slow
def test_make_rebuilds_environment_of_another_python_version_once(run_make, python_version, tmp_path):
    write_script(tmp_path / "bin/python3", "echo 3.99")
    write_script(tmp_path / ".venv/bin/python", "echo 3.99")
    (tmp_path / ".venv/pyvenv.cfg").touch()
    (tmp_path / f"bin/python{python_version}").symlink_to(os.path.realpath(sys.executable))
    assert run_make().returncode == 0
    output = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert output.startswith(f"Python {python_version}.")
    (tmp_path / ".venv/marker").touch()
    assert run_make().returncode == 0
    assert (tmp_path / ".venv/marker").exists()


def test_make_asks_uv_for_missing_python_version(run_make, python_version, tmp_path):
    write_script(tmp_path / "bin/python3", "echo 3.99")
    write_script(tmp_path / "bin/uv", 'echo "$@" > uv-arguments')
    assert run_make().returncode == 0
    assert f"--python {python_version} .venv" in (tmp_path / "uv-arguments").read_text()


def test_make_names_python_version_when_uv_fails(run_make, python_version, tmp_path):
    write_script(tmp_path / "bin/uv", "echo 'download failed' >&2; exit 1")
    result = run_make()
    (message,) = (line for line in result.stderr.splitlines() if not line.startswith("make"))
    assert result.returncode != 0
    assert f"Python {python_version}" in message
