"""Users' own metrics of an exported model."""

import math
from collections import defaultdict
from collections.abc import Sequence

from mtl_core.experiment.plan import Plan
from mtl_core.exporters.scoring import ScoredModel
from mtl_core.extensions.errors import ExtensionError
from mtl_core.runtime import progress
from mtl_core.tasks.custom_metrics import CustomMetrics, MetricEstimate

_METRIC_PREFIXES = {"val": "final_val", "test": "test"}


def estimate_custom_metrics(plan: Plan, scored: ScoredModel) -> list[MetricEstimate]:
    """Compute each metric on each scored split. One that fails is omitted, so that the model is kept."""
    dataset, estimates = plan.scored_dataset, []
    metrics = CustomMetrics(plan.settings.metrics, dataset.tasks)
    for split, labeled_outputs in scored.graded.items():
        groups = dataset.groups[dataset.get_split_rows(split)]
        for labeled in labeled_outputs:
            for metric in metrics.list_metrics(labeled.task):
                try:
                    estimates.append(metric.estimate(labeled, groups, split))
                except ExtensionError as error:
                    progress.log_info(f"{metric.name} of {labeled.task.name} is omitted on {split}: {error}")
    return [estimate for estimate in estimates if math.isfinite(estimate.value)]


def build_logged_metrics(estimates: Sequence[MetricEstimate]) -> dict[str, float]:
    """Return `<split>_<metric>/<task>`, its bounds with `_low` and `_high`, and the mean over the tasks."""
    metrics, values_by_key = {}, defaultdict(list)
    for estimate in estimates:
        key = f"{_METRIC_PREFIXES[estimate.split]}_{estimate.name}"
        values_by_key[key].append(estimate.value)
        for suffix, value in zip(
            ("", "_low", "_high"), (estimate.value, *(estimate.interval or ())), strict=False
        ):
            metrics[f"{key}{suffix}/{estimate.task}"] = value
    return metrics | {key: sum(values) / len(values) for key, values in values_by_key.items()}
