"""Real servers on loopback, each on a port and in a directory of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import mlflow
import psutil
import pytest
import requests


@pytest.fixture(scope="session")
def find_free_port():
    def find_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return probe.getsockname()[1]

    return find_port


@pytest.fixture(scope="session")
def wait_until():
    def wait(condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
            time.sleep(0.05)
        return value

    return wait


@pytest.fixture(scope="session")
def kill_process_tree():
    def kill_tree(process):
        with suppress(psutil.NoSuchProcess):
            for member in (*psutil.Process(process.pid).children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        process.wait()

    return kill_tree


@pytest.fixture
def start_server(start_process, wait_until, kill_process_tree):
    """Start `mlflow ARGUMENTS` as a server, and wait until it is healthy."""
    servers = []

    def launch_server(*arguments, port):
        def is_healthy():
            assert servers[-1].poll() is None, "The server stopped."
            with suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health").ok
            time.sleep(0.2)
            return False

        no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        environment = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        servers.append(
            start_process("mlflow", *arguments, "--port", port, "--workers", 1, env=environment, **no_output)
        )
        wait_until(is_healthy)
        return servers[-1]

    yield launch_server
    for server in servers:
        kill_process_tree(server)


@pytest.fixture
def server(client, start_server, find_free_port, monkeypatch, tmp_path):
    """A tracking server that holds the artifacts. Returns it, and the function that starts it again."""
    port, store = find_free_port(), os.environ["MLFLOW_TRACKING_URI"]

    def launch_server():
        return start_server(
            "server", "--backend-store-uri", store, "--artifacts-destination", tmp_path / "served", port=port
        )

    process = launch_server()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    return process, launch_server


@pytest.fixture
def dropped_responses(server, monkeypatch):
    """A proxy that forwards the first POST to each path, and then drops the connection without a response."""
    target, dropped_paths = os.environ["MLFLOW_TRACKING_URI"], set()

    class Proxy(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {"Content-Type": self.headers.get("Content-Type")}
            response = requests.request(self.command, target + self.path, data=body, headers=headers)
            if self.command == "POST" and self.path not in dropped_paths:
                dropped_paths.add(self.path)
                return
            self.send_response_only(response.status_code)
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.server_port}")
        yield dropped_paths
        proxy.shutdown()


@pytest.fixture
def get_trial_states():
    """A function that returns the state of each trial in the store, by its name."""

    def get_states():
        client = mlflow.MlflowClient()
        experiments = [experiment.experiment_id for experiment in client.search_experiments()]
        runs = client.search_runs(experiments, "tags.`mtl.kind` = 'trial'")
        return {run.info.run_name: run.data.tags["state"] for run in runs}

    return get_states


@pytest.fixture
def postgres(find_free_port):
    """The URL of a new database that asks for a password."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert initdb, "Install PostgreSQL, or put its initdb on the PATH."
    port, password = find_free_port(), "correct-horse-battery"
    user = {"user": "postgres"} if os.geteuid() == 0 else {}  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "password").write_text(password)
        if user:
            shutil.chown(directory, "postgres")

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL, **user)

        run("initdb", "--username=mtl", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")
        run("pg_ctl", "start", "--wait", "--log=log", "-o", f"-p {port} -h 127.0.0.1 -k {directory}")
        yield f"postgresql://mtl:{password}@127.0.0.1:{port}/postgres"
        run("pg_ctl", "stop", "--mode=immediate")
