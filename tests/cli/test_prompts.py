import os
import shlex
import sys

import pytest
from click.testing import CliRunner

from mtl_core.cli.main import cli


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "my copies"


@pytest.fixture
def ambiguous_arguments(writable_shapes, output_directory):
    """The arguments of a command that needs no model, on a table whose date column may be a task."""
    header, *rows = writable_shapes.read_text().split("\n")[:13]
    dated_rows = [f"{row},2024-03-{day}" for day, row in enumerate(rows, 10)]
    writable_shapes.write_text("\n".join([f"{header},taken", *dated_rows]))
    return ["augment", "--data", str(writable_shapes), "--out", str(output_directory), "--no-rotate"]


def parse_suggested_command(stderr):
    return shlex.split(stderr.splitlines()[-1], comments=True)


def test_suggested_command_resolves_ambiguity(ambiguous_arguments):
    failure = CliRunner().invoke(cli, ambiguous_arguments)
    program, *arguments = parse_suggested_command(failure.stderr)
    assert (failure.exit_code, program) == (1, "mtl")
    assert sorted(arguments) == sorted([*ambiguous_arguments, "--tasks", "warmth,colour,shape"])

    retry = CliRunner().invoke(cli, arguments)
    assert retry.exit_code == 0
    assert "warmth, colour, shape" in retry.stderr


def test_suggestion_under_mlflow_run_is_parameter(ambiguous_arguments, start_process, tmp_path):
    process = start_process(sys.executable, "-m", "mtl_core", "--caller", tmp_path, *ambiguous_arguments)
    stderr = process.communicate()[1]
    assert process.returncode == 1
    assert parse_suggested_command(stderr) == ["mlflow", "run", "...", "-P", "tasks=warmth,colour,shape"]


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("reply", "exit_code"), [(b"y\n", 0), (b"\n", 1)])
def test_terminal_prompt_continues_only_if_confirmed(
    ambiguous_arguments, output_directory, start_process, reply, exit_code
):
    controller, terminal = os.openpty()
    process = start_process(
        sys.executable, "-m", "mtl_core", *ambiguous_arguments, stdin=terminal, stderr=terminal
    )
    os.write(controller, reply)
    process.communicate(timeout=60)
    os.close(controller)
    os.close(terminal)
    assert process.returncode == exit_code
    assert output_directory.exists() == (exit_code == 0)
