import csv
import io
import re
from xml.etree import ElementTree

import pytest

from mtl_core.reports.chart_files import build_chart_files
from mtl_core.reports.report import render_report
from mtl_core.reports.templating import record_charts


def render_files(report):
    with record_charts() as charts:
        html = render_report(report)
    return html, build_chart_files(charts)


def test_every_chart_of_the_report_is_valid_svg_with_a_csv(stress_report):
    html, files = render_files(stress_report)
    assert len(files) == 2 * html.count('<figure class="chart">') > 60
    for name, content in files.items():
        assert re.fullmatch(r"[a-z0-9_-]+\.(svg|csv)", name)
        if name.endswith(".svg"):
            assert ElementTree.fromstring(content).tag == "{http://www.w3.org/2000/svg}svg"
            assert "var(" not in content


def test_csv_holds_means_and_intervals_of_the_sweep(make_sweep):
    files = render_files(make_sweep())[1]
    header, *rows = csv.reader(io.StringIO(files["accuracy-of-a-over-seeds-by-its-weight.csv"]))
    assert (header[1], len(rows)) == ("weight of a", 5)
    assert list(map(float, rows[0][1:5])) == pytest.approx([0.1, 0.76, 0.7352, 0.7848], abs=1e-4)


def test_task_names_stay_text_in_svg_and_csv(make_sweep):
    files = render_files(make_sweep(task_names=("<script>\x01", "../x,=1+1")))[1]
    for name, content in files.items():
        assert "/" not in name
        if name.endswith(".svg"):
            assert not any("script" in element.tag for element in ElementTree.fromstring(content).iter())
        else:
            assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(content)) for cell in row)
