"""The interface of a task type. Its postprocessing ships with each model, so that part is in `inference`.

Every command imports every task type, so a type imports torch, onnx and SciPy's subpackages only on use.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from mtl_core.inference.task import Calibration, Floats, Indices, Mask, Task
from mtl_core.runtime.formatting import format_count
from mtl_core.tasks.probe import ProbeHead

if TYPE_CHECKING:
    from torch import Tensor

MIN_OUT_OF_GROUP_EXAMPLES = 3  # A label is reported as an issue only if other groups have this many of it.
PROBE_LOGIT_SCALE = 8  # Brings the kernel ridge probe's scores into the range that calibration can fit.


@dataclass(frozen=True)
class Targets:
    """The ground truth of one task."""

    values: NDArray[Any]  # (rows, ...), in the task type's representation; a placeholder in unlabeled rows
    is_labeled: Mask  # (rows,)
    labels: tuple[str, ...]  # the task's labels, followed by those that don't occur in training

    def __getitem__(self, rows: Indices) -> Self:
        return replace(self, values=self.values[rows], is_labeled=self.is_labeled[rows])


@dataclass(frozen=True)
class LabeledOutputs:
    """The outputs and the targets of one task, restricted to its labeled rows."""

    task: Task
    task_type: TaskType
    rows: Indices  # indices into the rows that the model was run on
    outputs: Floats  # (rows, width)
    targets: Targets
    calibration: Calibration


@dataclass(frozen=True, kw_only=True)
class TaskScores(ABC):
    """The reported metrics of one task. The fields are public, as are those of the subclasses."""

    images: int  # with a label for this task
    groups: int  # the number of independent groups among those images
    no_interval_reason: str | None = None  # why an interval is None

    def _format_image_count(self) -> str:
        suffix = f" in {format_count(self.groups, 'group')}" if self.groups < self.images else ""
        return f"{self.images:,}{suffix}"

    @abstractmethod
    def format_cells(self) -> dict[str, str]:
        """Return the cells of the task's row in a score table, by heading. The headline metric is first."""

    @abstractmethod
    def to_metrics(self) -> dict[str, float]:
        """Return the metrics to log to MLflow."""


type Scores = dict[str, TaskScores]  # by task name


def format_interval(interval: tuple[float, float] | None, format_bound: Callable[[float], str]) -> str:
    """Format an interval for a score table. None gives a dash."""
    return " to ".join(map(format_bound, interval)) if interval else "–"


@dataclass(frozen=True, kw_only=True)
class LabelIssue:
    """A label that is probably wrong."""

    row: int
    observed_label: str
    predicted_label: str
    suggested_cell: str  # the row's canonical cell, corrected
    confidence: float  # the posterior probability that the observed label is wrong


class LabelIssueDetector(ABC):
    """Finds the label issues of one task for `mtl check`. Row indices count labeled rows only."""

    @abstractmethod
    def find_issues(self, rows: Indices, scores: Floats) -> Iterator[LabelIssue]:
        """Yield the issues in one batch of `rows`, from the probe's (rows, width) held-out `scores`.

        The first batch is a random sample, and large enough to calibrate on.
        """


class Evidence(ABC):
    """Measures how strongly outputs support a prediction, for saliency maps.

    `reference` is the (width,) output whose prediction is being explained.
    """

    @abstractmethod
    def compute_support(
        self, task: Task, calibration: Calibration, reference: Floats, outputs: Floats
    ) -> Floats:
        """Compute the support of each row of `outputs`, on a scale that doesn't saturate."""

    @abstractmethod
    def compute_direction(self, task: Task, calibration: Calibration, reference: Floats) -> Floats:
        """Compute the (width,) direction in output space in which the support changes fastest."""


class OnnxExporter(ABC):
    """Defines a task's outputs in `mtl export`, and how a caller decodes them."""

    output_description: ClassVar[str]  # for the export's README
    # Python for the README: sets `answer` from `task` and one image's `values`.
    decoding_snippet: ClassVar[str]
    # JavaScript for the web page: returns text from `task`, `values` and the task's `otherOutputs`.
    javascript_snippet: ClassVar[str]

    @abstractmethod
    def compute_outputs(self, task: Task, outputs: Floats, calibration: Calibration) -> dict[str, Floats]:
        """Compute the (rows, width) results, keyed by the suffixes of the pyfunc's columns.

        `exporters/tracing.py` converts this NumPy code, and the postprocessing that it calls, to ONNX nodes.
        """

    @abstractmethod
    def get_metadata(self, task: Task, calibration: Calibration) -> dict[str, Any]:
        """Return the JSON metadata that a caller needs to decode those results."""


