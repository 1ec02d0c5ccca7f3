"""A team's store: a server with authentication, a user with EDIT alone, and S3 that refuses deletes."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import mlflow
import psutil
import pytest
import requests
from mlflow.exceptions import MlflowException

import mtl_core
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.tracking import registry
from mtl_core.tracking.models import Provenance, load_model, log_model
from mtl_core.tracking.runs import Run
from tests.fake_servers import use_s3

pytestmark = pytest.mark.slow
pytest_plugins = ["tests.colour_model"]

PASSWORD = "correct-horse-battery"
TASKS = (Task("colour", ("red", "grün", "blue")), Task("shade", ("007", "NA")))

# moto, behind what a policy without s3:DeleteObject does.
S3 = """
import sys
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple
moto = DomainDispatcherApplication(create_backend_app)
def app(request, respond):
    if request["REQUEST_METHOD"] != "DELETE" and not request["QUERY_STRING"].startswith("delete"):
        return moto(request, respond)
    respond("403 Forbidden", [("Content-Type", "application/xml")])
    return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
run_simple("127.0.0.1", int(sys.argv[1]), app, threaded=True)
"""
AUTH = """[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///users.db
admin_username = admin
auth_cache_ttl_seconds = 600
"""


@contextmanager
def authenticate_as(user):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_USERNAME", user)
        yield mlflow.MlflowClient()


@pytest.fixture(scope="module")
def team(tmp_path_factory, use_store, start_process, find_free_port, wait_until, kill_process_tree):
    """Everything runs as the user `editor`, who owns nothing, and is granted access to each model."""
    import boto3
    from mlflow.server.auth.client import AuthServiceClient

    def is_healthy(url):
        assert all(process.poll() is None for process in servers), (directory / "log").read_text()
        with suppress(requests.ConnectionError):
            return requests.get(url).ok
        time.sleep(0.2)
        return False

    def create_shared_model(name, artifacts=None, permission="EDIT"):
        with authenticate_as("admin") as admin:
            experiment = admin.create_experiment(name, artifacts)
            admin.create_registered_model(name)
            users.grant_user_permission("editor", "experiment", experiment, permission)
            users.grant_user_permission("editor", "registered_model", name, permission)
        return experiment

    directory, port, s3_port, servers = (
        tmp_path_factory.mktemp("team"),
        find_free_port(),
        find_free_port(),
        [],
    )
    url, s3 = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{s3_port}"
    with pytest.MonkeyPatch.context() as patch, (directory / "log").open("w") as log:
        backend = use_store(directory, patch).tracking_uri
        use_s3(patch, s3, directory)
        (directory / "auth.ini").write_text(AUTH)
        environment = {
            "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
            "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
            "MLFLOW_FLASK_SERVER_SECRET_KEY": "dummy",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        arguments = [
            "--app-name",
            "basic-auth",
            "--backend-store-uri",
            backend,
            "--port",
            port,
            "--workers",
            1,
        ]
        arguments += ["--artifacts-destination", "s3://team/served"]
        output = {"stdout": log, "stderr": subprocess.STDOUT}
        try:
            servers.append(start_process("mlflow", "server", *arguments, env=environment, **output))
            servers.append(start_process(sys.executable, "-c", S3, s3_port, **output))
            wait_until(lambda: is_healthy(f"{s3}/moto-api/") and is_healthy(f"{url}/health"))
            boto3.Session().client("s3").create_bucket(Bucket="team")
            patch.setenv("MLFLOW_TRACKING_URI", url)
            patch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
            patch.setenv("MLFLOW_TRACKING_USERNAME", "editor")
            users = AuthServiceClient(url)
            with authenticate_as("admin"):
                users.create_user("editor", PASSWORD)
            yield SimpleNamespace(
                create_shared_model=create_shared_model, server=psutil.Process(servers[0].pid)
            )
        finally:
            for process in servers:
                kill_process_tree(process)


@contextmanager
def suspend_server(server):
    """Keep the server's connections open, without any response."""
    processes = [server, *server.children(recursive=True)]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def get_aliases(name):
    aliases = mlflow.MlflowClient().get_registered_model(name).aliases
    return {alias: int(number) for alias, number in aliases.items()}


def test_editor_resumes_promotes_and_loads_interrupted_study(
    team, start_process, wait_until, list_children, get_trial_states, to_cli_options, shapes, tiny, capfd
):
    experiment, client = team.create_shared_model("shapes", "s3://team/direct"), mlflow.MlflowClient()
    weak = mtl_core.train(shapes, epochs=1, lr=1e-6, **tiny)
    assert client.list_artifacts(weak.run_id, "resume"), "The bucket was to refuse deletes."
    with pytest.raises(MlflowException, match="Permission denied"):
        client.delete_run(weak.run_id)
    client.set_registered_model_alias("shapes", "champion", "1")

    study = start_process(
        "mtl",
        "tune",
        *to_cli_options(tiny | {"data": shapes, "trials": 2, "epochs": 12}),
        env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "3600"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_until(lambda: time.sleep(0.1) or "running" in get_trial_states().values())
    with suspend_server(team.server):
        time.sleep(1)  # for the trial to reach its next request
        study.send_signal(signal.SIGINT)
        log = study.communicate(timeout=120)[1]
    assert (study.returncode, "Traceback" in log) == (130, False), log

    result = mtl_core.tune(resume=re.search(r"--resume (\w+)", log)[1], promote=True)
    assert [run.data.tags["state"] for run in list_children(client, result.run_id)] == ["complete"] * 2
    attempts = client.search_runs([experiment], f"tags.`mtl.interrupted_in` = '{result.run_id}'")
    assert {(run.info.status, run.data.tags["state"]) for run in attempts} == {("KILLED", "interrupted")}
    assert not client.search_runs([experiment], "status = 'RUNNING'")
    assert (result.promotion.promoted, result.alias) == (True, "champion")
    assert get_aliases("shapes") == {"champion": 2, "challenger": 1}
    assert "so it has moved to version 1" in capfd.readouterr().err

    image = shapes.parent / "images/000.png"
    served = mlflow.pyfunc.load_model("models:/shapes@champion").predict([image.read_bytes()])
    assert served.colour[0] == mtl_core.predict(result.model_uri, image).colour[0] == "red"


@pytest.fixture
def register_version(team, make_bundle, request):
    """Register a run under a name whose artifacts go through the server."""
    name = request.node.name[:40]
    experiment = team.create_shared_model(name)

    def register_version(run_id=None, **options):
        run_id = run_id or Run.start(experiment, "run", {}).id
        uri = log_model(run_id, make_bundle(), Provenance())
        return registry.register_model(
            uri, name=name, run_id=run_id, tasks=TASKS, scores={}, description="", **options
        )

    return register_version


def test_champion_and_challenger_differ_given_two_versions(register_version, capfd):
    first = register_version(alias="challenger")
    registry.promote_version(first)
    assert "version 1 has both aliases" in capfd.readouterr().err
    second, third = register_version(), register_version()
    for version, challenger in (third, 1), (first, 3), (second, 3):
        registry.promote_version(version)
        assert get_aliases(first.name) == {"champion": version.number, "challenger": challenger}
    mlflow.MlflowClient().set_registered_model_alias(first.name, "champion", "3")  # and then a kill
    registry.promote_version(third)
    assert get_aliases(first.name) == {"champion": 3, "challenger": 2}
    assert load_model(third.uri).tasks == TASKS


def test_duplicate_version_of_run_is_ignored(register_version):
    version, client = register_version(), mlflow.MlflowClient()
    stored = client.get_model_version(version.name, "1")
    model_id = stored.source.removeprefix("models:/")
    client.create_model_version(version.name, stored.source, stored.run_id, stored.tags, model_id=model_id)
    assert registry.find_version(version.name, stored.run_id) is None
    assert register_version(stored.run_id) == registry.find_version(version.name, stored.run_id) == version
    registry.validate_model_name(version.name, TASKS)
    assert client.get_registered_model(version.name).tags == {}


def test_missing_permission_is_reported_before_training(team, shapes, tiny, monkeypatch):
    experiment = team.create_shared_model("theirs", permission="READ")
    for register in True, False:
        with pytest.raises(MtlError, match="Ask for EDIT"):
            mtl_core.train(shapes, name="theirs", register=register, **tiny)
    assert not mlflow.MlflowClient().search_runs([experiment])
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "")
    with pytest.raises(MtlError, match="Set MLFLOW_TRACKING_USERNAME") as caught:
        mtl_core.train(shapes, **tiny)
    assert os.environ["MLFLOW_TRACKING_URI"] in str(caught.value)
