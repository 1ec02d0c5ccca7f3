"""The features and the rows on which a model's out-of-distribution detector is fitted."""

from dataclasses import replace

import numpy as np
import torch

from mtl_core.ensemble.model import FittedModel, Member
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.inference.task import Floats, Indices
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.partition import BackbonePartition
from mtl_core.statistics.ood import OodDetector, fit_ood_detector, pool_ood_features

_MAX_ROWS = 2000  # for the distance, and as many again for its threshold
_MAX_EXPENSIVE_ROWS = 600  # where each row passes through the whole network, or has all its patches read
_MIN_INFORMATIVE_BLOCK = 4  # Before this block, the class token can't separate foreign images.
_BATCH_SIZE = 16


def get_ood_feature_names(partition: BackbonePartition) -> tuple[str, ...]:
    """Return the trunk outputs that the detector reads, or none if it reads the trained tail's output.

    They are one vector and, for an early tail, its deepest patches with their scales.
    """
    if not partition.depth.is_cached:
        return ()
    block = partition.spec.tail_start + partition.spec.blocks - 1
    patches = tuple(
        name for name in (f"patches_{block}", f"scales_{block}") if name in partition.feature_names
    )
    return partition.feature_names[:1] + (
        patches if partition.spec.tail_start < _MIN_INFORMATIVE_BLOCK else ()
    )


def fit_model_ood_detector(context: ExperimentContext, model: FittedModel, member: Member) -> OodDetector:
    """Fit the distance on training rows and its threshold on held-out rows, with `member`'s features."""
    dataset, names = context.plan.dataset, get_ood_feature_names(context.partitions.get(member.config.trunk))
    train_rows, held_out_rows = (
        np.intersect1d(model.train_rows, dataset.get_split_rows("train")),
        dataset.get_split_rows("val"),
    )
    # A frozen trunk has trained on no row. A trained network maps its training rows closer together, so it
    # needs every other image.
    untrained_rows = np.setdiff1d(np.union1d(held_out_rows, dataset.get_split_rows("test")), model.train_rows)
    if names or len(untrained_rows):
        return _fit_on_rows(context, member, train_rows, held_out_rows if names else untrained_rows)[0]
    # Every row has trained the refitted network. The first fold's network, which is stored, has unseen rows.
    detector, train_distance = _fit_on_rows(context, member, train_rows, held_out_rows)
    if not context.plan.folds:
        return detector
    fold_rows = context.plan.folds[0]
    fold_detector, fold_train_distance = _fit_on_rows(
        context,
        Member.from_run(member.source, member.ensemble_weights),
        np.setdiff1d(model.train_rows, fold_rows),
        np.intersect1d(model.val_rows, fold_rows),
    )
    fold_threshold = fold_detector.threshold * max(train_distance / fold_train_distance, 1)
    return replace(detector, threshold=max(detector.threshold, fold_threshold))


def _fit_on_rows(
    context: ExperimentContext, member: Member, train_rows: Indices, held_out_rows: Indices
) -> tuple[OodDetector, float]:
    """Fit a detector to samples of the rows. Return it, and the median distance of the training rows."""
    dataset, names = context.plan.dataset, get_ood_feature_names(context.partitions.get(member.config.trunk))
    rng, max_rows = np.random.default_rng(0), _MAX_ROWS if len(names) == 1 else _MAX_EXPENSIVE_ROWS
    train_rows, held_out_rows = (
        np.sort(rng.permutation(rows)[:max_rows]) for rows in (train_rows, held_out_rows)
    )
    rows = np.concatenate([train_rows, held_out_rows])
    if names:
        store = context.features.load_store([member.config], NO_ROWS, NO_ROWS)
        store.ensure_cached(names, rows)  # The other features may be far larger, and aren't needed.
        batches = ([store.gather(name, batch) for name in names] for batch in _split_into_batches(rows))
        features = np.concatenate([pool_ood_features(*batch) for batch in batches])
    else:
        features = _compute_tail_outputs(context, member, rows)
    detector = fit_ood_detector(
        features[: len(train_rows)],
        features[len(train_rows) :],
        dataset.groups[held_out_rows],
        dataset.groups[train_rows] if names else None,
    )
    train_distance = detector.threshold * np.median(detector.compute_scores(features[: len(train_rows)]))
    return detector, max(float(train_distance), 1e-9)


def _compute_tail_outputs(context: ExperimentContext, member: Member, rows: Indices) -> Floats:
    tail, inputs = (
        member.build_network(context).tail,
        context.create_training_data(member.config, NO_ROWS, rows).loader,
    )
    with torch.no_grad(), use_ieee_float32():
        return torch.cat(
            [tail(*batch).cpu() for batch in inputs.iter_batches(_split_into_batches(rows))]
        ).numpy()


def _split_into_batches(rows: Indices) -> list[Indices]:
    return np.split(rows, range(_BATCH_SIZE, len(rows), _BATCH_SIZE))
