"""The tutorial, as a page and as a notebook, and the page on Python. Hidden defaults keep them small."""

import ast
import os
import re
import shlex
import sys
from functools import partial
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from click.testing import CliRunner

import mtl_core
from docs.generate import tutorial
from mtl_core.cli.main import cli

pytestmark = pytest.mark.slow


@pytest.fixture
def small_defaults(tiny):
    small = tiny | {"backbone_file": str(tiny["backbone_file"]), "depth": "neck"}
    return {"draw_demo": {"count": 90}, "check": small, "tune": small | {"trials": 2, "epochs": 4}}


@pytest.fixture
def run_page(client, small_defaults, monkeypatch, find_free_port, kill_process_tree):
    """Run a page's steps in this process, and return what they defined."""
    for name, defaults in small_defaults.items():
        monkeypatch.setattr(mtl_core, name, partial(getattr(mtl_core, name), **defaults))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    variables, port = {}, str(find_free_port())

    def run(page):
        for step in tutorial.STEP_PATTERN.finditer(page.read_text(encoding="utf-8")):
            exec(step["code"].replace(tutorial.SERVING_PORT, port), variables)
        return variables

    yield run
    if "server" in variables:
        kill_process_tree(variables["server"])


def test_tutorial_page_serves_a_model(run_page, small_defaults, to_cli_options):
    variables = run_page(tutorial.PAGE_PATH)
    assert (variables["result"].model_uri, len(variables["labelled"])) == ("models:/animals/1", 3)
    variables["server"].wait(60)

    commands = re.findall(r"In a terminal: `mtl (.*)`", tutorial.PAGE_PATH.read_text(encoding="utf-8"))
    for command, *arguments in map(shlex.split, commands):
        result = CliRunner().invoke(
            cli, [command, *arguments, *to_cli_options(small_defaults.get(command, {}))]
        )
        assert result.exit_code == 0, result.output
    assert list(pd.read_csv("answers.csv").species) == list(variables["labelled"].species)
    assert len(mlflow.MlflowClient().search_model_versions("name = 'animals'")) == 2


def test_tutorial_notebook_serves_a_model(small_defaults, tmp_path):
    setup_code = "import functools, mtl_core\n" + "\n".join(
        f"mtl_core.{name} = functools.partial(mtl_core.{name}, **{keywords})"
        for name, keywords in small_defaults.items()
    )
    outputs = tutorial.run_notebook(tutorial.NOTEBOOK_PATH.read_text(encoding="utf-8"), tmp_path, setup_code)
    assert not [output for output in outputs if "Warning" in output]
    (summary,) = (output for output in outputs if "is the best of 2" in output)
    assert "Registered models:/animals/1" in summary
    assert "sqlite:////home/you/tutorial/mlflow.db" in summary
    (served,) = ast.literal_eval(outputs[-2])["predictions"]
    assert served["species"] in ("rabbits", "rats", "chickens")
    steps = tutorial.STEP_PATTERN.finditer(tutorial.PAGE_PATH.read_text(encoding="utf-8"))
    assert [bool(step["output"]) for step in steps] == list(map(bool, outputs))


def test_python_guide_runs(run_page, readme_images, project, small_defaults):
    mtl_core.tune.keywords["trials"] = 4  # Importances need a few.
    variables = run_page(project / "docs/python.md")
    assert variables["pixels"].grad.any()
