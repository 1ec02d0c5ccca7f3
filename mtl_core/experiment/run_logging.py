"""What a run logs about itself, so that it can be repeated, resumed and registered later."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import safetensors.numpy

from mtl_core.artifacts.dataset import write_run_data
from mtl_core.artifacts.run_format import FORMAT_TAG, FORMAT_VERSION
from mtl_core.artifacts.settings import SETTINGS_FILE
from mtl_core.errors import MtlError
from mtl_core.experiment.plan import Plan
from mtl_core.inference.task import Floats
from mtl_core.models.backbones import Backbone
from mtl_core.models.partition import BackbonePartition
from mtl_core.reports.learning_curves import render_learning_curves
from mtl_core.settings.resolved import ResolvedSettings
from mtl_core.tasks.scoring import get_headline_metrics
from mtl_core.tracking.runs import Run
from mtl_core.training import checkpoints
from mtl_core.training.checkpoints import Checkpoint, StateDict, TrainingState

HISTORY_FILE, CURVES_FILE = "history.json", "curves.png"
CHECKPOINT_FILE, VALIDATION_LOGITS_FILE = "checkpoint.safetensors", "held_out.safetensors"

STATE_TAG, BEST_RUN_TAG = "state", "mtl.best_run"
BEST_EPOCH_TAG, TIMED_OUT_TAG = "mtl.best_epoch", "mtl.cut_short"
_DATASET_TAG, _BACKBONE_TAG, _VALIDATION_LOGITS_TAG = "mtl.dataset", "mtl.backbone_digest", "mtl.held_out"


@dataclass(frozen=True)
class ValidationLogits:
    """The (rows, outputs) logits of the validation rows, from networks that didn't train on them."""

    image_digests: list[str]
    best_epoch: Floats
    last_epoch: Floats

    @classmethod
    def from_plan(cls, plan: Plan, best_epoch: Floats, last_epoch: Floats) -> Self:
        digests = [plan.dataset.images[row].digest for row in plan.scored_dataset.get_split_rows("val")]
        return cls(digests, best_epoch, last_epoch)

    @classmethod
    def from_state(cls, plan: Plan, state: TrainingState) -> Self | None:
        """Return None for a run that was resumed from format 1 after its best epoch."""
        if "logits" not in state.validation_logits:
            return None
        return cls.from_plan(
            plan, state.validation_logits["logits"].numpy(), state.validation_logits["last"].numpy()
        )

    @classmethod
    def read(cls, run: Run) -> Self | None:
        """Return None for a run that logged none, as in format 1."""
        if _VALIDATION_LOGITS_TAG not in run.tags:
            return None
        with run.download_artifact(VALIDATION_LOGITS_FILE) as file:
            arrays = safetensors.numpy.load(file.read_bytes())
        return cls([digest.tobytes().hex() for digest in arrays["sha256"]], arrays["logits"], arrays["last"])

    def write(self, run: Run) -> dict[str, str]:
        """Upload the file, and return the tag that marks it as complete, for the caller's next batch."""
        digests = np.array([list(bytes.fromhex(digest)) for digest in self.image_digests], np.uint8)
        content = safetensors.numpy.save(
            {"logits": self.best_epoch, "last": self.last_epoch, "sha256": digests}
        )
        run.write_artifact(VALIDATION_LOGITS_FILE, content)
        return {_VALIDATION_LOGITS_TAG: "true"}


def log_plan(run: Run, plan: Plan, settings: ResolvedSettings, log_params: bool = True) -> None:
    """Log the settings and the dataset. A study holds the data files of its children.

    The format tag is logged last, so a run that has it has the rest.
    """
    dataset = plan.dataset
    run.write_artifact(SETTINGS_FILE, settings.to_yaml())
    if run.study_run_id == run.id:
        write_run_data(run, plan.data, plan.settings)
    source = "synthetic demo set" if plan.is_synthetic else str(settings.provided.data)
    run.log_dataset(dataset.name, dataset.digest, source, dataset.get_split_sizes(), "training")
    tags = {
        _DATASET_TAG: dataset.digest,
        _BACKBONE_TAG: plan.backbone_digest,
        FORMAT_TAG: str(FORMAT_VERSION),
    }
    params = _collect_params(settings) if log_params else {}
    run.log(params=params, tags=tags | ({"data": source} if plan.is_synthetic else {}))


