import json
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import mlflow
import optuna
import psutil
import pytest

pytestmark = pytest.mark.slow

RAY = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture
def cluster(start_process, find_free_port, wait_until, kill_process_tree):
    """Two nodes of one core each. Yields the address, the nodes and the directory of their logs."""
    port, directory = (
        find_free_port(),
        Path(tempfile.mkdtemp()),
    )  # pytest's paths are too long for Ray's sockets
    # Not 127.0.0.1, which Ray would replace with the machine's outward address.
    address, nodes = f"127.0.0.2:{port}", []
    common_options = "start", "--block", "--num-cpus=1", "--object-store-memory=200000000"
    head_options = "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={directory}"
    worker_options = f"--address={address}", "--dashboard-agent-listen-port=0"
    # Without this file in its home, a head asks the clouds' metadata addresses where it is running.
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    environment = RAY | {"PYTHONUNBUFFERED": "1", "HOME": str(directory)}
    for host, options in (("127.0.0.2", head_options), ("127.0.0.3", worker_options)):
        log = directory / f"{host}.txt"
        with log.open("w") as file:
            arguments = "ray", *common_options, *options, f"--node-ip-address={host}"
            nodes.append(start_process(*arguments, env=environment, stdout=file, stderr=subprocess.STDOUT))
        wait_until(lambda log=log: nodes[-1].poll() is not None or "Ray runtime started" in log.read_text())
        assert nodes[-1].poll() is None, log.read_text()
    yield address, nodes, directory
    for node in reversed(nodes):
        kill_process_tree(node)
    shutil.rmtree(directory, ignore_errors=True)


def list_busy_workers(nodes):
    workers = []
    for node in nodes:
        for process in psutil.Process(node.pid).children(recursive=True):
            with suppress(psutil.Error):
                workers += [process] * " ".join(process.cmdline()).startswith("ray::_call")
    return workers


def test_cluster_study_survives_lost_worker(
    server,
    postgres,
    cluster,
    list_children,
    start_process,
    to_cli_options,
    shapes,
    tiny,
    tmp_path,
    wait_until,
    get_trial_states,
):
    address, nodes, logs = cluster
    options = tiny | {"data": shapes, "trials": 14, "epochs": 12, "ray": address}
    environment = RAY | {"MTL_STORAGE": postgres, "MTL_CACHE_DIR": str(tmp_path / "shared")}
    study = start_process("mtl", "tune", "--json", *to_cli_options(options), env=environment)

    def kill_worker_during_trial():
        """Suspend both workers first, so that neither ends its trial between the check and the kill."""
        assert study.poll() is None, study.communicate()[1]
        if list(get_trial_states().values()).count("running") < 2:
            return False
        workers = list_busy_workers(nodes)
        for worker in workers:
            worker.suspend()
        time.sleep(0.5)  # In-flight requests can't be observed, so allow them time to arrive.
        is_in_trial = len(workers) == list(get_trial_states().values()).count("running") == 2
        if is_in_trial:
            workers.pop().kill()
        for worker in workers:
            worker.resume()
        return is_in_trial

    wait_until(kill_worker_during_trial)
    output, log = study.communicate()
    assert study.returncode == 0, log

    result, client = json.loads(output), mlflow.MlflowClient()
    trials = list_children(client, result["run_id"])
    assert [run.info.status for run in trials] == ["FINISHED"] * 14
    assert result["trials"]["pruned"] > 0
    (lost,) = client.search_runs([trials[0].info.experiment_id], run_view_type=2)
    assert lost.info.status == "KILLED"
    assert len(list((tmp_path / "shared").rglob("*.index"))) > 1
    stored = optuna.load_study(study_name=result["run_id"], storage=postgres.replace("://", "+psycopg://"))
    assert stored.best_trial.number == result["best"]["number"]
    assert len(mlflow.pyfunc.load_model(result["model_uri"]).predict(shapes.parent / "images/000.png")) == 1

    password = postgres.split(":")[2].partition("@")[0]
    files = [file for directory in (tmp_path, logs) for file in directory.rglob("*") if file.is_file()]
    assert any("served" in file.parts for file in files)
    assert password not in output + log
    assert [file for file in files if password.encode() in file.read_bytes()] == []


def test_authentication_error_omits_the_password(
    client, postgres, start_process, to_cli_options, shapes, tiny
):
    wrong_url = postgres.replace("correct", "mistaken")
    study = start_process(
        "mtl", "tune", *to_cli_options(tiny | {"data": shapes}), env={"MTL_STORAGE": wrong_url}
    )
    log = study.communicate()[1]
    assert (study.returncode, "authentication failed" in log) == (1, True), log
    assert "mistaken" not in log
    assert "Traceback" not in log
