import os
import re
import signal

import pytest

import mtl_core
from mtl_core import MtlError

pytestmark = pytest.mark.slow


def test_killed_example_resumes_to_uninterrupted_result(
    client, list_children, start_process, project, shapes, tiny, wait_until, get_trial_states
):
    def start_mlflow_run(**options):
        parameters = [argument for key, value in options.items() for argument in ("-P", f"{key}={value}")]
        arguments = ["run", project, "-e", "tune", "--env-manager", "local", *parameters]
        return start_process("mlflow", *arguments, start_new_session=True)

    config = project / "experiments" / "extensions" / "study.yaml"
    options = tiny | {"data": shapes, "config": config, "trials": 9, "epochs": 4, "tail_start": 4}
    process = start_mlflow_run(**options)
    wait_until(lambda: {"complete", "running"} <= set(get_trial_states().values()), 600)
    os.killpg(process.pid, signal.SIGKILL)
    run_id = re.search(r"--resume (\w+)", process.communicate()[1])[1]
    assert sum(run.info.status == "FINISHED" for run in list_children(client, run_id)) < 9

    with pytest.raises(MtlError, match="loss my_extensions:PolyLoss, and code that only a stored run names"):
        mtl_core.tune(resume=run_id)
    process = start_mlflow_run(resume=run_id, config=config)
    log = process.communicate()[1]
    assert process.returncode == 0, log

    uninterrupted = mtl_core.tune(**options, name="uninterrupted")
    resumed_metrics, expected_metrics = (
        [run.data.metrics for run in (client.get_run(study_id), *list_children(client, study_id))]
        for study_id in (run_id, uninterrupted.run_id)
    )
    assert resumed_metrics == expected_metrics
    assert {"test_worst_recall/shape", "test_cohen_kappa_score"} <= resumed_metrics[0].keys()
    assert resumed_metrics[1]["val_score"] == pytest.approx(resumed_metrics[1]["val_cohen_kappa_score"])
    assert resumed_metrics[1]["weight_norm"] > 0