def log_epoch(run: Run, state: TrainingState, tags: Mapping[str, str] = {}) -> None:
    """Log the last epoch's metrics. Without `tags`, those of epochs within one second share a request."""
    # This metric comes first, because the UI plots a run's first metric by default.
    best = {"best_val_score": state.history[state.best_epoch - 1]["val_score"]}
    run.log(metrics=best | state.history[-1], tags=tags, step=len(state.history), may_defer=True)


def log_best_epoch(run: Run, plan: Plan, partition: BackbonePartition, state: TrainingState) -> None:
    """Log the checkpoint, the curves, and the best epoch's metrics as `best_*`.

    Those need keys of their own, because the UI's table shows a metric's last value.
    """
    write_checkpoint(run, CHECKPOINT_FILE, plan, partition, state.best_weights, state.best_epoch)
    tags = {BEST_EPOCH_TAG: str(state.best_epoch)}
    if logits := ValidationLogits.from_state(plan, state):
        tags |= logits.write(run)
    if state.timed_out:
        tags[TIMED_OUT_TAG] = "true"
    task_names, metric_names = list(plan.config.loss_weights), get_headline_metrics(plan.dataset.tasks)
    run.write_artifact(
        CURVES_FILE, render_learning_curves(state.history, task_names, state.best_epoch, metric_names)
    )
    run.write_artifact(HISTORY_FILE, json.dumps(state.history))
    best = state.history[state.best_epoch - 1]
    metrics = {f"best_{key}": value for key, value in best.items() if key not in ("lr", "val_score")}
    run.log(metrics=metrics | {"best_epoch": state.best_epoch}, tags=tags)


def write_checkpoint(
    run: Run, name: str, plan: Plan, partition: BackbonePartition, weights: StateDict, epoch: int
) -> None:
    labels, backbone = {task.name: list(task.labels) for task in plan.dataset.tasks}, partition.backbone
    checkpoint = Checkpoint(weights, backbone.name, backbone.digest, labels, epoch, partition.feature_names)
    run.write_artifact(name, checkpoints.serialize(checkpoint))


def has_checkpoint(run: Run) -> bool:
    return BEST_EPOCH_TAG in run.tags


def require_checkpoint(run: Run) -> None:
    if not has_checkpoint(run):
        raise MtlError(f"Run {run.id} has no checkpoint. Choose a trial or a training run that finished.")


def read_weights(run: Run, partition: BackbonePartition, name: str = CHECKPOINT_FILE) -> StateDict:
    """Return a checkpoint's weights, after checking that they were trained on this partition's trunk."""
    if name == CHECKPOINT_FILE:
        require_checkpoint(run)
    with run.download_artifact(name) as file:
        checkpoint = checkpoints.read_checkpoint(file)
    has_frozen_layers = partition.depth.is_cached or partition.spec.blocks
    if has_frozen_layers and not partition.backbone.has_digest(checkpoint.backbone_digest):
        raise MtlError(
            f"Run {run.id} was trained on other weights of {checkpoint.backbone}: their digest is "
            f"{checkpoint.backbone_digest}, and that of the loaded weights is {partition.backbone.digest}."
        )
    if checkpoint.feature_names and tuple(checkpoint.feature_names) != partition.feature_names:
        raise MtlError(
            f"Run {run.id} was trained on the features {', '.join(checkpoint.feature_names)}, "
            f"and these settings give {', '.join(partition.feature_names)}."
        )
    return checkpoint.weights


def require_same_backbone(run: Run, backbone: Backbone) -> None:
    if not backbone.has_digest(run.tags[_BACKBONE_TAG]):
        raise MtlError(
            f"The weights of {backbone.name} have changed since run {run.id} began: their digest was "
            f"{run.tags[_BACKBONE_TAG]}, and is now {backbone.digest}."
        )


def _collect_params(settings: ResolvedSettings) -> dict[str, Any]:
    values = settings.get_effective_values()
    weights = values.pop("weights")
    if search := settings.search:  # The starting value of a searched setting would pass for the winner's.
        values |= dict.fromkeys(
            ["lr", *(["tail_start"] if len(search.tail_starts) > 1 else []), *search.ranges]
        )
    else:
        values |= {f"weight.{task}": weight for task, weight in weights.items()}
    return {key: _format_param(value) for key, value in values.items() if value not in (None, [], {})}


def _format_param(value: object) -> object:
    # The UI's table truncates a long number, so 8.31e-05 would read as 8.31.
    return np.format_float_positional(value) if isinstance(value, float) and 0 < value < 1e-4 else value
