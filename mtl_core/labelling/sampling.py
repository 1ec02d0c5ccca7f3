"""One round's selection: the most informative candidates, and a uniform sample for the held-out splits."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.readers.batch_columns import SELECTED_BY_DIVERSITY, SELECTED_BY_MARGIN
from mtl_core.data.readers.listing import SELECTED_AT_RANDOM
from mtl_core.data.records import Inventory
from mtl_core.inference.task import Floats, Indices
from mtl_core.labelling.acquisition import combine_uncertainties, select_informative
from mtl_core.labelling.quick_model import QuickModel, fit_quick_model
from mtl_core.settings.selection import SelectSettings
from mtl_core.tasks.scoring import get_importance_weights

_RANDOM_FRACTION = 0.2
_INITIAL_RANDOM_FRACTION, _INITIAL_ROW_COUNT = 0.5, 50


@dataclass(frozen=True)
class Pick:
    index: int  # in the inventory
    selected_by: str
    suggestions: Mapping[str, str]  # canonical cells, by task


def select_batch(
    inventory: Inventory, examples: Dataset, candidates: Indices, features: Floats, settings: SelectSettings
) -> tuple[list[Pick], QuickModel]:
    """Select up to `settings.count` of the inventory's rows `candidates`, most informative first.

    `features` has the rows of `examples`, and then the candidates. Each image has a fixed random key. The
    random picks have the lowest keys, and the model never selects a low key. So they remain a uniform sample
    of the original pool, although each round removes hard cases from it.
    """
    example_features, candidate_features = np.vsplit(features, [len(examples.splits)])
    model = fit_quick_model(examples, example_features, candidate_features, settings.hierarchy)
    count, random_fraction = min(settings.count, len(candidates)), settings.random_fraction
    if random_fraction is None:
        random_fraction = _get_default_random_fraction(inventory, examples)
    random_count = round(random_fraction * count)

    keys = _compute_random_keys((inventory.digests[row] for row in candidates), settings.seed)
    order = np.argsort(keys, kind="stable")
    reserved_count = int((keys < _RANDOM_FRACTION).sum()) if random_fraction else 0
    available = np.sort(order[np.clip(reserved_count, random_count, len(order) - count + random_count) :])
    weights: Floats = np.ones(len(candidates))
    method = SELECTED_BY_DIVERSITY
    if examples.tasks:
        task_weights = get_importance_weights(examples.tasks, settings.importance)
        weights, method = (
            combine_uncertainties(model.compute_uncertainties(), task_weights),
            SELECTED_BY_MARGIN,
        )
    informative = select_informative(
        example_features, candidate_features, available, weights, count - random_count
    )
    picks = [
        Pick(int(candidates[index]), selected_by, model.suggest_cells(index))
        for selected_by, indices in ((method, informative), (SELECTED_AT_RANDOM, order[:random_count]))
        for index in indices.tolist()
    ]
    return picks, model


def _get_default_random_fraction(inventory: Inventory, examples: Dataset) -> float:
    """Return the fraction of a batch that the drawn held-out splits need."""
    if any(record.split == "val" and any(record.labels) for record in inventory.rows):
        return 0.0
    unselected_count = len(examples.splits) - len(examples.augmented_rows)
    return _INITIAL_RANDOM_FRACTION if unselected_count < _INITIAL_ROW_COUNT else _RANDOM_FRACTION


def _compute_random_keys(digests: Iterable[str], seed: int) -> Floats:
    """Return a uniform number in [0, 1) for each digest, independent of the hash that draws the splits."""
    hashes = (hashlib.sha256(f"{seed}/{digest}".encode()).digest() for digest in digests)
    return np.array([int.from_bytes(value[:6]) / 2**48 for value in hashes])
