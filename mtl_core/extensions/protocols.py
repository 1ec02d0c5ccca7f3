"""The interfaces of users' code. Samplers and pruners implement Optuna's `BaseSampler` and `BasePruner`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

type Tensor = Any  # a `torch.Tensor`; commands that don't train import this module, but not torch


class Loss(Protocol):
    def __call__(self, outputs: Tensor, targets: Tensor, /) -> Tensor:
        """Return the mean loss of B labeled rows as a scalar, or else a (B, ...) loss for each row.

        Multiclass: (B, classes) logits and (B,) class indices. Multilabel: (B, labels) logits and (B, labels)
        floats, 0 or 1. Regression: (B,) predictions and (B,) targets, both standardized.
        """
        ...


class Metric(Protocol):
    def __call__(self, y_true: NDArray[Any], y_pred: NDArray[Any], /) -> float:
        """Score one task's labeled rows: class indices, (rows, labels) indicators, or numbers.

        If the second parameter's name contains `score` or `prob`, it receives probabilities.
        """
        ...


class Transform(Protocol):
    def __call__(self, image: Image, /) -> Image | Tensor | NDArray[Any]:
        """Augment an RGB image. A tensor is (3, H, W) and an array (H, W, 3), as uint8 or from 0 to 1."""
        ...


@dataclass(frozen=True, kw_only=True)
class TrainingEvent:
    """The state of one trial or training run, as a callback sees it."""

    run_id: str
    trial: int | None  # the trial's number; None outside a study
    epoch: int  # the number of finished epochs
    epoch_count: int
    metrics: Mapping[str, float]  # of that epoch; empty before the first
    network: Any  # the tail and the heads, as a `torch.nn.Module`. Don't modify it.


class Callback(Protocol):
    """Observes training. Each method is optional, and a plain function stands for `on_epoch_end`."""

    def on_train_start(self, event: TrainingEvent, /) -> None:
        """Handle the start of training, or its resumption."""

    def on_epoch_end(self, event: TrainingEvent, /) -> Mapping[str, float] | None:
        """Return further metrics to log for the epoch, if there are any."""

    def on_train_end(self, event: TrainingEvent, /) -> None:
        """Handle the end of training, whether it completed or was pruned."""
