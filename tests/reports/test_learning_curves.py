import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageColor

from mtl_core.reports.charts import build_epoch_charts
from mtl_core.reports.drawing import BLUE, ORANGE
from mtl_core.reports.learning_curves import LEGEND_HEIGHT, PANEL_HEIGHT, TITLE_HEIGHT, render_learning_curves
from mtl_core.reports.schema import Report
from mtl_core.runtime.chart_layout import CHART_WIDTH
from mtl_core.tasks.scoring import get_headline_metrics

pytestmark = pytest.mark.filterwarnings("error")

METRIC_NAMES = {"accuracy": "accuracy"}


def make_history(task_names, epoch_count):
    return [
        {
            f"{split}_{metric}{suffix}": scale / epoch
            for split, scale in (("train", 1), ("val", 0.5))
            for metric in ("loss", "accuracy")
            for suffix in ["", *(f"/{name}" for name in task_names)]
        }
        for epoch in range(1, epoch_count + 1)
    ]


def count_panels_with_color(png, color):
    pixels = np.array(Image.open(io.BytesIO(png)).convert("RGB"))[LEGEND_HEIGHT:]
    rows, columns = np.nonzero((pixels == ImageColor.getrgb(color)).all(axis=2))
    return len(set(zip(rows // PANEL_HEIGHT, columns // CHART_WIDTH, strict=True)))


@pytest.mark.parametrize(("task_count", "epoch_count", "panel_count"), [(1, 1, 2), (2, 8, 6), (8, 100, 18)])
def test_every_panel_has_train_and_validation_curves(task_count, epoch_count, panel_count):
    task_names = [f"$\\bad{{ 種類 वर्ग\n{'long ' * 100}{index}" for index in range(task_count)]
    png = render_learning_curves(make_history(task_names, epoch_count), task_names, 1, METRIC_NAMES)
    assert count_panels_with_color(png, BLUE) == count_panels_with_color(png, ORANGE) == panel_count


def test_mixed_task_types_leave_no_panel_empty(stress_report: Report):
    tasks = stress_report.decoder.tasks[2:]
    png = render_learning_curves(
        stress_report.history, [task.name for task in tasks], 9, get_headline_metrics(tasks)
    )
    assert Image.open(io.BytesIO(png)).size == (4 * CHART_WIDTH, LEGEND_HEIGHT + 2 * PANEL_HEIGHT)
    assert count_panels_with_color(png, BLUE) == 8


def test_markers_are_drawn_at_chart_layout_coordinates():
    history = make_history(["x"], 4)
    image = Image.open(io.BytesIO(render_learning_curves(history, ["x"], 2, METRIC_NAMES))).convert("RGB")
    ((loss_chart, _),) = build_epoch_charts(history, ["x"], 2, METRIC_NAMES)
    for series, color in zip(loss_chart.series[1:], (ORANGE, BLUE), strict=True):
        markers = loss_chart.get_markers(series)
        pixels = [image.getpixel((marker.x, LEGEND_HEIGHT + TITLE_HEIGHT + marker.y)) for marker in markers]
        assert pixels == [ImageColor.getrgb(color)] * 4


def test_missing_and_non_finite_values_are_skipped():
    history = [{"train_loss": 0, "val_loss": math.nan}, {"train_loss": math.inf}]
    png = render_learning_curves(history, ["a"], 1, METRIC_NAMES)
    assert (count_panels_with_color(png, ORANGE), count_panels_with_color(png, BLUE)) == (1, 0)


def test_rendering_is_thread_safe():
    history = make_history(["x", "y"], 5)
    with ThreadPoolExecutor(4) as pool:
        assert (
            len(
                set(
                    pool.map(lambda _: render_learning_curves(history, ["x", "y"], 2, METRIC_NAMES), range(8))
                )
            )
            == 1
        )
