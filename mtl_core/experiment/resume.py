"""Continuation of an earlier run, which is allowed only with the data and the settings that it had."""

from collections.abc import Iterable, Mapping
from typing import Any

from mtl_core.artifacts.run_format import get_run_format
from mtl_core.artifacts.settings import has_plan, read_settings
from mtl_core.errors import MtlError
from mtl_core.experiment import run_logging
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.extension_checks import require_available
from mtl_core.settings.commands import LOCATION_SETTINGS, MUTABLE_ON_RESUME, TrainSettings
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import replace_settings, validate_settings
from mtl_core.settings.model import ModelSettings
from mtl_core.settings.resolved import ResolvedSettings, StoredDefaults
from mtl_core.tracking import store
from mtl_core.tracking.command_runs import LINKED_RUN_TAG, RUN_TYPE_TAG
from mtl_core.tracking.runs import PARENT_RUN_TAG, Run

_PER_INVOCATION_KEYS = {"ray", "workers", "timeout", "run_name", "tag"}


def reopen_run[S: TrainSettings](run_id: str, command: str, provided: S) -> tuple[Run, S]:
    """Return the run, and its stored settings overridden by those that are set in `provided`."""
    store.prepare_store(must_exist=True)
    run = Run.open(run_id)
    if linked_run_id := run.tags.get(LINKED_RUN_TAG):
        run = Run.open(linked_run_id)
    run_type = run.tags.get(RUN_TYPE_TAG) or run.tags.get("mlflow.project.entryPoint")
    if run_type != command and (run_type, command) != ("trial", "train"):
        hint = f" Its study is {run.tags.get(PARENT_RUN_TAG)}." if run_type == "trial" else ""
        raise MtlError(f"Run {run.id} is not a run of `mtl {command}`.{hint}")
    if not has_plan(run):
        if provided.data is None:
            run.set_status("KILLED")
            raise MtlError(f"Run {run.id} was stopped before it had stored its settings. Start it again.")
        return run, provided
    stored = read_settings(run, type(provided))
    if run_type == command:
        # Checked before the data is read back, where a changed setting would look like changed data.
        data_keys = sorted(
            provided.model_fields_set & DataSettings.model_fields.keys() - set(LOCATION_SETTINGS)
        )
        _require_equal(run, stored.model_dump(mode="json"), provided.model_dump(mode="json"), data_keys)
        if get_run_format(run) == 1:
            stored = _migrate_format_1(stored)
    values = stored.model_dump(exclude=_PER_INVOCATION_KEYS)
    values |= provided.model_dump(include=provided.model_fields_set)
    settings = validate_settings(type(provided), values)
    require_available(settings)
    return run, settings


def get_data_run(resumed_run: Run | None) -> Run | None:
    """Return the resumed run if it has stored its data."""
    return resumed_run if resumed_run and has_plan(resumed_run) else None


def require_same_settings(run: Run, context: ExperimentContext) -> None:
    settings_type = type(context.plan.settings)
    keys = [key for key in settings_type.model_fields if key not in MUTABLE_ON_RESUME]
    before, after = context.read_settings(run, settings_type), context.plan.resolved
    _require_equal(run, _get_comparable_values(before), _get_comparable_values(after), keys)
    run_logging.require_same_backbone(run, context.backbone)


def validate_start_from(context: ExperimentContext) -> None:
    """Raise unless the `start_from` run, if there is one, has weights that fit the plan's network."""
    plan = context.plan
    if not plan.settings.start_from:
        return
    run = Run.open(plan.settings.start_from)
    source = context.read_settings(run)
    if source.provided.folds:
        raise MtlError(
            f"Run {run.id} had {source.provided.folds} folds, so its weights were trained on validation "
            "rows. Start a new run without --start-from."
        )
    keys = [
        key
        for key in ModelSettings.model_fields
        if key not in (*LOCATION_SETTINGS, "trunk_precision", "patch_precision")
    ]
    _require_equal(run, _get_comparable_values(source), _get_comparable_values(plan.resolved), keys)
    run_logging.read_weights(run, context.partitions.get(plan.config.trunk))


def _migrate_format_1[S: TrainSettings](settings: S) -> S:
    """Pin the defaults that format 1 resolved once for all trials, so that further trials get the same."""
    keys = {"lr", "head_lr_factor", "epochs", "weight_decay"}
    return replace_settings(settings, **StoredDefaults.from_settings(settings).model_dump(include=keys))


def _get_comparable_values(settings: ResolvedSettings) -> dict[str, Any]:
    # A resolved `sample` follows from the data, which is compared separately.
    return settings.get_effective_values() | settings.provided.model_dump(include={"sample"})


def _require_equal(
    run: Run, before: Mapping[str, Any], after: Mapping[str, Any], keys: Iterable[str]
) -> None:
    changes = [
        f"  {key}: was {before[key]}, is now {after[key]}"
        for key in keys
        if before.get(key) != after.get(key)
    ]
    if changes:
        heading = f"The settings differ from those of run {run.id}:"
        raise MtlError("\n".join([heading, *changes, "Restore these values, or start a new run."]))
