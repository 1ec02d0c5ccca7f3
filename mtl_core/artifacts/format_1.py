"""The adapter for the data of format 1 runs (release 0.1.0), which stored splits.csv and no data.json."""

from dataclasses import replace

import numpy as np

from mtl_core.artifacts.data_changes import (
    compute_source_digest,
    describe_edited_rows,
    describe_missing_images,
    find_excluded_digests,
    reject_changes,
    relocate_images,
)
from mtl_core.artifacts.serialization import RunData
from mtl_core.data.dataset import Dataset
from mtl_core.data.hierarchy import fit_hierarchy
from mtl_core.data.image_ref import verify_image_digests
from mtl_core.data.loading import load_inventory
from mtl_core.data.splits.groups import compute_groups
from mtl_core.errors import MtlError
from mtl_core.inference.intensity import EIGHT_BIT
from mtl_core.runtime.text_normalization import normalize_text
from mtl_core.settings.data import NO_GROUP, DataSettings
from mtl_core.settings.loading import replace_settings
from mtl_core.tracking.runs import Run


def migrate_split_seed(run: Run, dataset: Dataset) -> Dataset:
    """Set the split seed to the run's `seed` parameter, since format 1 had a single seed."""
    return replace(dataset, split_seed=int(run.params.get("seed", 0)))


def migrate_run_data(run: Run, dataset: Dataset, settings: DataSettings) -> RunData:
    """Complete `dataset`, which was read from splits.csv, by recomputing its groups and hierarchy."""
    dataset = replace(dataset, split_seed=settings.seed)
    # Format 1 inferred no subjects, read no splits from paths, and ignored case except in one-letter labels.
    is_case_sensitive = any(
        len(set(map(normalize_text, task.labels))) < len(task.labels) for task in dataset.tasks
    )
    settings = replace_settings(
        settings, group=settings.group or NO_GROUP, label_case="auto" if is_case_sensitive else "merge"
    )
    try:
        inventory = load_inventory(settings, run_format=1)
    except MtlError:
        # The source may be gone, or be rejected by the current rules. The stored rows suffice.
        if not verify_image_digests(dataset.images):
            raise
        return RunData(dataset, fit_hierarchy(dataset, settings.hierarchy), "", ())
    reject_changes(
        run.id, describe_missing_images(dataset, inventory) + describe_edited_rows(dataset, inventory)
    )
    dataset = relocate_images(dataset, inventory)
    dataset = replace(dataset, groups=compute_groups(inventory, np.array(dataset.inventory_indices)))
    if (
        not inventory.intensity_levels
    ):  # All images are 8-bit: no pixel changes, and new models reject other depths.
        dataset = replace(dataset, intensity=EIGHT_BIT)
    return RunData(
        dataset,
        fit_hierarchy(dataset, settings.hierarchy),
        compute_source_digest(settings, dataset),
        find_excluded_digests(dataset, inventory),
    )
