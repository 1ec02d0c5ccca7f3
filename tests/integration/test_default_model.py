"""The real default backbone, which the other tests replace with a tiny one."""

import mlflow
import pandas as pd
import pytest

import mtl_core
from mtl_core.data.demo import write_demo

pytestmark = pytest.mark.slow


def test_default_model_learns_demo_and_serves_reported_accuracy(client, tmp_path):
    result = mtl_core.tune(write_demo(tmp_path / "demo", count=180), trials=4)
    assert min(scores.accuracy for scores in result.test.values()) > 0.85
    rows = pd.read_csv(mlflow.artifacts.download_artifacts(f"runs:/{result.run_id}/splits.csv"))
    rows = rows.query("split == 'test'")
    served = mtl_core.predict(result.model_uri, rows.path)
    for task, scores in result.test.items():
        assert (served[task].to_numpy() == rows[task].to_numpy()).mean() == scores.accuracy
