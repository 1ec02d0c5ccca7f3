"""An estimate of a long training time, from the first steps."""

import math
import time

from mtl_core.runtime import progress
from mtl_core.runtime.formatting import format_duration
from mtl_core.settings.resolved import TrainingConfig
from mtl_core.training.data import TrainingData

_MEASUREMENT_SECONDS, _MIN_REPORTED_SECONDS = 3, 120
_VALIDATION_COST = 1 / 3  # of a training row's, since there is no backward pass


class DurationForecast:
    """Logs the expected duration once, if it exceeds two minutes."""

    def __init__(self, data: TrainingData, config: TrainingConfig, trials_per_worker: int = 1) -> None:
        row_count = sum(len(fold.train) for fold in data.split_folds())
        validation_factor = 1 + _VALIDATION_COST * len(data.val) / row_count
        self._step_count = config.epochs * math.ceil(row_count / config.batch_size) * validation_factor
        self._epochs, self._trials_per_worker = config.epochs, trials_per_worker
        self._step_times: list[float] = []
        self._is_complete = False

    def record_step(self) -> None:
        """Record the end of a step. The first one includes loading, so it only starts the clock."""
        if self._is_complete:
            return
        self._step_times.append(time.monotonic())
        if (elapsed := self._step_times[-1] - self._step_times[0]) >= _MEASUREMENT_SECONDS:
            self._is_complete = True
            self._log_forecast(elapsed / (len(self._step_times) - 1) * self._step_count)

    def _log_forecast(self, trial_seconds: float) -> None:
        total_seconds = trial_seconds * self._trials_per_worker
        if total_seconds <= _MIN_REPORTED_SECONDS:
            return
        if self._trials_per_worker == 1:
            progress.log_info(f"{self._epochs} epochs will take about {format_duration(trial_seconds)}.")
        else:
            progress.log_info(
                f"A trial takes about {format_duration(trial_seconds)}, so the search takes up to "
                f"{format_duration(total_seconds)}, less what pruning saves. "
                "--trials, --timeout and --sample shorten that."
            )
