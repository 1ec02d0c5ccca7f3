"""MLproject's commands, through MLflow's real quoting for Windows and a simulation of Windows' parsing."""

import re
import subprocess
from functools import cache
from pathlib import Path

import click
import pytest
import yaml
from click.testing import CliRunner
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from mlflow.projects.utils import load_project
from mlflow.utils import string_utils

from mtl_core.cli import main, windows

PROJECT_ROOT = Path(__file__).parents[2]
ENTRY_POINTS = yaml.safe_load((PROJECT_ROOT / "MLproject").read_text())["entry_points"]


@pytest.fixture
def _isolated_process(tmp_path, monkeypatch):
    """`--caller` changes the working directory, and would tie pytest's life to its parent's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "_terminate_on_launcher_exit", lambda: None)


@cache
def load_entry_point(name):
    return load_project(str(PROJECT_ROOT)).get_entry_point(name)


def simulate_cmd(command_line):
    """Apply `cmd /c`: it drops the outer quotes, and outside quotes a caret escapes the next character."""
    characters = iter(command_line.removeprefix('cmd /c "').removesuffix('"'))
    output, is_quoted = "", False
    for character in characters:
        is_quoted ^= character == '"'
        assert is_quoted or character not in "&|<>", f"cmd would parse {character} as an operator."
        output += next(characters) if character == "^" and not is_quoted else character
    return output


def split_command_line(command_line):
    """Split into `argv` by the rules of Microsoft's C runtime."""
    arguments, is_quoted = [""], False
    for backslashes, whitespace, character in re.findall(r'(\\*)"|([ \t]+)|(.)', command_line):
        if whitespace and not is_quoted:
            arguments.append("")
        elif whitespace or character:
            arguments[-1] += whitespace or character
        else:
            arguments[-1] += backslashes[: len(backslashes) // 2] + '"' * (len(backslashes) % 2)
            is_quoted ^= len(backslashes) % 2 == 0
    return arguments


def simulate_mlflow_run(entry_point_name, parameters):
    """Return the arguments after `python -m mtl_core`, and the process's command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(string_utils, "is_windows", lambda: True)
        command = load_entry_point(entry_point_name).compute_command(parameters, None)
    command_line = simulate_cmd(subprocess.list2cmdline(["cmd", "/c", command]))
    return split_command_line(command_line)[3:], command_line


@pytest.mark.usefixtures("_isolated_process")
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_entry_point_receives_paths_with_spaces(name, tmp_path, monkeypatch):
    caller = tmp_path / "My Photos (2)"
    caller.mkdir()
    command = main.cli.commands[name]
    parameters = {
        key: rf"C:\Users\Ann Lee\{key}" for key in ENTRY_POINTS[name]["parameters"] if key != "caller"
    }
    if path_option := next((option for option in command.params if option.name in ("data", "out")), None):
        parameters[path_option.name] = r"D:\R&D sets\100% mine"
    received = {}
    monkeypatch.setattr(command, "callback", lambda **options: received.update(options, cwd=Path.cwd()))
    arguments, _ = simulate_mlflow_run(name, parameters | {"caller": caller})

    result = CliRunner().invoke(main.cli, arguments)

    assert result.exit_code == 0, result.output
    assert received.pop("cwd") == caller
    received_values = {
        value[0] if isinstance(value, tuple) else value for value in received.values() if value
    }
    assert set(parameters.values()) <= received_values


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text(" \t\\^&|<>()%!'a:,{}é\u3000", max_size=8), min_size=3, max_size=3))
@example(["C:\\a  b\\", "", "D:\\"])
@example(["50% of a\\", "{lr: [0.1, 0.2]}", "a b\\"])
def test_restore_arguments_round_trips_values_without_double_quotes(values):
    caller, data, name = values
    # This suffix is indistinguishable from an escaped quote, and is rejected.
    assume(not any(value.endswith("\\^") for value in values))
    fragments, command_line = simulate_mlflow_run("tune", {"caller": caller, "data": data, "name": name})
    expected = ["--caller", caller, "tune", "--data", data, "--name", name]
    assert windows.restore_arguments(fragments, command_line) == expected


@pytest.mark.parametrize("value", ['{"lr": [1, 2]}', '"a,b",c', '5" disc'])
def test_restore_arguments_rejects_double_quote(value):
    with pytest.raises(click.UsageError, match="config=FILE"):
        windows.restore_arguments(*simulate_mlflow_run("tune", {"tasks": value}))


@pytest.mark.usefixtures("_isolated_process")
def test_empty_parameter_is_rejected():
    arguments, _ = simulate_mlflow_run("tune", {"data": ""})
    result = CliRunner().invoke(main.cli, arguments)
    assert result.exit_code == 2
    assert "'--data'" in result.stderr and "empty" in result.stderr


@pytest.mark.usefixtures("_isolated_process")
def test_quotes_from_other_shells_are_preserved(monkeypatch):
    received = {}
    monkeypatch.setattr(main.cli.commands["tune"], "callback", received.update)
    CliRunner().invoke(main.cli, ["--caller", ".", "tune", "--tasks", '"a,b"'])
    assert received["tasks"] == '"a,b"'
