"""Links to pages of the MLflow UI. Routes start at `#`, so in a description they work on any host."""

import os
import shlex
import subprocess
from dataclasses import dataclass
from urllib.parse import quote

from mtl_core.errors import redact_credentials
from mtl_core.tracking import store
from mtl_core.tracking.relocation import parse_local_path
from mtl_core.tracking.runs import Run

_WORKFLOW_QUERY = "workflowType=machine_learning"  # Without it, the UI opens its GenAI pages.


def get_run_route(run: Run, run_id: str | None = None) -> str:
    """Return the route of `run`, or of the run `run_id` in the same experiment."""
    return f"#/experiments/{run.experiment_id}/runs/{run_id or run.id}?{_WORKFLOW_QUERY}"


def get_report_route(run: Run) -> str:
    return f"#/experiments/{run.experiment_id}/runs/{run.id}/artifacts/report.html?{_WORKFLOW_QUERY}"


def get_view_route(run: Run, view_key: str, charts: bool = False) -> str:
    mode_query = "&compareRunsMode=CHART" if charts else ""
    return (
        f"#/experiments/{run.experiment_id}/runs?{_WORKFLOW_QUERY}&viewStateShareKey={view_key}{mode_query}"
    )


def get_model_route(name: str, version: int | None = None) -> str:
    version_path = f"/versions/{version}" if version else ""
    return f"#/models/{quote(name, safe='')}{version_path}?{_WORKFLOW_QUERY}"


def get_logged_model_route(run: Run, model_uri: str) -> str:
    return f"#/experiments/{run.experiment_id}/models/{model_uri.removeprefix('models:/')}?{_WORKFLOW_QUERY}"


_LOCAL_UI_URL = "http://127.0.0.1:5000"


@dataclass(frozen=True)
class Links:
    tracking_uri: str  # absolute, so that it works from any folder
    ui_command: str | None  # None where a server is already running
    run: str
    report: str
    report_file: str  # its path on this machine, or else a link that downloads it
    trials: str | None  # a study's table, best first
    compare: str | None  # charts of its complete trials


def build_links(run: Run, table_route: str | None = None, charts_route: str | None = None) -> Links:
    """Build the links of `run`. A study also passes the routes of its saved views."""
    uri = redact_credentials(store.get_tracking_uri())
    base_url = uri.rstrip("/").replace(":***@", "@") if store.is_server() else _LOCAL_UI_URL
    arguments = ["mlflow", "ui", "--backend-store-uri", uri]
    command = subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)
    return Links(
        tracking_uri=uri,
        ui_command=None if store.is_server() else command,
        run=f"{base_url}/{get_run_route(run)}",
        report=f"{base_url}/{get_report_route(run)}",
        report_file=_locate_report_file(run, base_url),
        trials=f"{base_url}/{table_route}" if table_route else None,
        compare=f"{base_url}/{charts_route}" if charts_route else None,
    )


def _locate_report_file(run: Run, base_url: str) -> str:
    if not store.is_server() and (directory := parse_local_path(run.artifact_uri)):
        return str(directory / "report.html")
    return f"{base_url}/get-artifact?path=report.html&run_uuid={run.id}"


def format_ui_lines(links: Links) -> list[str]:
    """Return the lines of a summary that lead to the UI."""
    return [
        *(["Start the UI:", f"  {links.ui_command}"] if links.ui_command else []),
        "The report, in the UI and as a file:",
        f"  {links.report}",
        f"  {links.report_file}",
        *(["All trials, best first:", f"  {links.trials}"] if links.trials else []),
        *(["Their settings and curves, as charts:", f"  {links.compare}"] if links.compare else []),
    ]
