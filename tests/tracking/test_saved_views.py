import json

import numpy as np

from mtl_core.tracking.command_runs import start_command_run
from mtl_core.tracking.saved_views import ViewColumns, save_views


def test_views_with_many_long_task_names_are_not_truncated(client):
    rng = np.random.default_rng(0)
    task_names = ["".join(map(chr, rng.integers(0x4E00, 0x9F00, 40))) for _ in range(200)]
    param_keys = [f"weight.{name}" for name in task_names]
    metric_keys = [f"val_accuracy/{name}" for name in task_names]
    study_run = start_command_run("tune", None, "many")
    save_views(study_run, "many v1", ViewColumns(param_keys, metric_keys))
    tags = client.get_experiment(study_run.experiment_id).tags
    view_names = {json.loads(value)["name"] for key, value in tags.items() if study_run.id in key}
    assert view_names == {"many v1: trials", "many v1: charts"}
