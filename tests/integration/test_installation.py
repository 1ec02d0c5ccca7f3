"""The product from outside its checkout: as a wheel, and as a project that `mlflow run` clones."""

import json
import shutil
import socket
import subprocess
import sys
import zipfile

import mlflow
import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def repository(project, tmp_path):
    """A repository of the files that git would commit."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    target = tmp_path / "served" / "mtl-core"
    for name in subprocess.check_output(listing, cwd=project, text=True).split("\0"):
        if (project / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(project / name, target / name)
    for arguments in (
        ("init", "-b", "main"),
        ("add", "."),
        ("-c", "user.name=x", "-c", "user.email=x@x", "commit", "-m", "x"),
    ):
        subprocess.run(["git", *arguments], cwd=target, check=True, capture_output=True)
    return target


def wait_for_output(process):
    output, log = process.communicate()
    assert process.returncode == 0, log
    return output


def test_wheel_installs_and_trains(client, repository, start_process, to_cli_options, shapes, tiny, tmp_path):
    wait_for_output(start_process("uv", "build", "--wheel", "--out-dir", tmp_path / "dist", repository))
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"mtl_core"}
    wait_for_output(start_process("uv", "venv", "--python", sys.executable, tmp_path / "env"))
    wait_for_output(start_process("uv", "pip", "install", "--python", tmp_path / "env", wheel))

    mtl, options = tmp_path / "env/bin/mtl", tiny | {"data": shapes, "trials": 2, "epochs": 2}
    result = json.loads(wait_for_output(start_process(mtl, "tune", "--json", *to_cli_options(options))))
    predictions = wait_for_output(
        start_process(mtl, "predict", result["model_uri"], shapes.parent / "images")
    )
    assert len(predictions.splitlines()) == 91
    without_extra = start_process(mtl, "tune", "--weighting", "upgrad", *to_cli_options(options))
    assert "torchjd[full]" in without_extra.communicate()[1]


def test_git_url_run_logs_its_commit_and_outlives_the_clone(
    repository,
    start_process,
    find_free_port,
    wait_until,
    kill_process_tree,
    writable_shapes,
    tiny,
    tmp_path,
    monkeypatch,
):
    port, clones = find_free_port(), tmp_path / "clones"
    daemon = start_process(
        "git",
        "daemon",
        "--export-all",
        "--listen=127.0.0.1",
        f"--port={port}",
        f"--base-path={repository.parent}",
    )

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def run_tune(**options):
        clones.mkdir()
        parameters = [
            argument
            for key, value in (options | {"json": "true"}).items()
            for argument in ("-P", f"{key}={value}")
        ]
        command = (
            "mlflow",
            "run",
            f"git://127.0.0.1:{port}/mtl-core",
            "-e",
            "tune",
            "--env-manager",
            "uv",
            *parameters,
        )
        output = wait_for_output(
            start_process(*command, env={"TMPDIR": str(clones), "MLFLOW_ENV_ROOT": str(tmp_path / "envs")})
        )
        shutil.rmtree(clones)
        return json.loads(output[output.index("{") :])

    wait_until(is_listening)
    monkeypatch.chdir(tmp_path)
    first = run_tune(data="shapes/labels.csv", trials=2, epochs=2, **tiny)
    second = run_tune(resume=first["run_id"], trials=3)
    kill_process_tree(daemon)
    assert (second["run_id"], sum(second["trials"].values())) == (first["run_id"], 3)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", second["links"]["tracking_uri"])
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=repository, text=True).strip()
    assert mlflow.get_run(first["run_id"]).data.tags["mlflow.source.git.commit"] == commit
    assert (
        len(
            mlflow.pyfunc.load_model("models:/shapes@champion").predict(
                writable_shapes.parent / "images/000.png"
            )
        )
        == 1
    )
