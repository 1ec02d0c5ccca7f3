import json
import random
import re
import signal
import sys
from contextlib import suppress

import mlflow
import psutil
import pytest

import mtl_core

pytestmark = pytest.mark.slow

TRIALS = 6

# Runs `mtl`, and kills it at the nth call of one function: just before it, or just after.
# Several threads may be in that function at once, so each call keeps its own number.
KILL_AT_CALL = """
import itertools, os, pkgutil, signal, sys
from mtl_core.cli.main import main
owner, name, calls, when = (sys.argv.pop(1) for _ in range(4))
owner, numbers = pkgutil.resolve_name(owner), itertools.count(1)
real = getattr(owner, name)
def counted(*args, **kwargs):
    fatal = next(numbers) == int(calls)
    result = None if fatal and when == "before" else real(*args, **kwargs)
    if fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
setattr(owner, name, counted)
main()
"""
CLIENT, STUDY = "mlflow:MlflowClient", "mtl_core.tuning.study:Study"
# (owner, function, highest call number). In this order, a resumed study still reaches each of them.
KILL_POINTS = [
    [
        ("mtl_core.features.segments", "_compute_checksum", 40),
        ("optuna:Trial", "suggest_float", 3),
        (CLIENT, "log_batch", 9),
        ("optuna:Study", "tell", 2),
        ("mtl_core.ensemble.refit", "create_trainer", 3),
        ("mtl_core.exporters.ensemble", "build_ensemble_graph", 1),
        (CLIENT, "create_model_version", 1),
        (CLIENT, "set_model_version_tag", 1),
    ],
    [
        ("optuna:Study", "enqueue_trial", 1),
        ("mtl_core.features.extraction", "export_trunk", 1),
        ("mtl_core.features.view:ImageView", "load_pixels", 70),
        (CLIENT, "create_run", 2),
        ("mtl_core.tracking.runs:Run", "write_artifact", 8),
        ("mtl_core.ensemble.builder", "allocate_refit_tails", 1),
        (CLIENT, "log_model_artifacts", 1),
        (CLIENT, "set_registered_model_alias", 1),
    ],
    [
        ("mtl_core.features.segments", "_compute_checksum", 89),
        (STUDY, "report_epoch", 5),
        (CLIENT, "set_terminated", 2),
        (STUDY, "tell", 2),
        (CLIENT, "finalize_logged_model", 1),
        ("mtl_core.publishing.report", "render_report", 1),
        (CLIENT, "set_terminated", 1),
    ],
]


def parse_run_id(log):
    return re.search(r"--resume (\w+)", log)[1]


def list_running_runs():
    return list(
        mlflow.search_runs(search_all_experiments=True, run_view_type=3).query("status == 'RUNNING'").run_id
    )


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def filter_alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


@pytest.mark.parametrize("seed", range(len(KILL_POINTS)))
def test_repeatedly_killed_study_equals_uninterrupted_study(
    seed, client, list_children, start_process, to_cli_options, shapes, tiny, tmp_path, monkeypatch
):
    options, rng = (
        tiny | {"data": shapes, "trials": TRIALS, "epochs": 3, "seed": seed},
        random.Random(seed),
    )
    uninterrupted = mtl_core.tune(**options, name="unbroken")
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    arguments, finished = to_cli_options(options), set()
    for owner, name, max_call in KILL_POINTS[seed]:
        point = owner, name, rng.randint(1, max_call), rng.choice(["before", "after"])
        process = start_process(sys.executable, "-c", KILL_AT_CALL, *point, "tune", *arguments)
        log = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, (point, log)
        if arguments[0] != "--resume":
            arguments = ["--resume", parse_run_id(log)]
        finished |= {
            run.info.run_id for run in list_children(client, arguments[1]) if run.info.status == "FINISHED"
        }

    result = mtl_core.tune(resume=arguments[1])
    trials = list_children(client, result.run_id)
    assert [run.info.run_name.partition(":")[0] for run in trials] == [
        f"trial {number:02}" for number in range(TRIALS)
    ]
    assert finished <= {run.info.run_id for run in trials}
    assert [run.data.metrics for run in trials] == [
        run.data.metrics for run in list_children(client, uninterrupted.run_id)
    ]
    assert (len(client.search_model_versions("name = 'shapes'")), result.alias) == (1, "champion")
    assert result.test == uninterrupted.test
    assert list_running_runs() == []
    assert sum(index.stat().st_size for index in (tmp_path / "cache").rglob("patches_4.*.index")) == 90 * 20


