"""A small study in an environment that has each dependency at its lower bound."""

import json
import re
import sys
import tomllib

import pandas as pd
import pillow_heif
import pytest
from packaging.version import Version
from PIL import Image

pytestmark = pytest.mark.floors

# One process, since most of the time goes to imports.
SCRIPT = """
import json, sys
from pathlib import Path
import mlflow, mtl_core
from mtl_core.cli.main import cli

table, options = Path(sys.argv[1]), sys.argv[2:]
cli(["tune", "--data", table.with_suffix(".parquet").as_posix(), *options], standalone_mode=False)
images = sorted(table.parent.glob("images/*"))
assert len(mlflow.pyfunc.load_model("models:/floors/1").predict(images)) == len(images)
assert mtl_core.evaluate("models:/floors/1", table.with_suffix(".xlsx")).scores
mtl_core.augment(table, out="augmented", times=1)
"""


def test_study_runs_at_lower_bounds(project, writable_shapes, tiny, start_process, to_cli_options, tmp_path):
    def run_process(*arguments, **options):
        process = start_process(*arguments, cwd=tmp_path, **options)
        output, log = process.communicate()
        assert process.returncode == 0, log
        return output

    file, python = project / "pyproject.toml", tmp_path / "env/bin/python"
    run_process("uv", "venv", "--python", sys.executable, "env")
    lowest = "--resolution", "lowest-direct", "--only-binary", ":all:"
    run_process("uv", "pip", "install", "--python", python, *lowest, "-r", file, "--extra", "heic")
    listed = json.loads(run_process("uv", "pip", "list", "--python", python, "--format", "json"))
    installed = {package["name"]: Version(package["version"]) for package in listed}
    declared = tomllib.loads(file.read_text())["project"]
    for requirement in declared["dependencies"] + declared["optional-dependencies"]["heic"]:
        name, lower_bound = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
        assert installed[name] == Version(lower_bound), (
            f"{requirement} can't be installed at its lower bound."
        )

    table, first = pd.read_csv(writable_shapes), writable_shapes.parent / "images/000.png"
    pillow_heif.from_pillow(Image.open(first).copy()).save(first)
    table = table.assign(tags=table.warmth + "|" + table["shape"], size=table.index % 3 * 1.5)
    table.to_parquet(writable_shapes.with_suffix(".parquet"))
    table.to_excel(writable_shapes.with_suffix(".xlsx"), index=False)
    options = tiny | {"trials": 3, "epochs": 2, "trunk_precision": "int8", "name": "floors"}
    options["tasks"] = "colour,tags:set,size:number"
    run_process(
        python, "-c", SCRIPT, writable_shapes, *to_cli_options(options), env={"PYTHONPATH": str(project)}
    )