class TaskType(ABC):
    """Everything that differs between types of task. A cell is text, and an empty cell is a missing label."""

    name: ClassVar[str]  # stored in models and runs, and written as `--tasks column:NAME`
    label_noun: ClassVar[str]  # what `count_labels` counts, for messages
    headline_metric: ClassVar[
        tuple[str, str]
    ]  # the key and display name of the epoch metric that charts show
    evidence: ClassVar[Evidence]
    onnx_exporter: ClassVar[OnnxExporter]
    probe_head: ClassVar[ProbeHead]
    # Hierarchies, the `score` setting and the shrinkage of ensemble weights apply only to single-label tasks.
    is_single_label: ClassVar[bool] = False
    requires_full_image: ClassVar[bool] = True  # whether cropping can change the target
    # Candidate factors for a network's outputs, applied before they are ranked by loss or ensembled.
    inverse_temperatures: ClassVar[tuple[float, ...]] = (1.0,)

    # Cells

    def normalize_cells(self, task_name: str, raw_cells: Sequence[str]) -> list[str]:
        """Return a declared column's cells in canonical form, for a type that `data.readers` can't parse."""
        return list(raw_cells)

    def parse_labels(self, cell: str) -> tuple[str, ...]:
        """Return the labels that `cell` names. A model predicts only labels that occur in training."""
        return ()

    def rename_labels(self, cell: str, mapping: Mapping[str, str]) -> str:
        """Return `cell` with the labels that are keys of `mapping` replaced by their values."""
        return cell

    def format_cell(self, cell: str) -> str:
        """Format a non-empty cell for display."""
        return cell

    def parse_cell(self, cell: str) -> Any:
        """Convert a non-empty cell to the type of the model's prediction column."""
        return cell

    def count_labels(self, cells: Sequence[str]) -> dict[str, int]:
        """Count the cells with each label, most frequent first."""
        return dict(Counter(label for cell in cells for label in self.parse_labels(cell)).most_common())

    @abstractmethod
    def create_task(self, task_name: str, cells: Sequence[str]) -> Task:
        """Create a task from its training cells, which must hold at least two distinct values."""

    @abstractmethod
    def build_targets(self, task: Task, cells: Sequence[str]) -> Targets:
        """Convert cells to targets."""

    @abstractmethod
    def assign_strata(self, cells: Sequence[str]) -> list[tuple[str, ...]]:
        """Return the strata of each row. Every split receives its proportion of each stratum."""

    def is_imbalanced(self, targets: Targets) -> bool:
        """Return whether one class is so frequent that only a balanced score can rank models."""
        return False

    # Training

    def get_trainable_mask(self, task: Task, targets: Targets) -> Mask:
        """Return the mask of the rows for which the loss is defined."""
        return targets.is_labeled

    def encode_targets(self, task: Task, values: NDArray[Any]) -> NDArray[Any]:
        """Convert `Targets.values` to the form that `compute_loss` takes."""
        return values

    @abstractmethod
    def compute_loss(self, task: Task, outputs: Tensor, values: Tensor, label_smoothing: float) -> Tensor:
        """Compute the (B, branches) loss of (B, width, branches) `outputs` and (B, ...) encoded `values`."""

    def compute_balancing_weights(self, values: NDArray[Any]) -> Floats:
        """Compute (rows,) weights with mean 1, under which rare labels count as much as frequent ones."""
        return np.ones(len(values))

    @abstractmethod
    def fit_calibration(self, labeled: LabeledOutputs) -> Calibration:
        """Fit the calibration on held-out rows."""

    # Scoring

    @abstractmethod
    def compute_row_scores(self, labeled: LabeledOutputs) -> Floats:
        """Score each row for paired comparisons: 1 if correct, and 0 or less if uninformative."""

    @abstractmethod
    def compute_epoch_metrics(self, labeled: LabeledOutputs) -> dict[str, float]:
        """Compute the metrics of an epoch. `loss` is unweighted and unsmoothed, so any two runs compare."""

    @abstractmethod
    def compute_selection_score(self, labeled: LabeledOutputs, metric: str) -> float:
        """Compute the score that ranks epochs and trials, higher first. `metric` is the `score` setting."""

    @abstractmethod
    def compute_baseline_score(self, labeled: LabeledOutputs, metric: str) -> float:
        """Compute the selection score of the best predictor that ignores the image."""

    @abstractmethod
    def compute_scores(self, labeled: LabeledOutputs, groups: Indices) -> TaskScores:
        """Compute the reported metrics and their intervals. Rows with equal `groups` aren't independent."""

    # Reporting

    @abstractmethod
    def build_report_details(self, labeled: LabeledOutputs, parents: Sequence[int]) -> object:
        """Build the data for this type's report template.

        `parents` holds the parent of each label in a hierarchy, and is otherwise empty.
        """

    @abstractmethod
    def format_predictions(
        self, task: Task, outputs: Floats, calibration: Calibration
    ) -> list[tuple[str, str]]:
        """Format the prediction of each row, and its confidence or interval."""

    @abstractmethod
    def compute_error_severity(self, labeled: LabeledOutputs) -> Floats:
        """Return 0 for each row that counts as correct, and up to 1 for the most confident errors."""

    @abstractmethod
    def create_issue_detector(self, task: Task, targets: Targets, groups: Indices) -> LabelIssueDetector:
        """Create a label issue detector. Every row of `targets` must be labeled."""
