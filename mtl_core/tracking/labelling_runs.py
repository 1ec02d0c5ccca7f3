"""The learning curve of `mtl select`. Each round's run continues that of the round before it."""

import hashlib
from collections.abc import Mapping

from mlflow import MlflowClient

from mtl_core.tracking import store
from mtl_core.tracking.runs import Run, sanitize_key

_CURVE_TAG = "mtl.learning_curve"


def log_learning_curve(run: Run, curve_name: str, metrics: Mapping[str, float], label_count: int) -> None:
    """Log `metrics` at step `label_count`, after the earlier steps of the last run with `curve_name`."""
    client, curve_id = MlflowClient(), hashlib.sha256(curve_name.encode(errors="replace")).hexdigest()[:16]
    run_filter = f"tags.`{_CURVE_TAG}` = '{curve_id}'"
    previous_runs = store.send_request(
        lambda: client.search_runs(
            [run.experiment_id], run_filter, max_results=1, order_by=["start_time DESC"]
        )
    )

    def fetch_points(run_id: str, key: str) -> dict[int, float]:
        history = store.send_request(lambda: client.get_metric_history(run_id, sanitize_key(key)))
        return {point.step: point.value for point in history if point.step < label_count}

    metrics_by_step = {label_count: dict(metrics)}
    for previous_run in previous_runs:
        for key in metrics:
            for step, value in fetch_points(previous_run.info.run_id, key).items():
                metrics_by_step.setdefault(step, {})[key] = value
    for step in sorted(metrics_by_step):
        run.log(metrics=metrics_by_step[step], step=step)
    run.log(tags={_CURVE_TAG: curve_id})