@pytest.mark.parametrize(
    ("number", "processes"), [(signal.SIGINT, None), (signal.SIGTERM, 2), (signal.SIGKILL, 2)]
)
def test_signal_stops_workers_and_study_resumes(
    number,
    processes,
    client,
    list_children,
    start_process,
    to_cli_options,
    shapes,
    tiny,
    wait_until,
    get_trial_states,
):
    options = tiny | {"data": shapes, "trials": TRIALS, "epochs": 15, "prune": "false"}
    options |= {"workers": processes} if processes else {}
    process = start_process(
        "mtl",
        "tune",
        *to_cli_options(options),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    wait_until(lambda: {"complete", "running"} <= set(get_trial_states().values()))
    workers = list_descendants(process)
    assert len(workers) >= (processes or 0)
    process.send_signal(number)
    log = process.communicate()[1]
    wait_until(lambda: not filter_alive(workers), 20)
    assert process.returncode == (-9 if number == signal.SIGKILL else 130)
    assert "Traceback" not in log
    assert number == signal.SIGKILL or list_running_runs() == []

    result = mtl_core.tune(resume=parse_run_id(log), workers=1)
    assert (len(list_children(client, result.run_id)), result.trials["failed"], list_running_runs()) == (
        TRIALS,
        0,
        [],
    )


def test_killed_mlflow_run_stops_its_study_and_is_resumable(
    client, list_children, start_process, project, shapes, tiny, wait_until, get_trial_states
):
    def start_mlflow_run(**options):
        parameters = [argument for key, value in options.items() for argument in ("-P", f"{key}={value}")]
        return start_process("mlflow", "run", project, "-e", "tune", "--env-manager", "local", *parameters)

    first = start_mlflow_run(data=shapes, trials=TRIALS, epochs=20, **tiny)
    wait_until(lambda: "trial 01" in get_trial_states())
    study = list_descendants(first)
    first.kill()
    wait_until(lambda: not filter_alive(study), 20)
    parent = parse_run_id(first.communicate()[1])
    assert client.get_run(parent).info.status == "KILLED"

    output, log = start_mlflow_run(resume=parent, json="true").communicate()
    assert json.loads(output)["run_id"] == parent, log
    (link,) = client.search_runs(["0"], f"tags.`mtl.linked_run` = '{parent}'")
    assert (
        len(list_children(client, parent)),
        list_children(client, link.info.run_id),
        list_running_runs(),
    ) == (
        TRIALS,
        [],
        [],
    )


def test_concurrent_studies_use_one_cache_and_store(
    client, start_process, to_cli_options, shapes, tiny, tmp_path
):
    arguments = to_cli_options(tiny | {"data": shapes, "trials": 3, "epochs": 2})
    environment = {"MTL_CACHE_DIR": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    studies = [start_process("mtl", "tune", "--json", *arguments, env=environment) for _ in range(2)]
    first, second = (json.loads(study.communicate()[0]) for study in studies)
    assert first["test"] == second["test"]
    assert {first["alias"], second["alias"]} == {"champion", "challenger"}


def test_server_outage_loses_no_metric(
    server,
    list_children,
    start_process,
    to_cli_options,
    shapes,
    tiny,
    wait_until,
    get_trial_states,
    kill_process_tree,
):
    arguments = to_cli_options(tiny | {"data": shapes, "trials": TRIALS, "epochs": 5})
    study, (process, restart) = start_process("mtl", "tune", "--json", "--no-prune", *arguments), server
    wait_until(lambda: "trial 01" in get_trial_states())
    kill_process_tree(process)
    assert study.poll() is None
    restart()
    output, log = study.communicate()
    assert study.returncode == 0, log
    client = mlflow.MlflowClient()
    trials = list_children(client, json.loads(output)["run_id"])
    steps = [
        {metric.step for metric in client.get_metric_history(run.info.run_id, "val_loss")} for run in trials
    ]
    assert steps == [{1, 2, 3, 4, 5}] * TRIALS
    assert list_running_runs() == []


def test_report_on_server_has_images_only_with_gallery(server, shapes, tiny):
    for gallery in (None, True):
        result = mtl_core.train(shapes, depth="neck", epochs=1, gallery=gallery, **tiny)
        assert ("base64" in mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html")) == bool(gallery)


def test_retry_after_dropped_response_creates_no_duplicate(dropped_responses, shapes, tiny):
    result = mtl_core.tune(shapes, trials=3, epochs=1, **tiny)
    assert {"runs/create", "runs/log-inputs", "logged-models", "model-versions/create"} <= {
        path.removeprefix("/api/2.0/mlflow/") for path in dropped_responses
    }
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert [(run.info.status, len(run.inputs.dataset_inputs)) for run in runs] == [("FINISHED", 1)] * 5
    assert [model.name for model in mlflow.search_registered_models()] == ["shapes"]
    assert (len(mlflow.search_model_versions()), result.alias) == (1, "champion")


def test_full_disk_stops_study_without_traceback_and_is_resumable(
    client, start_process, to_cli_options, shapes, tiny, tmp_path
):
    import resource

    def limit_file_size():
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (2_000_000, 2_000_000)
        )  # enough for the store, not the trunk

    arguments = to_cli_options(tiny | {"data": shapes, "trials": 2, "epochs": 1})
    process = start_process(
        "mtl", "tune", *arguments, preexec_fn=limit_file_size, env={"MTL_CACHE_DIR": str(tmp_path / "cache")}
    )
    log = process.communicate()[1]
    assert (process.returncode, "File too large" in log, "Traceback" in log) == (1, True, False), log
    assert mtl_core.tune(resume=parse_run_id(log)).trials == {"complete": 2, "pruned": 0, "failed": 0}
