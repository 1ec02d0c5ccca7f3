"""The report as a run's artifacts: its page, and each of its charts as SVG and CSV."""

from mtl_core.reports.chart_files import build_chart_files
from mtl_core.reports.report import render_report
from mtl_core.reports.schema import Report
from mtl_core.reports.templating import record_charts
from mtl_core.tasks.slices import Slices
from mtl_core.tracking.runs import Run


def log_report(run: Run, report: Report, slices: Slices | None = None) -> None:
    with record_charts() as charts:
        run.write_artifact("report.html", render_report(report, slices))
    if charts:
        run.write_artifacts("charts", build_chart_files(charts))
