"""A study's ensemble: built from its trials, and stored as a child run that names the members."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mtl_core.ensemble.model import FittedModel, Member
from mtl_core.ensemble.selection import MAX_ENSEMBLE_SIZE, allocate_refit_tails, select_ensemble_weights
from mtl_core.experiment import run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.fit import TrainedRun
from mtl_core.experiment.plan import Plan
from mtl_core.experiment.run_logging import ValidationLogits
from mtl_core.reports.schema import BlendMember
from mtl_core.settings.resolved import ResolvedSettings
from mtl_core.tasks.scoring import get_importance_weights
from mtl_core.tracking.command_runs import RUN_TYPE_TAG
from mtl_core.tracking.runs import Run

ENSEMBLE_RUN_TYPE = "blend"

_DESCRIPTION_FILE, _TRIAL_COUNT_TAG, _MEMBERS_TAG = "blend.json", "mtl.blend_of", "mtl.members"


@dataclass(frozen=True, kw_only=True)
class Blend:
    """The ensemble that is a study's model."""

    run_id: str
    members: list[BlendMember]
    trained_again_on: list[str]  # the splits of the refit; empty without one

    def to_dict(self) -> dict[str, Any]:
        members = [
            {
                "trial": member.trial,
                "run_id": member.run_id,
                "tail_start": member.tail_start,
                "shares": member.shares,
                "tails": member.tails,
            }
            for member in self.members
        ]
        return {"run_id": self.run_id, "members": members, "trained_again_on": self.trained_again_on}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        members = [
            BlendMember(
                trial=member["trial"],
                run_id=member["run_id"],
                tail_start=member["tail_start"],
                shares=member["shares"],
                tails=member["tails"],
            )
            for member in values["members"]
        ]
        return cls(run_id=values["run_id"], members=members, trained_again_on=values["trained_again_on"])


@dataclass(frozen=True)
class Ensemble:
    description: Blend  # The order of its members decides the seeds of the refit.
    model: FittedModel  # before the refit


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A complete trial that may become a member."""

    trial_number: int
    rank: int  # among the study's trials; 1 is the best
    run: Run
    settings: ResolvedSettings
    validation_logits: ValidationLogits


def select_members(plan: Plan, candidates: Sequence[Candidate]) -> dict[int, BlendMember]:
    """Return the members, by their index in `candidates`. It reads no store and trains nothing."""
    config, logits = plan.config, [candidate.validation_logits.best_epoch for candidate in candidates]
    targets = plan.scored_dataset.get_split_targets("val")
    weights = select_ensemble_weights(plan.decoder, logits, targets, config.balanced_tasks, config.importance)
    indices = np.flatnonzero(weights.any(axis=1)).tolist()
    total_tail_count = MAX_ENSEMBLE_SIZE if _get_refit_splits(plan) else len(indices)
    tail_counts = allocate_refit_tails(
        weights[indices], total_tail_count, get_importance_weights(plan.dataset.tasks, config.importance)
    )
    return {
        index: BlendMember(
            trial=candidates[index].trial_number,
            run_id=candidates[index].run.id,
            tail_start=candidates[index].settings.config.trunk.tail_start or None,
            shares=dict(zip(config.loss_weights, weights[index].tolist(), strict=True)),
            tails=tail_count,
        )
        for index, tail_count in zip(indices, tail_counts, strict=True)
    }


def find_ensemble(context: ExperimentContext, study_run: Run, trial_count: int) -> Ensemble | None:
    """Return the ensemble that an earlier call stored for the study's first `trial_count` trials."""
    run = _find_run(study_run, trial_count)
    return load_ensemble(context, run) if run and _MEMBERS_TAG in run.tags else None


def build_ensemble(
    context: ExperimentContext, study_run: Run, candidates: Sequence[Candidate], trial_count: int
) -> Ensemble:
    """Select the members among `candidates`, and log the ensemble as a child of the study."""
    plan = context.plan
    members = select_members(plan, candidates)
    run = _find_run(study_run, trial_count) or study_run.start_child(
        f"ensemble of {len(members)} of {trial_count} trials", _build_tags(trial_count)
    )
    description = Blend(
        run_id=run.id, members=list(members.values()), trained_again_on=_get_refit_splits(plan)
    )
    terms = [
        (
            np.repeat(list(member.shares.values()), plan.decoder.output_widths),
            candidates[index].validation_logits,
        )
        for index, member in members.items()
    ]
    validation_logits = ValidationLogits.from_plan(
        plan,
        best_epoch=np.asarray(sum(weights * logits.best_epoch for weights, logits in terms), np.float32),
        last_epoch=np.asarray(sum(weights * logits.last_epoch for weights, logits in terms), np.float32),
    )

    run_logging.log_plan(run, plan, candidates[0].settings, log_params=False)
    tags = validation_logits.write(run)
    run.write_artifact(_DESCRIPTION_FILE, json.dumps(description.to_dict(), indent=2))
    ranked = sorted((candidates[index] for index in members), key=lambda candidate: candidate.rank)
    tags[_MEMBERS_TAG] = json.dumps([candidate.run.id for candidate in ranked])
    run.log(
        params={"members": ", ".join(f"trial {candidate.trial_number:02d}" for candidate in ranked)},
        tags=tags,
    )
    return _assemble_ensemble(context, run, description, validation_logits)


def load_ensemble(context: ExperimentContext, run: Run) -> Ensemble:
    description = Blend.from_dict(json.loads(run.read_artifact(_DESCRIPTION_FILE)))
    return _assemble_ensemble(context, run, description, ValidationLogits.read(run))


def _assemble_ensemble(
    context: ExperimentContext, run: Run, description: Blend, validation_logits: ValidationLogits | None
) -> Ensemble:
    members = [
        Member.from_run(TrainedRun.load(context, Run.open(member.run_id)), member.shares)
        for member in description.members
    ]
    return Ensemble(description, FittedModel.from_members(context.plan, run, members, validation_logits))


def _build_tags(trial_count: int) -> dict[str, str]:
    return {RUN_TYPE_TAG: ENSEMBLE_RUN_TYPE, _TRIAL_COUNT_TAG: str(trial_count)}


def _find_run(study_run: Run, trial_count: int) -> Run | None:
    tags = _build_tags(trial_count)
    return next((child for child in study_run.list_children() if tags.items() <= child.tags.items()), None)


def _get_refit_splits(plan: Plan) -> list[str]:
    if plan.sample_size:  # Logits from a sample say little about the model, so validation stays held out.
        return ["train"]
    settings, config = plan.settings, plan.config
    if config.folds > 1 or (settings.refit is not False and len(plan.dataset.get_split_rows("test"))):
        return ["train", "val"]
    # Validation must stay held out, but whole matrices are more accurate than the trials' low-rank updates.
    is_form_changed = config.rank and not settings.rank and not settings.start_from
    return ["train"] if is_form_changed and settings.refit is not False else []
