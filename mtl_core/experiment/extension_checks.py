"""Checks of a plan's extensions, so that an error in them stops a run before feature extraction."""

import warnings
from dataclasses import replace

import numpy as np
import torch

from mtl_core.errors import MtlError
from mtl_core.experiment.callbacks import create_callback
from mtl_core.experiment.plan import Plan
from mtl_core.extensions.errors import ExtensionError
from mtl_core.inference.task import Floats
from mtl_core.settings.extensions import list_extensions
from mtl_core.settings.types import SettingsGroup
from mtl_core.tasks import LabeledOutputs
from mtl_core.tasks.custom_metrics import CustomMetrics
from mtl_core.tasks.scoring import align_outputs
from mtl_core.training.custom_losses import CustomLoss, find_loss

_PROBE_ROW_COUNT = 16
_CONFIDENT_LOGIT = 20


def require_available(settings: SettingsGroup) -> None:
    """Raise `MtlError` if an extension comes from a stored run, and the user hasn't provided it again."""
    if refusals := [item.format_refusal() for item in list_extensions(settings) if not item.is_available]:
        raise MtlError("\n".join(refusals))


def format_resume_reminder(settings: SettingsGroup) -> str:
    """Return a line that names the settings that a resumed run needs again, or an empty string."""
    names = dict.fromkeys(item.setting for item in list_extensions(settings) if item.record.digest)
    return f"\nPass these settings again too, or their config file: {', '.join(names)}." if names else ""


def check_extensions(plan: Plan) -> None:
    """Create each callback, and call each loss and metric once, on random outputs."""
    settings, tasks = plan.settings, plan.dataset.tasks
    for extension in settings.callbacks:
        create_callback(extension)
    if not (settings.loss or settings.metrics):
        return
    metrics, targets = CustomMetrics(settings.metrics, tasks), plan.dataset.get_split_targets("val")
    shape = len(targets[0].values), sum(plan.decoder.output_widths)
    logits = np.random.default_rng(0).standard_normal(shape, np.float32)
    for labeled in align_outputs(plan.decoder, logits, targets):
        try:
            with warnings.catch_warnings(action="ignore"):
                _check_loss(plan, labeled)
                _check_metrics(metrics, labeled, plan.config.ranking_metrics[labeled.task.name])
        except ExtensionError as error:
            hint = " To apply it to other tasks only, pass TASK=PATH." if len(tasks) > 1 else ""
            raise ExtensionError(f"{error}\nThe task was {labeled.task.name}.{hint}") from error


def _check_loss(plan: Plan, labeled: LabeledOutputs) -> None:
    task, task_type = labeled.task, labeled.task_type
    if extension := find_loss(plan.settings.loss, task.name):
        rows = np.flatnonzero(task_type.get_trainable_mask(task, labeled.targets))[:_PROBE_ROW_COUNT]
        CustomLoss(extension, task, torch.device("cpu")).compute_row_losses(
            torch.tensor(labeled.outputs[rows, :, None], dtype=torch.float32, requires_grad=True),
            torch.tensor(task_type.encode_targets(task, labeled.targets.values[rows])),
            torch.ones(len(rows)),
        )


def _check_metrics(metrics: CustomMetrics, labeled: LabeledOutputs, ranking_metric: str) -> None:
    for metric in metrics.list_metrics(labeled.task):
        random_value = metric.compute(labeled)
        if metric.name != ranking_metric:
            continue
        perfect_value = metric.compute(replace(labeled, outputs=_build_perfect_outputs(labeled)))
        if perfect_value < random_value:
            raise MtlError(
                f"score {metric.name} is {perfect_value:.3g} for perfect outputs of {labeled.task.name}, "
                f"and {random_value:.3g} for random ones; expected higher to be better. Pass a metric that "
                "negates it."
            )


def _build_perfect_outputs(labeled: LabeledOutputs) -> Floats:
    targets = labeled.task_type.encode_targets(labeled.task, labeled.targets.values)
    if not labeled.task.labels:
        return targets[:, None]
    is_true = targets[:, None] == np.arange(len(labeled.task.labels)) if targets.ndim == 1 else targets > 0
    return np.where(is_true, _CONFIDENT_LOGIT, -_CONFIDENT_LOGIT).astype(np.float32)
