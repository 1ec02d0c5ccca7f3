"""Regression label issues: probable data entry errors, such as a missing decimal point or a wrong unit."""

from collections.abc import Iterator
from typing import override

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.inference.task import Floats, Indices, Task
from mtl_core.runtime.formatting import format_significant_digits
from mtl_core.tasks.base import LabelIssue, LabelIssueDetector, Targets

_MIN_ROWS = 20  # to estimate the scale of the residuals
_OUTLIER_PRIOR = 0.02  # the expected fraction of wrong values
_DEGREES_OF_FREEDOM = 5
_MIN_RESIDUAL_SCALE = 0.05


class RegressionIssueDetector(LabelIssueDetector):
    """A two-component mixture: a correct value has a Student's t residual, and a wrong value is Cauchy."""

    def __init__(self, task: Task, targets: Targets) -> None:
        self._values = targets.values
        self._scale = TargetTransform(*task.constants)

    @override
    def find_issues(self, rows: Indices, scores: Floats) -> Iterator[LabelIssue]:
        if len(self._values) < _MIN_ROWS:
            return
        standardized = self._scale.apply(self._values[rows]).clip(-1e6, 1e6)
        residuals, predictions = standardized - scores[:, 0], self._scale.invert(scores[:, 0])
        residual_scale = np.quantile(np.abs(residuals), 0.8) / scipy.stats.t.ppf(0.9, _DEGREES_OF_FREEDOM)
        inlier_density = (1 - _OUTLIER_PRIOR) * scipy.stats.t.pdf(
            residuals, _DEGREES_OF_FREEDOM, scale=max(float(residual_scale), _MIN_RESIDUAL_SCALE)
        )
        outlier_density = _OUTLIER_PRIOR * scipy.stats.cauchy.pdf(standardized)
        for index in np.flatnonzero(outlier_density > inlier_density):
            posterior = float(outlier_density[index] / (outlier_density[index] + inlier_density[index]))
            yield LabelIssue(
                row=int(rows[index]),
                observed_label=format_significant_digits(self._values[rows[index]], 12),
                predicted_label=format_significant_digits(predictions[index]),
                suggested_cell=repr(float(f"{predictions[index]:.4g}")),
                confidence=posterior,
            )
