import numpy as np
import pytest
from sklearn import metrics

from mtl_core.extensions.parsing import parse_extension
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.tasks import get_task_type
from mtl_core.tasks.custom_metrics import CustomMetric, CustomMetrics
from mtl_core.tasks.scoring import align_outputs, compute_validation_score, get_score_name

CELLS = {
    "label": ["a", "b", "c", ""],
    "set": ['["a"]', '["b"]', '["a", "b"]', ""],
    "number": ["1", "2.5", "4", ""],
}


def create_outputs(type_name, row_count=60):
    rng, task_type = np.random.default_rng(0), get_task_type(Task("task", (), type_name))
    cells = rng.choice(CELLS[type_name], row_count).tolist()
    task = task_type.create_task("task", cells)
    decoder = Decoder([task], ())
    logits = rng.normal(size=(row_count, sum(decoder.output_widths))).astype(np.float32)
    return align_outputs(decoder, logits, [task_type.build_targets(task, cells)])[0]


def create_metric(value, labeled):
    return CustomMetric(parse_extension("metrics", value, ()), labeled.task)


@pytest.mark.parametrize(
    ("type_name", "metric", "field"),
    [
        ("label", "sklearn.metrics:accuracy_score", "accuracy"),
        ("label", {"path": metrics.f1_score, "args": {"average": "macro"}}, "macro_f1"),
        ("label", metrics.log_loss, "log_loss"),
        ("set", metrics.average_precision_score, "map"),
        ("set", {"path": metrics.f1_score, "args": {"average": "macro"}}, "macro_f1"),
        ("number", metrics.mean_absolute_error, "mae"),
    ],
)
def test_sklearn_metric_equals_built_in(type_name, metric, field):
    labeled = create_outputs(type_name)
    expected = getattr(labeled.task_type.compute_scores(labeled, labeled.rows), field)
    assert create_metric(metric, labeled).compute(labeled) == pytest.approx(expected, rel=1e-5)


def compute_agreement(y_true, y_pred):
    return np.mean(y_true == y_pred)


def test_interval_is_binomial_and_counts_a_group_once():
    labeled = create_outputs("label", 400)
    metric = create_metric(compute_agreement, labeled)
    estimate = metric.estimate(labeled, np.arange(400), "test")
    radius = 1.96 * np.sqrt(estimate.value * (1 - estimate.value) / len(labeled.rows))
    assert estimate.interval == pytest.approx((estimate.value - radius, estimate.value + radius), abs=0.01)
    groups = np.zeros(400, int)
    assert metric.estimate(labeled, groups, "test").interval is None
    groups[labeled.rows] = labeled.outputs.argmax(axis=1) == labeled.targets.values
    assert metric.estimate(labeled, groups, "test").interval == (0, 1)


def test_custom_metric_can_be_the_score():
    labeled = create_outputs("number")
    custom = CustomMetrics([parse_extension("metrics", metrics.r2_score, ())], [labeled.task])
    score = compute_validation_score([labeled], {"task": "r2_score"}, {}, custom).score
    assert custom.compute_epoch_metrics([labeled]) == {"val_r2_score": score, "val_r2_score/task": score}
    assert get_score_name([labeled.task], {"task": "r2_score"}) == "r2 score"
