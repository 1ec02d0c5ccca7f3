"""Report data for a multilabel task: the metrics of each tag."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mtl_core.inference.task import Floats, Mask
from mtl_core.statistics.intervals import evaluate_unweighted
from mtl_core.tasks.base import LabeledOutputs
from mtl_core.tasks.multilabel.metrics import compute_average_precision


@dataclass(frozen=True, kw_only=True)
class TagMetrics:
    tag: str
    image_count: int
    average_precision: float | None  # None, like `recall`, if no row has this tag
    recall: float | None
    precision: float | None  # None if the tag is never predicted
    f1: float | None
    threshold: float | None  # None if the tag doesn't occur in training


def compute_tag_metrics(labeled: LabeledOutputs, logits: Floats, predictions: Mask) -> list[TagMetrics]:
    """Compute the metrics of each tag, most errors first. Both arrays have the shape of the targets."""
    targets, trained_tags = labeled.targets.values, labeled.task.labels
    thresholds = labeled.calibration.get("thresholds", [0.5] * len(trained_tags))
    tag_metrics = []
    for index in np.argsort(-(predictions != targets).sum(axis=0), kind="stable"):
        is_positive, is_predicted = targets[:, index], predictions[:, index]
        support, predicted_count = int(is_positive.sum()), int(is_predicted.sum())
        true_positives = int((is_positive & is_predicted).sum())
        average_precision = partial(compute_average_precision, logits[:, index], is_positive)
        tag_metrics.append(
            TagMetrics(
                tag=labeled.targets.labels[index],
                image_count=support,
                average_precision=evaluate_unweighted(average_precision, len(targets)) if support else None,
                recall=true_positives / support if support else None,
                precision=true_positives / predicted_count if predicted_count else None,
                f1=2 * true_positives / (support + predicted_count) if support or predicted_count else None,
                threshold=thresholds[index] if index < len(trained_tags) else None,
            )
        )
    return tag_metrics
