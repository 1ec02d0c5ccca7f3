"""Regression: one number per image. A cell is the `repr` of a float, and a target is in the user's units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, override

import numpy as np

from mtl_core.inference.postprocessing.regression import (
    TargetTransform,
    compute_prediction_intervals,
    compute_predictions,
)
from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task
from mtl_core.runtime.formatting import format_percent, format_significant_digits
from mtl_core.tasks.base import LabeledOutputs, Targets, TaskScores, TaskType, format_interval
from mtl_core.tasks.regression.calibration import fit_prediction_intervals
from mtl_core.tasks.regression.details import (
    RegressionDetails,
    assign_quantile_bins,
    build_regression_details,
    split_into_ranges,
)
from mtl_core.tasks.regression.evidence import RegressionEvidence
from mtl_core.tasks.regression.intervals import compute_mae_interval, compute_r2, compute_r2_interval
from mtl_core.tasks.regression.label_issues import RegressionIssueDetector
from mtl_core.tasks.regression.onnx_export import RegressionExporter
from mtl_core.tasks.regression.probe import RegressionProbeHead
from mtl_core.tasks.regression.target_transform import fit_target_transform

if TYPE_CHECKING:
    from torch import Tensor

# A more extreme target has the same Huber gradient, and its loss would dominate those of the other rows.
_MAX_STANDARDIZED_TARGET = 30.0
_ERROR_CAP_FACTOR = 5  # times the 90th percentile of the absolute deviations from the median
_MAX_STRATA = 10
_ROWS_PER_STRATUM = 20
_NO_INTERVAL_REASON = (
    "MAE and R² have no intervals. So few images or groups may lack the outliers that decide both."
)
_NO_R2_INTERVAL_REASON = (
    "R² has no interval. One extreme value could outweigh the variance of all these images. Use the MAE."
)


@dataclass(frozen=True, kw_only=True)
class RegressionScores(TaskScores):
    mae: float
    mae_interval: tuple[float, float] | None  # 95%, like `r2_interval`
    r2: float
    r2_interval: tuple[float, float] | None
    median_mae: float  # the baseline MAE, of always predicting the median of these rows
    coverage: float  # the fraction of targets inside their 90% prediction intervals
    interval_width: float  # the median width of those intervals

    @override
    def format_cells(self) -> dict[str, str]:
        return {
            "mean error": format_significant_digits(self.mae),
            "95% interval": format_interval(self.mae_interval, format_significant_digits),
            "guessing the median": format_significant_digits(self.median_mae),
            "R²": f"{self.r2:.2f}",
            "its interval": format_interval(self.r2_interval, "{:.2f}".format),
            "in 90% range": format_percent(self.coverage),
            "median width": format_significant_digits(self.interval_width),
            "images": self._format_image_count(),
        }

    @override
    def to_metrics(self) -> dict[str, float]:
        return {
            "mae": self.mae,
            "r2": self.r2,
            "coverage": self.coverage,
            "interval_width": self.interval_width,
        }


class Regression(TaskType):
    """Trained with the Huber loss on standardized targets, with split conformal prediction intervals."""

    name = "number"
    label_noun = "range"
    headline_metric = "skill", "skill"
    evidence = RegressionEvidence()
    onnx_exporter = RegressionExporter()
    probe_head = RegressionProbeHead()
    inverse_temperatures = tuple(2 ** (step / 4) for step in range(-8, 3))

    @override
    def format_cell(self, cell: str) -> str:
        return format_significant_digits(float(cell), 12)

    @override
    def parse_cell(self, cell: str) -> float:
        return float(cell)

    @override
    def count_labels(self, cells: Sequence[str]) -> dict[str, int]:
        """Count the values in each quantile range, in ascending order of the ranges."""
        return {name: int(mask.sum()) for name, mask in split_into_ranges(_parse_values(cells)).items()}

    @override
    def create_task(self, task_name: str, cells: Sequence[str]) -> Task:
        return Task(task_name, (), self.name, tuple(fit_target_transform(_parse_values(cells))))

    @override
    def build_targets(self, task: Task, cells: Sequence[str]) -> Targets:
        values = np.array([float(cell) if cell else 0.0 for cell in cells])
        return Targets(values, np.array([cell != "" for cell in cells], bool), ())

    @override
    def assign_strata(self, cells: Sequence[str]) -> list[tuple[str, ...]]:
        values = _parse_values(cells)
        bins = iter(assign_quantile_bins(values, min(len(values) // _ROWS_PER_STRATUM + 1, _MAX_STRATA)))
        return [(str(next(bins)),) if cell else () for cell in cells]

    @override
    def encode_targets(self, task: Task, values: Floats) -> Floats:
        standardized = TargetTransform(*task.constants).apply(values)
        return standardized.clip(-_MAX_STANDARDIZED_TARGET, _MAX_STANDARDIZED_TARGET).astype(np.float32)

    @override
    def compute_loss(self, task: Task, outputs: Tensor, values: Tensor, label_smoothing: float) -> Tensor:
        from torch.nn.functional import huber_loss

        predictions = outputs[:, 0]
        return huber_loss(predictions, values[:, None].expand_as(predictions), reduction="none")

    @override
    def fit_calibration(self, labeled: LabeledOutputs) -> Calibration:
        predictions = TargetTransform(*labeled.task.constants).apply(_predict_values(labeled))
        return fit_prediction_intervals(predictions, _compute_standardized_errors(labeled))

    @override
    def compute_row_scores(self, labeled: LabeledOutputs) -> Floats:
        return _compute_skill_scores(_predict_values(labeled), labeled.targets.values)

    @override
    def compute_epoch_metrics(self, labeled: LabeledOutputs) -> dict[str, float]:
        targets = labeled.targets.values
        return {
            "loss": float(np.abs(labeled.outputs[:, 0] - self.encode_targets(labeled.task, targets)).mean()),
            "mae": float(np.abs(_predict_values(labeled) - targets).mean()),
            "skill": self.compute_selection_score(labeled, "skill"),
        }

    @override
    def compute_selection_score(self, labeled: LabeledOutputs, metric: str) -> float:
        return float(self.compute_row_scores(labeled).mean())

    @override
    def compute_baseline_score(self, labeled: LabeledOutputs, metric: str) -> float:
        targets = labeled.targets.values
        return float(_compute_skill_scores(np.median(targets, keepdims=True), targets).mean())

    @override
    def compute_scores(self, labeled: LabeledOutputs, groups: Indices) -> RegressionScores:
        predictions, targets = _predict_values(labeled), labeled.targets.values
        transform = TargetTransform(*labeled.task.constants)
        mae_interval = compute_mae_interval(predictions, targets, groups, transform)
        r2_interval = compute_r2_interval(predictions, targets, groups, transform)
        low, high = compute_prediction_intervals(labeled.task, predictions, labeled.calibration)
        return RegressionScores(
            mae=float(np.abs(predictions - targets).mean()),
            mae_interval=mae_interval,
            r2=compute_r2(predictions, targets),
            r2_interval=r2_interval,
            median_mae=float(np.abs(targets - np.median(targets)).mean()),
            coverage=float(_is_covered(labeled).mean()),
            interval_width=float(np.median(high - low)),
            images=len(targets),
            groups=len(np.unique(groups)),
            no_interval_reason=(None if r2_interval else _NO_R2_INTERVAL_REASON)
            if mae_interval
            else _NO_INTERVAL_REASON,
        )

    @override
    def build_report_details(self, labeled: LabeledOutputs, parents: Sequence[int]) -> RegressionDetails:
        return build_regression_details(
            _predict_values(labeled), labeled.targets.values, _is_covered(labeled)
        )

    @override
    def format_predictions(
        self, task: Task, outputs: Floats, calibration: Calibration
    ) -> list[tuple[str, str]]:
        predictions = compute_predictions(task, outputs)
        return [
            (
                format_significant_digits(prediction),
                f"{format_significant_digits(low)} to {format_significant_digits(high)}",
            )
            for prediction, low, high in zip(
                predictions, *compute_prediction_intervals(task, predictions, calibration), strict=True
            )
        ]

    @override
    def compute_error_severity(self, labeled: LabeledOutputs) -> Floats:
        """Return 0 where the prediction interval covers the target, and otherwise grow with the error."""
        errors = _compute_standardized_errors(labeled)
        return np.where(_is_covered(labeled), 0, (errors + 1e-9) / (errors + np.median(errors) + 1e-9))

    @override
    def create_issue_detector(self, task: Task, targets: Targets, groups: Indices) -> RegressionIssueDetector:
        return RegressionIssueDetector(task, targets)


def _parse_values(cells: Sequence[str]) -> Floats:
    return np.array([float(cell) for cell in cells if cell])


def _predict_values(labeled: LabeledOutputs) -> Floats:
    return compute_predictions(labeled.task, labeled.outputs)


def _is_covered(labeled: LabeledOutputs) -> Mask:
    low, high = compute_prediction_intervals(labeled.task, _predict_values(labeled), labeled.calibration)
    return np.asarray((low <= labeled.targets.values) & (labeled.targets.values <= high))


def _compute_standardized_errors(labeled: LabeledOutputs) -> Floats:
    scale = TargetTransform(*labeled.task.constants)
    residuals = scale.apply(_predict_values(labeled)) - scale.apply(labeled.targets.values)
    return np.asarray(np.abs(residuals))


def _compute_skill_scores(predictions: Floats, targets: Floats) -> Floats:
    """Compute unitless row scores whose mean is the skill score, 1 - MAE / (MAE of predicting the median).

    Both errors are capped, or a single outlier would put every model near 0. The cap depends only on the
    targets, so that models with different target scales are comparable.
    """
    baseline_errors = np.abs(targets - np.median(targets))
    cap = _ERROR_CAP_FACTOR * np.quantile(baseline_errors, 0.9) or np.inf
    baseline_mae = np.minimum(baseline_errors, cap).mean() or abs(targets[0]) or 1.0
    return np.asarray(1 - np.minimum(np.abs(predictions - targets), cap) / baseline_mae)
