"""The inputs of a report. The section of an omitted field is omitted from the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property

from mtl_core.attribution.saliency import SaliencySource
from mtl_core.data.dataset import Dataset
from mtl_core.fusion.comparison import SourceScores
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats
from mtl_core.statistics.effects import EffectAnalysis, TrialMeasurements, estimate_effects
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import LabeledOutputs, Scores
from mtl_core.tasks.scoring import align_outputs

type MetricHistory = Sequence[Mapping[str, float]]  # the metrics of each epoch, starting at epoch 1


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    number: int
    state: str  # "complete", "pruned" or "failed"
    params: Mapping[str, object]  # "lr", "weight.<task>" and any other searched setting
    score: float | None = None  # on the validation split, at the best epoch
    task_scores: Mapping[str, float] = field(default_factory=dict)  # primary validation metric, by task
    epoch_count: int = 0  # completed before the trial ended
    rank: int = 0  # 1 for the study's best trial; 0 if unranked
    is_pareto_optimal: bool = False  # marked only if each task's score was an objective

    @property
    def is_complete(self) -> bool:
        return self.state == "complete"

    def format_state(self) -> str:
        return (
            f"pruned after epoch {self.epoch_count}"
            if self.state == "pruned" and self.epoch_count
            else self.state
        )


@dataclass(frozen=True, kw_only=True)
class BlendMember:
    trial: int
    run_id: str
    tail_start: int | None
    shares: dict[str, float]  # by task: what its logits are multiplied by
    tails: int  # how many were trained from its settings in the refit


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One step from trial 0 to the model, on the test split."""

    name: str
    step: str  # what led to it: "baseline", "search", "ensemble" or "refit"
    score: float  # the mean over the tasks
    task_scores: dict[str, float]  # the terms of that mean
    gain: Gain | None  # over trial 0
    step_gain: Gain | None  # over the previous stage; None if it has the same model


@dataclass(frozen=True, kw_only=True)
class StudySummary:
    trials: Sequence[TrialSummary]
    best_trial_number: int
    objective_name: str = (
        "accuracy"  # the metric that ranked the trials; "score" for a mean of different metrics
    )
    gain_metric: str = "accuracy"  # "accuracy" if every task is multiclass, else "score"
    baseline: Scores | None = None  # of trial 0, on the test split
    gain: Gain | None = None  # of the final model over trial 0, on the test split
    stages: Sequence[Stage] = ()
    members: Sequence[BlendMember] = ()  # empty unless the final model is an ensemble
    is_sampled: bool = False  # whether the trials trained on a sample, so that the last stage only adds rows
    measurements: TrialMeasurements | None = None  # of the trials that ran to their end

    @cached_property
    def effects(self) -> EffectAnalysis:
        return estimate_effects(self.measurements) if self.measurements else EffectAnalysis()

    @property
    def is_ensemble(self) -> bool:
        return bool(self.members)

    @property
    def is_objective_mixed(self) -> bool:
        """Whether the objective averages different metrics."""
        return self.objective_name == "score"


@dataclass(frozen=True, kw_only=True)
class Report:
    title: str
    dataset: Dataset
    decoder: Decoder  # calibrated
    # By split (a single one, or "val" and "test"), in the order of `dataset.rows(split)`.
    logits: Mapping[str, Floats]
    without_relatives: Scores | None = None  # on the rows with no related image in the training split
    sources: Mapping[str, SourceScores] = field(default_factory=dict)  # of a model with items or inputs
    metric_table: Sequence[Sequence[str]] = ()  # of the user's own metrics, on the reported split
    notes: Sequence[str] = ()  # shown before `dataset.notes`
    synthetic: bool = False
    study: StudySummary | None = None
    params: Mapping[str, object] = field(default_factory=dict)  # A study's best trial overrides these.
    history: MetricHistory = ()
    best_epoch: int = 0
    include_gallery: bool = True  # If false, the report has no images and no file names.
    saliency_source: SaliencySource | None = None  # for the mispredictions in the gallery
    objective_metrics: Mapping[str, str] = field(default_factory=dict)  # the `score` setting, by task
    importance: Mapping[str, float] = field(default_factory=dict)  # by task; defaults to 1
    run_id: str = ""
    model_uri: str = ""
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def split(self) -> str:
        """The split that the report analyzes: the test split if it has any target."""
        return next(iter(self.outputs_by_split), "val")

    @cached_property
    def outputs_by_split(self) -> dict[str, list[LabeledOutputs]]:
        """Each task's outputs and targets, for the splits that have any target, test first."""
        outputs_by_split = {
            split: align_outputs(
                self.decoder,
                self.logits[split],
                self.dataset.get_scored_targets(self.dataset.get_split_rows(split)),
            )
            for split in ("test", "val", "train")
            if split in self.logits
        }
        return {split: outputs for split, outputs in outputs_by_split.items() if outputs}
