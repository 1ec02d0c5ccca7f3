"""Reading the settings that a run stored. This module doesn't import torch."""

from pathlib import Path

from mtl_core.artifacts.run_format import get_run_format
from mtl_core.errors import MtlError
from mtl_core.settings.commands import LOCATION_SETTINGS, TrainSettings
from mtl_core.settings.loading import parse_settings_yaml, validate_settings
from mtl_core.settings.types import is_url
from mtl_core.tracking.runs import Run

SETTINGS_FILE = "settings.yaml"


def has_plan(run: Run) -> bool:
    """Return whether the run has stored its settings and data."""
    return get_run_format(run) > 0


def read_settings[S: TrainSettings](run: Run, settings_type: type[S]) -> S:
    """Read the run's settings. Local paths follow any move of the tracking store."""
    if not has_plan(run):
        raise MtlError(f"Run {run.id} has no mtl-core settings. Pass a run of `mtl tune` or `mtl train`.")
    values = parse_settings_yaml(
        settings_type, run.read_artifact(SETTINGS_FILE), f"{SETTINGS_FILE} of run {run.id}"
    )
    locations = {
        key: values[key] if isinstance(values[key], list) else [values[key]]
        for key in LOCATION_SETTINGS
        if key in values
    }
    moved_paths = iter(
        run.relocate_paths(Path(item) for items in locations.values() for item in items if not is_url(item))
    )
    for key, items in locations.items():
        moved = [item if is_url(item) else next(moved_paths) for item in items]
        values[key] = moved[0] if len(moved) == 1 else moved
    return validate_settings(settings_type, values)
