import json
import shlex
import sys

import click
import pytest
import yaml
from click.testing import CliRunner
from mlflow.projects.utils import load_project

import mtl_core
from mtl_core import MtlError
from mtl_core.cli.main import cli
from mtl_core.settings.commands import TuneSettings

USAGE_ERROR = 2
STRING_KEYS = ["data", "val", "test", "config", "resume", "name", "group"]


def parse_arguments(command_name, *arguments):
    """Return the parameters that the command would receive, without those that are None."""
    context = cli.commands[command_name].make_context("mtl", list(arguments))
    return {key: value for key, value in context.params.items() if value is not None}


def test_command_accepts_underscores_and_boolean_values():
    arguments = shlex.split("--image_size 96 --promote true --skip_unreadable False --blend=no --json 1")
    assert parse_arguments("tune", *arguments) == {
        "image_size": "96",
        "promote": True,
        "skip_unreadable": False,
        "blend": False,
        "as_json": True,
    }


def test_flag_does_not_consume_positional_argument():
    assert parse_arguments("evaluate", "--json", "models:/a/1") == {
        "as_json": True,
        "model_uri": "models:/a/1",
    }


def test_option_value_is_not_parsed_as_option():
    assert parse_arguments("tune", "--group", "--image_size")["group"] == "--image_size"


@pytest.mark.parametrize(("argument", "expected"), [("--promote=maybe", "maybe"), ("--data", "--data")])
def test_malformed_option_is_usage_error(argument, expected):
    with pytest.raises(click.UsageError, match=expected):
        parse_arguments("tune", argument)


@pytest.mark.parametrize("key", STRING_KEYS)
def test_empty_option_is_rejected(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in [f"--{key}", ""], [f"--{key}="], [f"--{key}", " "]:
        result = CliRunner().invoke(cli, ["tune", *arguments, "--promote"])
        assert result.exit_code == USAGE_ERROR
        assert f"'--{key}'" in result.stderr and "empty" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", STRING_KEYS)
def test_empty_keyword_is_rejected(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function in mtl_core.tune, mtl_core.train:
        with pytest.raises(MtlError, match=f"^{key} .*empty"):
            function(**{key: ""})
    assert not list(tmp_path.iterdir())


def test_empty_mlflow_parameter_is_rejected(project):
    entry_point = load_project(str(project)).get_entry_point("tune")

    def parse_parameters(parameters):
        return parse_arguments(*shlex.split(entry_point.compute_command(parameters, None))[5:])

    assert parse_parameters({}) == {"as_json": False}
    with pytest.raises(click.BadParameter, match="empty"):
        parse_parameters({"data": ""})


def test_entry_points_pass_their_parameters_to_commands(project):
    entry_points = yaml.safe_load((project / "MLproject").read_text())["entry_points"]
    assert set(entry_points) == set(cli.commands) - {"cache"}
    for name, entry_point in entry_points.items():
        placeholders = {key: f"<{key}>" for key in entry_point["parameters"] if key != "caller"}
        arguments = shlex.split(entry_point["command"].format(caller=".", **placeholders))
        assert arguments[:6] == ["python", "-m", "mtl_core", "--caller", ".", name]
        parameters = parse_arguments(*arguments[5:])
        assert all(placeholder in parameters[key] for key, placeholder in placeholders.items())


@pytest.mark.parametrize("name", cli.commands)
def test_help_has_example(name):
    assert f"mtl {name} " in CliRunner().invoke(cli, [name, "--help"]).output.partition("Example:")[2]


def test_help_lists_every_setting():
    output = CliRunner().invoke(cli, ["tune", "--help"]).output
    options = [f"--{key.replace('_', '-')}" for key in TuneSettings.model_fields.keys() - {"filled_in"}]
    assert [option for option in options if option not in output] == []


def test_help_and_signatures_import_no_large_library(start_process):
    program = """
import inspect, pydoc, sys, mtl_core
from mtl_core.cli.main import cli
cli(["tune", "--help"], standalone_mode=False)
for name in set(mtl_core.__all__) - {"MtlError"}:
    inspect.signature(getattr(mtl_core, name))
    pydoc.render_doc(getattr(mtl_core, name))
print(*sys.modules)
"""
    process = start_process(sys.executable, "-c", program)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    modules = set(stdout.splitlines()[-1].split())
    assert "mtl_core.api" in modules
    assert not {"torch", "mlflow", "optuna", "pandas", "numpy"} & modules


def test_error_message_has_password_redacted(client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://me:secret@127.0.0.1/db")
    result = CliRunner().invoke(cli, ["tune"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and "nothing://me:***@" in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.slow
def test_mlflow_run_adopts_its_run_and_stores_artifacts_beside_database(
    client, list_children, start_process, project, writable_shapes, tiny, tmp_path
):
    options = tiny | {"data": "labels.csv", "trials": 2, "epochs": 1, "json": "true", "name": "my model"}
    parameters = [token for key, value in options.items() for token in ("-P", f"{key}={value}")]
    command = "mlflow", "run", project, "-e", "tune", "--env-manager", "local", "--experiment-name", "mine"

    process = start_process(*command, *parameters, cwd=writable_shapes.parent)
    stdout, stderr = process.communicate()

    assert process.returncode == 0, stderr
    result = json.loads(stdout)
    assert result["model_uri"] == "models:/my model/1"
    assert len(list((tmp_path / "store").rglob("curves.png"))) == 2
    assert not list(writable_shapes.parent.rglob("curves.png"))
    assert client.get_run(result["run_id"]).data.tags["mlflow.project.entryPoint"] == "tune"
    assert len(list_children(client, result["run_id"])) == 2
    assert not any(noise in stderr for noise in ("Warning", "\r", "\x1b"))


def test_demo_summary_says_synthetic_and_has_runnable_snippet(
    client, to_cli_options, tiny, tmp_path, monkeypatch, capsys
):
    result = CliRunner().invoke(cli, ["tune", "--trials", "1", "--epochs", "1", *to_cli_options(tiny)])
    assert "synthetic test images" in result.stdout
    assert "Registered models:/demo/1" in result.stdout

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere.db")
    snippet = result.stdout.partition("from any directory:\n")[2]
    exec("\n".join(line.strip() for line in snippet.splitlines()))
    assert "species_confidence" in capsys.readouterr().out
    assert not (tmp_path / "elsewhere.db").exists()
