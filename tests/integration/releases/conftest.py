"""Released commits, run from their source. Tests use public names only, so no refactoring hides a break."""

import io
import re
import shlex
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from click.testing import CliRunner

from mtl_core.cli.main import cli


@dataclass(frozen=True)
class Release:
    """A commit's source, with a store and a cache that today's code has not written to."""

    source: Path
    store_directory: Path
    cache_directory: Path
    start_process: object

    @property
    def tracking_uri(self):
        return f"sqlite:///{(self.store_directory / 'mlflow.db').as_posix()}"

    def run_python(self, *arguments, expected_status=0):
        """Return the standard output, or the standard error if that is empty."""
        environment = {
            "PYTHONPATH": str(self.source),
            "MTL_CACHE_DIR": str(self.cache_directory),
            "MLFLOW_TRACKING_URI": self.tracking_uri,
        }
        process = self.start_process(sys.executable, *arguments, cwd=self.store_directory, env=environment)
        output, log = process.communicate()
        assert process.returncode == expected_status, log
        return output or log


@pytest.fixture(scope="module")
def release(request, project, start_process, tmp_path_factory):
    """The commit that the test module names as `COMMIT`."""
    source, store_directory, cache_directory = map(tmp_path_factory.mktemp, ("release", "store", "cache"))
    archive = subprocess.check_output(["git", "archive", request.module.COMMIT], cwd=project)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(source)
    release = Release(source, store_directory, cache_directory, start_process)
    assert release.run_python("-c", "import mtl_core; print(mtl_core.__file__)").startswith(str(source))
    return release


@pytest.fixture
def stored(release, release_outputs, monkeypatch, tmp_path):
    """The module's `release_outputs`, with the release's store in use."""
    mlflow.set_tracking_uri(None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", release.tracking_uri)
    monkeypatch.chdir(tmp_path)
    return release_outputs


@pytest.fixture(scope="session")
def get_losses():
    return lambda run_id: [
        metric.value for metric in mlflow.MlflowClient().get_metric_history(run_id, "val_loss")
    ]


@pytest.fixture(scope="session")
def read_splits():
    return lambda run_id: pd.read_csv(io.StringIO(mlflow.artifacts.load_text(f"runs:/{run_id}/splits.csv")))


@pytest.fixture
def run_readme(release, readme_images, tiny, to_cli_options, capsys):
    """Run the commands and the Python block of the release's README. Return the commands and the output."""

    def run():
        readme = (release.source / "README.md").read_text(encoding="utf-8")
        options = {"check": tiny, "tune": tiny | {"trials": 2, "epochs": 4}}
        commands = [shlex.split(line)[1:] for line in readme.splitlines() if line.startswith("mtl ")]
        for command, *arguments in commands:
            result = CliRunner().invoke(cli, [command, *arguments, *to_cli_options(options.get(command, {}))])
            assert result.exit_code == 0, result.output
        (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
        with pd.option_context("display.max_columns", None):  # A row of predictions exceeds 80 characters.
            exec(code)
        return [command for command, *_ in commands], capsys.readouterr().out

    return run
