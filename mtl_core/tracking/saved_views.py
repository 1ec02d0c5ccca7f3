"""A study's saved views in the MLflow UI: a table of its trials, and charts of them.

A plain link can't select columns or charts, and its filter would persist for the experiment in that browser.
"""

import base64
import json
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient

from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.runs import PARENT_RUN_TAG, Run, sanitize_key
from mtl_core.tracking.store import send_request

RANK_METRIC = "place"
ROLE_TAG = "role"
PARETO_TAG = "pareto_optimal"

_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
_SCORE_METRIC = "best_val_score"
# The UI always shows these three columns.
_NAME_COLUMN = "attributes.`Run Name`"
_CREATED_COLUMN = "runDateAndNestInfo"
_DURATION_COLUMN = "duration"
_SECTION_OPTIONS = {"display": True, "isReordered": True, "cardHeight": 280}  # to fit a laptop's screen
_MAX_KEY_COUNT = 24  # of parameters, and of metrics: more are unreadable, and a view must fit in a tag


@dataclass(frozen=True)
class ViewColumns:
    param_keys: Sequence[str]  # the searched parameters
    metric_keys: Sequence[str]  # each task's per-epoch metric, whose best value is logged as `best_<metric>`
    tag_keys: Sequence[str] = ()  # shown after the role


def get_table_view_key(study_run: Run) -> str:
    return f"trials-{study_run.id}"


def get_charts_view_key(study_run: Run) -> str:
    return f"charts-{study_run.id}"


def save_views(study_run: Run, title: str, columns: ViewColumns) -> None:
    """Save the table view and the charts view as tags of the study's experiment."""
    param_keys = [sanitize_key(key) for key in columns.param_keys[:_MAX_KEY_COUNT]]
    metric_keys = [sanitize_key(key) for key in columns.metric_keys[:_MAX_KEY_COUNT]]
    trial_filter = f"tags.`{PARENT_RUN_TAG}` = '{study_run.id}' AND tags.`{RUN_TYPE_TAG}` = 'trial'"
    table_state = {
        "orderByKey": f"metrics.`{RANK_METRIC}`",
        "orderByAsc": True,
        **_build_column_state(param_keys, metric_keys, columns.tag_keys),
        "searchFilter": trial_filter,
    }
    charts_state = table_state | {
        # A pruned trial's score is from an early epoch, so it would bias the comparison of parameters.
        "searchFilter": f"{trial_filter} AND tags.state = 'complete'",
        **_build_chart_state(param_keys, metric_keys),
    }
    _save_view(study_run.experiment_id, get_table_view_key(study_run), f"{title}: trials", table_state)
    _save_view(study_run.experiment_id, get_charts_view_key(study_run), f"{title}: charts", charts_state)


def _build_column_state(
    param_keys: Sequence[str], metric_keys: Sequence[str], tag_keys: Sequence[str]
) -> dict[str, Any]:
    widths = {
        f"metrics.`{RANK_METRIC}`": 70,
        f"tags.`{ROLE_TAG}`": 100,
        **{f"tags.`{key}`": _estimate_column_width(key) for key in tag_keys},
        f"metrics.`{_SCORE_METRIC}`": 110,
        **{f"params.`{key}`": _estimate_column_width(key) for key in param_keys},
        **{f"metrics.`best_{key}`": _estimate_column_width(f"best_{key}") for key in metric_keys},
    }
    return {
        "selectedColumns": list(widths),
        "columnOrder": [_NAME_COLUMN, _CREATED_COLUMN, *widths, _DURATION_COLUMN],
        "columnWidths": {_NAME_COLUMN: 180, _CREATED_COLUMN: 40, **widths},
    }


def _estimate_column_width(header: str) -> int:
    """Return a width in pixels."""
    return min(max(24 + 6 * len(header), 85), 260)


def _build_chart_state(param_keys: Sequence[str], metric_keys: Sequence[str]) -> dict[str, Any]:
    """Lay out the leading charts. The UI appends one for each remaining metric."""
    parallel_coordinates = {
        "type": "PARALLEL",
        "selectedParams": param_keys,
        "selectedMetrics": [_SCORE_METRIC],
        "showAllRuns": True,
    }
    line_charts = [
        {"type": "LINE", "metricKey": key, "xAxisKey": "step", "lineSmoothness": 0}
        for key in ("val_score", "val_loss", *metric_keys)
    ]
    sections: dict[str, list[dict[str, Any]]] = {
        "Settings and scores": [parallel_coordinates],
        "By epoch": line_charts,
    }
    return {
        "compareRunSections": [
            {"uuid": name, "name": name, "columns": min(len(charts), 2), **_SECTION_OPTIONS}
            for name, charts in sections.items()
        ],
        "compareRunCharts": [
            chart | {"uuid": f"{name} {index}", "metricSectionId": name}
            for name, charts in sections.items()
            for index, chart in enumerate(charts)
        ],
        "isAccordionReordered": True,
    }


def _save_view(experiment_id: str, view_key: str, name: str, state: dict[str, Any]) -> None:
    encoded_state = "deflate;" + base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()
    view = json.dumps({"name": name, "createdAt": int(time.time() * 1000), "state": encoded_state})
    send_request(lambda: MlflowClient().set_experiment_tag(experiment_id, _VIEW_TAG_PREFIX + view_key, view))
