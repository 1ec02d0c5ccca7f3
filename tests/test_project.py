"""The files around the package: its environment, documentation, recipes and experiments."""

import csv
import importlib
import logging
import os
import re
import runpy
import shlex
import sys
import tomllib
from unittest import mock

import pandas as pd
import pytest
import torch
import yaml
from click.testing import CliRunner

import mtl_core
from mtl_core.cli.main import cli
from mtl_core.data.demo import write_demo
from mtl_core.settings.commands import TuneSettings
from mtl_core.settings.loading import load_settings

INDEX_ENTRY_BYTES = 20  # for each image in a feature cache's index


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def get_process_state():
    logger_names = "timm", "huggingface_hub", "optuna", "mlflow", "torch.onnx", "onnxscript", ""
    levels = {name: logging.getLogger(name).level for name in logger_names}
    return levels, csv.field_size_limit(), torch.get_num_threads()


def import_script(script):
    """Run a script's top level with its directory on `sys.path`, then unload the siblings it imported."""
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", [str(script.parent), *sys.path]):
        try:
            runpy.run_path(str(script))
        finally:
            for sibling in script.parent.glob("*.py"):
                if getattr(sys.modules.get(sibling.stem), "__file__", None) == str(sibling):
                    del sys.modules[sibling.stem]


@pytest.fixture(scope="module")
def pages(project):
    return [*project.glob("*.md"), *(project / "docs").glob("*.md")]


def test_conda_dependencies_equal_package_dependencies(project):
    conda = yaml.safe_load((project / "conda.yaml").read_text())["dependencies"][-1]["pip"]
    assert conda == tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]


def test_readme_examples_run(readme_images, project, tiny, to_cli_options, capsys):
    extra_options = {"check": tiny, "tune": tiny | {"trials": 2, "epochs": 2}}
    lines = [line for block in read_code_blocks(project / "README.md", "sh") for line in block.splitlines()]
    for _, command, *arguments in (shlex.split(line) for line in lines if line.startswith("mtl ")):
        result = CliRunner().invoke(
            cli, [command, *arguments, *to_cli_options(extra_options.get(command, {}))]
        )
        assert result.exit_code == 0, result.output
    (code,) = read_code_blocks(project / "README.md", "python")
    exec(code)
    assert pd.read_csv("answers.csv").species[0] in capsys.readouterr().out


def test_recipes_and_documented_yaml_are_valid_settings(project, tmp_path):
    recipes = [path.read_text() for path in (project / "experiments/recipes").iterdir()]
    examples = [block for page in (project / "docs").glob("*.md") for block in read_code_blocks(page, "yaml")]
    assert len(recipes) == 6
    for text in (*recipes, *examples):
        (tmp_path / "settings.yaml").write_text(text, encoding="utf-8")
        assert load_settings(TuneSettings, tmp_path / "settings.yaml", {}) != TuneSettings()


def test_experiment_scripts_import(project):
    scripts = sorted((project / "experiments").rglob("*.py"))
    assert scripts
    for script in scripts:
        if not script.stem.startswith("with_"):  # Those need another library installed.
            import_script(script)


def test_tune_restores_process_state(client, shapes, minimal_options, caplog):
    importlib.import_module("mtl_core.commands.tune")  # Libraries set their log levels on import.
    importlib.import_module("torch.onnx")
    caplog.set_level(logging.INFO, "optuna")
    expected = get_process_state()
    mtl_core.tune(shapes, trials=2, **minimal_options)
    assert get_process_state() == expected


def test_baseline_recipe_trains_on_two_cached_views(client, project, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    table_path = write_demo(tmp_path / "demo", count=60)
    result = mtl_core.train(table_path, config=project / "experiments/recipes/baseline.yaml", **tiny)
    assert result.params == {"lr": 0.01, "weight.classes": 0.1, "weight.species": 0.9}
    learning_rates = [metric.value for metric in client.get_metric_history(result.run_id, "lr")]
    assert learning_rates == pytest.approx([0.01] * 7 + [0.001] * 7 + [0.0001] * 6)
    index_bytes = sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*.index"))
    assert index_bytes == INDEX_ENTRY_BYTES * (60 + result.images["train"])


def test_every_setting_is_documented(pages):
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    undocumented = [
        key for key in TuneSettings.model_fields if not re.search(f"`{key}`|--{key.replace('_', '-')}", text)
    ]
    assert undocumented == []


def test_documentation_links_resolve(pages):
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            assert not anchor or anchor in read_anchors(target), (page.name, anchor)
