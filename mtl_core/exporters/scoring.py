"""Calibration and scoring of a model's logits on the validation and test splits."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.ensemble.model import FittedModel
from mtl_core.experiment.context import ExperimentContext
from mtl_core.exporters.fusion import fuse_model
from mtl_core.fusion.comparison import SourceScores
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel
from mtl_core.inference.selective_prediction import RiskCoverageCurve
from mtl_core.inference.task import Floats, Mask
from mtl_core.tasks import LabeledOutputs, Scores
from mtl_core.tasks.risk_coverage import fit_task_risk_coverage_curve
from mtl_core.tasks.scoring import (
    Importance,
    SplitScores,
    align_outputs,
    calibrate_decoder,
    compute_mean_row_score,
    score_tasks,
)


@dataclass(frozen=True)
class ScoredModel:
    decoder: Decoder  # calibrated
    logits: dict[str, Floats]  # by split
    graded: dict[str, list[LabeledOutputs]]  # by split, then by task
    scores: SplitScores
    fusion: FusionModel | None = None  # of a model with items or inputs; `logits` are its outputs
    sources: dict[str, SourceScores] = field(default_factory=dict)

    @classmethod
    def from_logits(cls, dataset: Dataset, decoder: Decoder, val_logits: Floats, test_logits: Floats) -> Self:
        """Calibrate `decoder` on the validation split, and score both splits. The test split may be empty."""
        targets = {
            split: dataset.get_scored_targets(dataset.get_split_rows(split)) for split in ("val", "test")
        }
        decoder = calibrate_decoder(decoder, val_logits, targets["val"])
        logits = {"val": val_logits, "test": test_logits} if len(test_logits) else {"val": val_logits}
        graded = {split: align_outputs(decoder, logits[split], targets[split]) for split in logits}
        scores = {
            split: score_tasks(graded[split], dataset.groups[dataset.get_split_rows(split)])
            for split in logits
        }
        return cls(decoder, logits, graded, SplitScores(val=scores["val"], test=scores.get("test")))

    @property
    def reported_split(self) -> str:
        return "test" if self.scores.test else "val"

    def compute_mean_score(self, importance: Importance) -> float:
        """Return the mean over the tasks, on the reported split."""
        return compute_mean_row_score(self.graded[self.reported_split], importance)

    def score_unrelated_rows(self, dataset: Dataset) -> Scores | None:
        """Score the reported rows that have no subject or frame in training. Return None if all qualify."""
        rows = dataset.get_split_rows(self.reported_split)
        if (is_unrelated := ~np.isin(rows, dataset.train_related_rows)).all():
            return None
        rows, logits = rows[is_unrelated], self.logits[self.reported_split][is_unrelated]
        graded = align_outputs(self.decoder, logits, dataset.get_scored_targets(rows))
        return score_tasks(graded, dataset.groups[rows])

    def fit_risk_coverage_curves(self, dataset: Dataset, is_ood: Mask) -> dict[str, RiskCoverageCurve]:
        """Return each task's curve for selective prediction. No reported score depends on it.

        It is fitted on the test rows, which selected nothing, or on the validation rows if a task has none.
        """
        is_excluded = is_ood.copy()  # An out-of-distribution image is marked for review anyway.
        is_excluded[list(dataset.train_related_rows)] = True
        curves: dict[str, RiskCoverageCurve] = {}
        for split in ("test", "val"):
            rows = dataset.get_split_rows(split)
            for graded in self.graded.get(split, []):
                if graded.task.name not in curves:
                    is_usable = ~dataset.items.expand_mask(graded.task.name, is_excluded)
                    curves[graded.task.name] = fit_task_risk_coverage_curve(
                        graded, dataset.groups[rows], is_usable[rows], split == "val"
                    )
        return curves


def score_in_pytorch(context: ExperimentContext, model: FittedModel) -> ScoredModel:
    """Score a model that is only a point of comparison, and so is not exported."""
    if (val_logits := model.held_out_logits) is None:
        val_logits = model.compute_logits(context, model.val_rows)
    test_logits = model.compute_logits(context, context.plan.dataset.get_split_rows("test"))
    return score_network_logits(context, model, val_logits, test_logits)


def score_network_logits(
    context: ExperimentContext, model: FittedModel, val_logits: Floats, test_logits: Floats
) -> ScoredModel:
    """Score held-out logits. With items or inputs, first fit the fusion stage to them, and apply it."""
    dataset = context.plan.scored_dataset
    if not dataset.items:
        return ScoredModel.from_logits(dataset, model.decoder, val_logits, test_logits)
    fused = fuse_model(context, model, val_logits, test_logits)
    scored = ScoredModel.from_logits(dataset, model.decoder, fused.val_logits, fused.test_logits)
    return replace(scored, fusion=fused.model, sources=fused.sources)
