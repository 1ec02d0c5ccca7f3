"""The results of the commands that train. `--json` prints their fields, and the manual lists them."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from mtl_core.ensemble.builder import Blend
from mtl_core.errors import MtlError, redact_credentials
from mtl_core.evaluation.promotion import Promotion
from mtl_core.exporters.pytorch import load_network
from mtl_core.fusion.comparison import SourceScores
from mtl_core.models.whole_network import WholeNetwork
from mtl_core.reports.ablation import ABLATION_CAPTION, Combination, build_ablation_table
from mtl_core.reports.backbone_selection import BackboneSelection
from mtl_core.reports.custom_metrics import format_metric_lines
from mtl_core.reports.effects import EFFECTS_CAPTION, build_finding_table
from mtl_core.reports.schema import Stage
from mtl_core.reports.slices import format_slice_lines
from mtl_core.reports.sources import format_source_lines
from mtl_core.reports.tables import (
    build_member_table,
    build_stage_table,
    format_group_suffix,
    format_score_tables,
    format_table,
)
from mtl_core.reports.verdict import format_definitions
from mtl_core.runtime.formatting import format_list, format_parameter_value
from mtl_core.runtime.result import UNSET, PythonOnly, Result
from mtl_core.statistics.effects import SettingEffects
from mtl_core.statistics.intervals import Gain
from mtl_core.tasks import Scores
from mtl_core.tasks.custom_metrics import MetricEstimate
from mtl_core.tasks.multiclass import MulticlassScores
from mtl_core.tasks.scoring import SplitScores
from mtl_core.tasks.slices import Slices
from mtl_core.tracking import store
from mtl_core.tracking.ui_links import Links, format_ui_lines
from mtl_core.tuning.history import OptunaStudy, build_trial_table

_MAX_PRINTED_ITEMS = 20


@dataclass(frozen=True, kw_only=True)
class ModelResult(Result):
    """A trained model: where it is, and how it scored."""

    run_id: str
    model_uri: str
    name: str  # the registered model's
    version: int | None  # None with --no-register, and `model_uri` is then the logged model's
    alias: str | None
    promotion: Promotion | None  # None unless it was asked for
    images: dict[str, int]  # by split
    folds: int | None  # With folds, `val` is of out-of-fold predictions for the training rows too.
    val: Scores  # by task
    test: Scores | None  # None without a test split
    without_relatives: Scores | None  # where rows of the last split have a subject or a frame in training
    hierarchy: list[str]  # which tasks determine others
    synthetic: bool  # whether no data was given, so that the demo set was used
    notes: list[str]  # on the data
    caveats: list[str]  # on the scores
    example_image: str  # one that the model can be tried on
    links: Links
    # With items or inputs: "table", "images" and "both", or "one_image" and "images", on the same split.
    sources: dict[str, SourceScores] = field(default_factory=dict)
    required_columns: list[str] = field(default_factory=list)  # of a request, besides the images
    metrics: list[MetricEstimate] = field(default_factory=list)  # the user's own, on each scored split
    slices: Slices | None = None  # with `slice_by`: on the test split, or else on the validation split
    answers: PythonOnly[pd.DataFrame] = UNSET  # a row for each test image, or else each validation image
    out_of_fold: PythonOnly[pd.DataFrame | None] = UNSET  # with `folds`: held-out predictions for every row

    def network(self) -> WholeNetwork:
        """Return the model as a `torch.nn.Module`, as `load_network` does."""
        # The default store depends on the working directory, and another store may use the same name.
        if redact_credentials(store.get_tracking_uri()) != self.links.tracking_uri:
            raise MtlError(
                f"{self.model_uri} is not in the store that is now in use. "
                f"First call mlflow.set_tracking_uri({self.links.tracking_uri!r})."
            )
        return load_network(self.model_uri)

    def format_summary(self) -> list[str]:
        return [*self._format_scores(), *self._format_next_steps()]

    def _format_scores(self, comparisons: Mapping[str, Scores] = {}) -> list[str]:
        image_count = self.images["test" if self.test else "val"]
        split = "test" if self.test else "validation"
        if self.folds and not self.test:
            image_count, split = image_count + self.images["train"], "out-of-fold"
        description = f"synthetic {split}" if self.synthetic else split
        group_suffix = format_group_suffix(self.test or self.val, image_count)
        lines = [
            "",
            f"On {image_count:,} {description} images{group_suffix}:",
            *format_score_tables(self.test or self.val, comparisons),
            *format_metric_lines(self.metrics, "test" if self.test else "val"),
        ]
        if self.without_relatives is not None:
            lines += [
                "On those that have no related image in training:",
                *(format_score_tables(self.without_relatives) or ["  none"]),
            ]
        lines += [*format_source_lines(self.sources), *format_slice_lines(self.slices)]
        if not self.test:
            lines.append("There is no test split: these scores come from the split that selected the model.")
        return lines

    def _format_next_steps(self) -> list[str]:
        lines = [
            *self.caveats,
            "",
            f"{'Registered' if self.version else 'Logged'} {self.model_uri}"
            + (f" as @{self.alias}." if self.alias else "."),
        ]
        if self.promotion:
            lines.append(
                f"{'Promoted' if self.promotion.promoted else 'Not promoted'}: {self.promotion.reason}"
            )
        return [
            *lines,
            "",
            *format_ui_lines(self.links),
            "",
            "Use the model from any directory:",
            "  import mlflow, pathlib",
            f"  mlflow.set_tracking_uri({self.links.tracking_uri!r})",
            f"  model = mlflow.pyfunc.load_model({self.model_uri!r})",
            f"  print(model.predict({self._format_example_request()}).iloc[0])",
        ]

    def _format_example_request(self) -> str:
        image = f"pathlib.Path({self.example_image!r})"
        cells = "".join(f", {name!r}: None" for name in self.required_columns)
        return f"{{'image': [{image}]{cells}}}" if cells else image


@dataclass(frozen=True, kw_only=True)
class TrainResult(ModelResult):
    params: dict[str, Any]  # `lr`, and `weight.<task>` for each task
    best_epoch: int  # counted from 1

    def format_summary(self) -> list[str]:
        headline = f"Epoch {self.best_epoch} is the best."
        if self.folds:
            headline = f"Trained in {self.folds} folds, then on all of their rows."
        return ["", headline, _format_params(self.params), *self._format_scores(), *self._format_next_steps()]


@dataclass(frozen=True, kw_only=True)
class BestTrial:
    number: int
    run_id: str
    params: dict[str, Any]  # `weight.<task>` for each task, and all else that was searched


@dataclass(frozen=True, kw_only=True)
class TuneResult(ModelResult):
    trials: dict[str, int]  # how many there are in each state
    best: BestTrial
    equal_weights: SplitScores | None  # trial 0, if it ran to its end on the same rows as the model
    blend: Blend | None  # None if the model is one trial
    gain: Gain | None  # of the model over trial 0, on the test split
    stages: list[Stage]  # the gain by stage
    effects: list[SettingEffects]  # what each searched setting does on validation data, largest effect first
    combinations: list[Combination]  # with `repeats`: each combination's validation scores over seeds
    pareto_trials: list[int]  # with `objectives="tasks"`: the numbers of the Pareto-optimal trials
    verdict: str  # the gain, in words
    backbone_selection: BackboneSelection | None = None  # with --preset best, or `backbone` in --search
    study: PythonOnly[OptunaStudy] = UNSET  # a copy in memory, with the trials' real settings

    @property
    def trial_table(self) -> pd.DataFrame:
        """A row for each trial, best first: its state, its validation scores, its settings and its run."""
        return build_trial_table(self.study)

    def format_summary(self) -> list[str]:
        states = ", ".join(f"{count} {state}" for state, count in self.trials.items() if count)
        trial_count = sum(self.trials.values())
        lines = [
            *(self.backbone_selection.format_summary() if self.backbone_selection else []),
            "",
            f"Trial {self.best.number} is the best of {trial_count} ({states}), on validation data.",
            _format_params(self.best.params),
            format_definitions(self.best.params, self.blend.members if self.blend else []),
            *self._format_findings(),
        ]
        if self.blend:
            lines += [
                "",
                "The model is an ensemble: a weighted sum of these trials' logits. Their weights, by task:",
                *format_table(build_member_table(self.blend.members)),
            ]
        baseline = self.equal_weights if self.blend or self.best.number else None
        lines += [*self._format_scores({"trial 0": baseline.test or baseline.val} if baseline else {}), ""]
        is_accuracy = all(isinstance(scores, MulticlassScores) for scores in self.val.values())
        if stage_table := build_stage_table(self.stages, include_tasks=not is_accuracy):
            lines += ["Gain by stage, in points, on the same images:", *format_table(stage_table)]
        return [*lines, *textwrap.wrap(self.verdict, 100), *self._format_next_steps()]

    def _format_findings(self) -> list[str]:
        lines = []
        if self.effects:
            lines += [
                "",
                f"Effect of each setting on validation data ({EFFECTS_CAPTION}):",
                *format_table(build_finding_table(self.effects)),
            ]
        if self.combinations:
            table = build_ablation_table(self.combinations)
            lines += [
                "",
                f"Each combination ({ABLATION_CAPTION}):",
                *format_table(table[: _MAX_PRINTED_ITEMS + 1]),
            ]
            if len(self.combinations) > _MAX_PRINTED_ITEMS:
                lines.append(f"  and {len(self.combinations) - _MAX_PRINTED_ITEMS} more, in the report")
        if self.pareto_trials:
            lines += ["", f"Pareto-optimal trials: {format_list(self.pareto_trials, _MAX_PRINTED_ITEMS)}."]
        return lines


def _format_params(params: Mapping[str, object]) -> str:
    return "".join(f"  {key}={format_parameter_value(value)}" for key, value in params.items())
