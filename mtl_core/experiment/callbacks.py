"""Users' callbacks, for one trial or training run."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from mtl_core.extensions.errors import ExtensionError
from mtl_core.extensions.extension import Extension
from mtl_core.extensions.protocols import TrainingEvent
from mtl_core.training.trainer import Trainer

_METHOD_NAMES = ("on_train_start", "on_epoch_end", "on_train_end")
_METRIC_KEY_PATTERN = re.compile(r"\w[\w.-]{0,99}(/\w[\w. -]{0,99})?")

_callback_lock = threading.RLock()  # Trials in threads may share an instance, or a file.


def create_callback(extension: Extension) -> dict[str, Any]:
    """Return a callback's handlers, by method name."""
    callback = extension.create()
    if handlers := {name: getattr(callback, name) for name in _METHOD_NAMES if hasattr(callback, name)}:
        return handlers
    if not callable(callback):
        raise ExtensionError(f"{extension} is no function, and has none of {', '.join(_METHOD_NAMES)}.")
    return {"on_epoch_end": callback}


class CallbackRunner:
    """Calls the callbacks of the trial at `index` in `trainer`. Each trial instantiates a class anew."""

    def __init__(
        self,
        extensions: Sequence[Extension],
        trainer: Trainer,
        index: int,
        run_id: str,
        trial: int | None = None,
    ) -> None:
        self._callbacks = [(item, create_callback(item)) for item in extensions if item.is_available]
        self._trainer, self._index, self._run_id, self._trial = trainer, index, run_id, trial

    def notify(self, method_name: str) -> None:
        """Call one method of each callback. The metrics that `on_epoch_end` returns join the epoch's."""
        history = self._trainer.states[self._index].history
        for extension, handlers in self._callbacks:
            if method_name not in handlers:
                continue
            learner = self._trainer.learners[self._index]
            event = TrainingEvent(
                run_id=self._run_id,
                trial=self._trial,
                epoch=len(history),
                epoch_count=learner.config.epochs,
                metrics=dict(history[-1]) if history else {},
                network=learner.network,
            )
            with _callback_lock, extension.translate_errors():
                metrics = handlers[method_name](event)
                if method_name == "on_epoch_end" and metrics is not None:
                    history[-1] |= _validate_metrics(extension, metrics, history[-1])


def _validate_metrics(extension: Extension, metrics: object, logged: Mapping[str, float]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise ExtensionError(
            f"{extension} returned {type(metrics).__name__}; expected None or a dict of metrics."
        )
    for key in metrics:
        if key in logged or not _METRIC_KEY_PATTERN.fullmatch(key):
            raise ExtensionError(
                f"{extension} returned the metric {key!r}, which is taken or invalid. Rename it."
            )
    return {key: float(value) for key, value in metrics.items()}
