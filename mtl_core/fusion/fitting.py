"""Fitting a model's fusion stage without leaks.

The base models are fitted on training rows. The stack is fitted on validation rows, from outputs of the
network and of the base models that didn't train on them, and is itself cross-validated for the calibration.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.fusion.base_models import fit_base_model, fit_prior_logits
from mtl_core.fusion.encoder import fit_column_encoder, fit_projection
from mtl_core.fusion.monomials import list_candidate_blocks
from mtl_core.fusion.objective import TaskObjective
from mtl_core.fusion.stacking import FOLD_COUNT, fit_stacks
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import (
    TERM_NAMES,
    FusionModel,
    Samples,
    TaskFusion,
    pool_samples,
    split_task_logits,
)
from mtl_core.inference.table_encoder import ColumnEncoder, parse_columns
from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.tasks import get_task_type

_MIN_BASE_MODEL_SAMPLES = 5
_MAX_BASE_MODEL_SAMPLES = 20_000


class FittedFusion(NamedTuple):
    """One variant of the fusion stage."""

    model: FusionModel
    val_logits: Floats  # from weights that were fitted without the row's group


@dataclass(frozen=True, kw_only=True)
class FusionData:
    """What the fusion stage is fitted on."""

    dataset: Dataset
    train_rows: Indices  # those of the network; after a refit, they include `val_rows`
    val_rows: Indices
    val_logits: Floats  # from a network that didn't train on `val_rows`
    embeddings: Floats  # (dataset rows, width), from the frozen trunk; the width is 0 if there is none
    balanced_tasks: Collection[str] = ()


def fit_fusion(data: FusionData) -> dict[str, FittedFusion]:
    """Return the variants by name, with the one to serve last: table, images and both, or only images."""
    dataset, decoder = data.dataset, Decoder(data.dataset.tasks)
    train_rows = np.setdiff1d(data.train_rows, dataset.augmented_rows).astype(np.int64)
    rows = np.union1d(train_rows, data.val_rows)
    items, train_items = dataset.items[rows], dataset.items[train_rows]
    encoders = {
        name: fit_column_encoder(items.schema.input_types[name], cells, train_items.get_ids())
        for name, cells in train_items.inputs.items()
    }
    projection = fit_projection(
        data.embeddings[train_rows[:: len(train_rows) // _MAX_BASE_MODEL_SAMPLES + 1]]
    )
    model = FusionModel(schema=items.schema, encoders=encoders, projection=projection, tasks={})
    val_indices = np.searchsorted(rows, data.val_rows)
    inputs = parse_columns(encoders, items.inputs, len(rows))
    logits = np.zeros((len(rows), data.val_logits.shape[1]), np.float32)
    logits[val_indices] = data.val_logits
    variables = model.build_variables(logits, data.embeddings[rows], inputs)
    group_indices = np.unique(dataset.groups[data.val_rows], return_inverse=True)[1]
    folds = np.full(len(rows), -1)  # -1 outside the validation rows
    folds[val_indices] = (
        np.random.default_rng(0).permutation(group_indices.max() + 1)[group_indices] % FOLD_COUNT
    )

    task_fusions: dict[str, dict[str, TaskFusion]] = {}  # by variant, then by task
    val_logits: dict[str, Floats] = {}
    for index, (task, task_logits) in enumerate(
        zip(dataset.tasks, split_task_logits(decoder, logits), strict=True)
    ):
        if not (encoders or task.name in items.schema.item_tasks):
            continue
        sample_keys = items.get_ids() if task.name in items.schema.item_tasks else rows
        _, first_indices, sample_ids = np.unique(sample_keys, return_index=True, return_inverse=True)
        targets = dataset.targets[index][rows[first_indices]]
        fitter = _TaskFitter(
            objective=TaskObjective(task, targets, task.name in data.balanced_tasks),
            encoders=encoders,
            samples=pool_samples(variables, task_logits, sample_ids),
            is_labeled=get_task_type(task).get_trainable_mask(task, targets),
            is_train=np.isin(rows[first_indices], train_rows),
            folds=folds[first_indices],
        )
        for variant, (task_fusion, sample_logits) in fitter.fit_variants().items():
            task_fusions.setdefault(variant, {})[task.name] = task_fusion
            variant_logits = val_logits.setdefault(variant, data.val_logits.astype(np.float32))
            split_task_logits(decoder, variant_logits)[index][:] = sample_logits[sample_ids[val_indices]]
    return {
        variant: FittedFusion(replace(model, tasks=tasks), val_logits[variant])
        for variant, tasks in task_fusions.items()
    }


@dataclass(frozen=True, kw_only=True)
class _TaskFitter:
    """The samples of one task. Each array has one element for each sample."""

    objective: TaskObjective
    encoders: Mapping[str, ColumnEncoder]
    samples: Samples
    is_labeled: Mask
    is_train: Mask
    folds: Indices  # of a validation sample, else -1

    def fit_variants(self) -> dict[str, tuple[TaskFusion, Floats]]:
        """Return each variant's model, and its (samples, width) logits, which hold for validation samples."""
        final = self._fit_base_models(self.is_train)
        terms, is_val = self._compute_held_out_terms(final), self.folds >= 0
        fitted = np.flatnonzero(is_val & self.is_labeled)
        stacks = fit_stacks(
            self.objective[fitted], terms[fitted], final.prior_logits, self.folds[fitted], bool(self.encoders)
        )
        return {
            variant: (
                replace(final, term_weights=stack.weights),
                final.prior_logits + (terms * stack.fold_weights[self.folds]).sum(axis=2),
            )
            for variant, stack in stacks.items()
        }

    def _compute_held_out_terms(self, final: TaskFusion) -> Floats:
        """Compute the terms of the validation samples with base models that didn't train on them."""
        is_val = self.folds >= 0
        if not (is_val & self.is_train).any():
            return _stack_terms(final, self.samples)
        # With cross-validation, every training sample is a validation sample too.
        is_cross_fitted = is_val.sum() > (self.is_train & ~is_val).sum()
        holdouts = [self.folds == fold for fold in range(FOLD_COUNT)] if is_cross_fitted else [is_val]
        terms = np.zeros((len(self.folds), self.objective.width, len(TERM_NAMES)))
        for is_held_out in holdouts:
            base_models = self._fit_base_models(self.is_train & ~is_held_out).base_models
            samples = Samples._make(values[is_held_out] for values in self.samples)
            terms[is_held_out] = _stack_terms(replace(final, base_models=base_models), samples)
        return terms

    def _fit_base_models(self, is_fitted: Mask) -> TaskFusion:
        """Return a model without term weights."""
        indices = np.random.default_rng(0).permutation(np.flatnonzero(is_fitted & self.is_labeled))
        indices = indices[:_MAX_BASE_MODEL_SAMPLES]
        objective, variables = self.objective[indices], self.samples.variables[indices]
        prior_logits, counts = fit_prior_logits(objective), self.samples.image_counts
        blocks_by_model = (
            list_candidate_blocks(self.encoders.values(), variables, objective.least_squares_targets)
            if len(indices) >= _MIN_BASE_MODEL_SAMPLES
            else ([], [], [])
        )
        return TaskFusion(
            prior_logits=prior_logits,
            base_models=tuple(
                fit_base_model(objective, variables, blocks, prior_logits) for blocks in blocks_by_model
            ),
            count_statistics=(float(counts.min()), float(counts.mean()), float(counts.max())),
            term_weights=np.zeros((objective.width, len(TERM_NAMES))),
        )


def _stack_terms(model: TaskFusion, samples: Samples) -> Floats:
    """Return the (samples, width, terms) array."""
    return np.stack(np.broadcast_arrays(*model.compute_terms(samples)), axis=2)
