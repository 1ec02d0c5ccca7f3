"""The documented Dockerfile's commands, in an environment that has only a model's requirements."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import requests

pytest_plugins = ["tests.colour_model"]
pytestmark = pytest.mark.slow

MAX_ENVIRONMENT_BYTES = 350e6  # With all of MLflow, it is twice that.


def test_dockerfile_commands_serve_from_small_environment(
    project, model_copy, start_process, find_free_port, wait_until, kill_process_tree, tmp_path
):
    documentation = (project / "docs/deploying.md").read_text("utf-8")
    steps = dict(re.findall(r"^(FROM|RUN|CMD) (.*)", documentation, re.MULTILINE))
    assert steps["FROM"] == f"python:{sys.version_info.major}.{sys.version_info.minor}-slim"
    environment, port = tmp_path / "environment", find_free_port()
    replacements = {
        "/model": model_copy,
        "/model/requirements.txt": model_copy / "requirements.txt",
        "--no-cache-dir": f"--python={environment}",
        "mlflow": environment / "bin/mlflow",
        "0.0.0.0": "127.0.0.1",
        "8080": port,
    }
    install, serve = (
        [replacements.get(argument, argument) for argument in command]
        for command in (steps["RUN"].split(), json.loads(steps["CMD"]))
    )
    for arguments in ["venv", "--python", sys.executable, environment], install:
        process = start_process("uv", *arguments)
        log = process.communicate()[1]
        assert process.returncode == 0, log
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < MAX_ENVIRONMENT_BYTES

    variables = {"PATH": f"{environment / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}
    server = start_process(*serve, env=variables, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=None)
    body = json.loads((model_copy / "serving_input_example.json").read_bytes())

    def post_example():
        assert server.poll() is None
        with suppress(requests.ConnectionError):
            return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60).json()

    try:
        (prediction,) = wait_until(post_example)["predictions"]
    finally:
        kill_process_tree(server)
    assert prediction["shade"] == "NA"
