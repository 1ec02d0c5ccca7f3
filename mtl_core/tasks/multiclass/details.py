"""Report data for a multiclass task: the confusion matrix, per-class metrics and calibration charts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.runtime.chart_layout import Chart, Series, build_percent_axis
from mtl_core.runtime.formatting import format_percent
from mtl_core.tasks.base import LabeledOutputs
from mtl_core.tasks.multiclass.calibration import (
    compute_calibration_error,
    compute_confidences,
    compute_coverage_curve,
    compute_reliability_curve,
)
from mtl_core.tasks.multiclass.metrics import count_by_class
from mtl_core.tasks.risk_coverage import REPORTED_THRESHOLDS

_MAX_MATRIX_LABELS = 90
_MAX_TOP_ERRORS = 8
_MAX_CURVE_POINTS = 96


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    label: str
    image_count: int
    recall: float | None  # None if no row has this label
    precision: float | None  # None if the label is never predicted
    in_training: bool


@dataclass(frozen=True)
class ConfusionCounts:
    """A sparse confusion matrix."""

    labels: list[str]
    cells: list[tuple[int, int, int, float]]  # true index, predicted index, count, fraction of the true class
    omitted_label_count: int  # the number of labels beyond `_MAX_MATRIX_LABELS`
    top_errors: list[tuple[str, str, int]]  # the most frequent errors: true label, predicted label, count


@dataclass(frozen=True, kw_only=True)
class MulticlassDetails:
    confusion: ConfusionCounts
    labels: list[ClassMetrics]  # most false negatives first
    temperature: float
    uncalibrated_ece: float  # ECE at temperature 1
    calibrated_ece: float  # ECE at `temperature`
    charts: list[Chart]
    thresholds: list[tuple[float, float, float]]  # confidence threshold, coverage, accuracy


def build_multiclass_details(labeled: LabeledOutputs, parents: Sequence[int]) -> MulticlassDetails:
    """Build the report data. The confusion matrix groups the classes by their `parents`, if there are any."""
    predictions, targets = labeled.outputs.argmax(axis=1), labeled.targets.values
    labels, is_correct = labeled.targets.labels, predictions == targets
    uncalibrated = compute_confidences(labeled.outputs, {})
    calibrated = compute_confidences(labeled.outputs, labeled.calibration)
    return MulticlassDetails(
        confusion=_count_confusions(predictions, targets, labels, parents),
        labels=_compute_class_metrics(predictions, targets, labels, len(labeled.task.labels)),
        temperature=labeled.calibration.get("temperature", 1.0),
        uncalibrated_ece=compute_calibration_error(uncalibrated, is_correct),
        calibrated_ece=compute_calibration_error(calibrated, is_correct),
        charts=[
            _build_reliability_chart(uncalibrated, calibrated, is_correct),
            _build_coverage_chart(calibrated, is_correct),
        ],
        thresholds=[
            (threshold, float(is_covered.mean()), float(is_correct[is_covered].mean()))
            for threshold in REPORTED_THRESHOLDS
            if (is_covered := calibrated >= threshold).any()
        ],
    )


def _count_confusions(
    predictions: Indices, targets: Indices, labels: Sequence[str], parents: Sequence[int]
) -> ConfusionCounts:
    pair_counts = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
    error_pairs = [
        (true, predicted) for (true, predicted), _ in pair_counts.most_common() if true != predicted
    ]
    # The classes of the most frequent errors come first, so that a truncated matrix still shows those.
    classes = list(dict.fromkeys(index for pair in [*error_pairs, *pair_counts] for index in pair))
    parent_by_class = dict(enumerate(parents))
    included = sorted(
        classes[:_MAX_MATRIX_LABELS], key=lambda index: (parent_by_class.get(index, len(labels)), index)
    )
    positions = {index: position for position, index in enumerate(included)}
    support = np.bincount(targets).tolist()
    return ConfusionCounts(
        labels=[labels[index] for index in included],
        cells=[
            (positions[true], positions[predicted], image_count, image_count / support[true])
            for (true, predicted), image_count in pair_counts.items()
            if true in positions and predicted in positions
        ],
        omitted_label_count=len(classes) - len(included),
        top_errors=[
            (labels[true], labels[predicted], pair_counts[true, predicted])
            for true, predicted in error_pairs[:_MAX_TOP_ERRORS]
        ],
    )


def _compute_class_metrics(
    predictions: Indices, targets: Indices, labels: Sequence[str], trained_class_count: int
) -> list[ClassMetrics]:
    """Compute the metrics of each class that occurs, ordered by false negatives, then by false positives."""
    true_positives, predicted_counts, support = count_by_class(predictions, targets)
    order = np.lexsort((true_positives - predicted_counts, true_positives - support))
    return [
        ClassMetrics(
            label=labels[index],
            image_count=int(support[index]),
            recall=float(true_positives[index] / support[index]) if support[index] else None,
            precision=(
                float(true_positives[index] / predicted_counts[index]) if predicted_counts[index] else None
            ),
            in_training=index < trained_class_count,
        )
        for index in order.tolist()
        if predicted_counts[index] or support[index]
    ]


def _build_reliability_chart(uncalibrated: Floats, calibrated: Floats, is_correct: Mask) -> Chart:
    series = [Series("guide", [(0, 0, ""), (1, 1, "")], line=True)]
    for style, confidences in (("train", uncalibrated), ("val", calibrated)):
        mean_confidences, accuracies, row_counts = compute_reliability_curve(confidences, is_correct)
        markers = [
            (x, y, f"{row_count:,} images: {format_percent(x)} sure, {format_percent(y)} right")
            for x, y, row_count in zip(mean_confidences, accuracies, row_counts, strict=True)
        ]
        radii = (2 + 7 * np.sqrt(row_counts / len(is_correct))).round(1).tolist()
        series.append(Series(style, markers, radii=radii))
    return Chart(
        "Accuracy by confidence", "confidence", build_percent_axis([0, 1]), build_percent_axis([0, 1]), series
    )


def _build_coverage_chart(confidences: Floats, is_correct: Mask) -> Chart:
    coverages, accuracies = compute_coverage_curve(confidences, is_correct)
    grid = np.linspace(0.05, 1, _MAX_CURVE_POINTS)
    indices = np.unique(np.searchsorted(coverages, grid).clip(max=len(coverages) - 1))
    # A single point draws no line, so it gets a tooltip, which gives it a marker.
    vertices = [
        (x, y, format_percent(y) if len(indices) == 1 else "")
        for x, y in zip(coverages[indices].tolist(), accuracies[indices].tolist(), strict=True)
    ]
    return Chart(
        "Accuracy by coverage",
        "share answered, surest first",
        build_percent_axis([0, 1]),
        build_percent_axis([float(accuracies[indices].min()), 1]),
        [Series("val", vertices, line=True)],
    )
