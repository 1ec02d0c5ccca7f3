"""Regression tasks, stored as `number`. The outputs are (rows, 1) standardized values.

`Task.constants` holds the fields of the `TargetTransform`, in order.
"""

from typing import Any, NamedTuple

import numpy as np

from ..task import Calibration, Floats, Task

# The half-width of a standard normal's 90% interval. Without held-out rows, this makes the prediction
# interval as wide as that of the training targets.
DEFAULT_INTERVAL_RADIUS = 1.645


class TargetTransform(NamedTuple):
    """An asinh transform followed by standardization. The field order is stored in models and runs."""

    origin: float
    linear_width: (
        float  # The asinh is linear within this distance of `origin`, and logarithmic beyond. 0 disables it.
    )
    center: float
    spread: float
    minimum: float  # of the training targets
    maximum: float

    def apply(self, values: Floats) -> Floats:
        """Map values in the target's units to the network's scale."""
        shifted = values - self.origin
        compressed = np.arcsinh(shifted / self.linear_width) if self.linear_width else shifted
        return (compressed - self.center) / self.spread

    def invert(self, standardized: Floats) -> Floats:
        """Map values on the network's scale to the target's units, in float64."""
        compressed = standardized.astype(np.float64) * self.spread + self.center
        shifted = np.sinh(compressed.clip(-100, 100)) * self.linear_width if self.linear_width else compressed
        return shifted + self.origin


def get_output_width(task: Task) -> int:
    return 1


def compute_predictions(task: Task, outputs: Floats) -> Floats:
    """Compute the (rows,) predictions, clipped to the range of the training targets."""
    transform = TargetTransform(*task.constants)
    return transform.invert(outputs[:, 0]).clip(transform.minimum, transform.maximum)


def compute_prediction_intervals(
    task: Task, predictions: Floats, calibration: Calibration
) -> tuple[Floats, Floats]:
    """Compute the 90% prediction intervals, clipped at 0 if no training target was negative."""
    transform, radius = TargetTransform(*task.constants), calibration.get("radius", DEFAULT_INTERVAL_RADIUS)
    standardized = transform.apply(predictions)
    if "knots" in calibration:  # The width follows the prediction.
        radius = radius * np.interp(standardized, calibration["knots"], calibration["scales"])
    low, high = transform.invert(standardized - radius), transform.invert(standardized + radius)
    if transform.minimum >= 0:
        low = np.maximum(low, 0)
    return np.minimum(low, predictions), np.maximum(high, predictions)


def build_columns(
    task: Task, outputs: Floats, calibration: Calibration, top_k: int, probabilities: bool
) -> dict[str, Any]:
    """Return the predictions and their intervals. `top_k` and `probabilities` don't apply."""
    predictions = compute_predictions(task, outputs)
    low, high = compute_prediction_intervals(task, predictions, calibration)
    return {"": predictions, "low": low, "high": high}
