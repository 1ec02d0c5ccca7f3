"""The fusion stage of a fitted model: fitted on its held-out logits, and applied to the test split."""

from dataclasses import dataclass

import numpy as np

from mtl_core.ensemble.model import FittedModel
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.exporters.ood import get_ood_feature_names
from mtl_core.fusion.comparison import ONE_IMAGE, SourceScores, score_variants
from mtl_core.fusion.fitting import FusionData, fit_fusion
from mtl_core.inference.fusion import FusionModel
from mtl_core.inference.task import Floats
from mtl_core.statistics.ood import pool_ood_features
from mtl_core.tasks.scoring import align_outputs, calibrate_decoder

_BATCH_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class FusionResult:
    model: FusionModel
    val_logits: Floats
    test_logits: Floats
    sources: dict[str, SourceScores]  # by variant, on the test split, or else on the validation split


def fuse_model(
    context: ExperimentContext, model: FittedModel, val_logits: Floats, test_logits: Floats
) -> FusionResult:
    """Fit the stage to the network's logits, none of which may come from rows that it trained on."""
    dataset, balanced_tasks = context.plan.scored_dataset, context.plan.config.balanced_tasks
    test_rows, embeddings = dataset.get_split_rows("test"), _load_frozen_embeddings(context, model)
    variants = fit_fusion(
        FusionData(
            dataset=dataset,
            train_rows=model.train_rows,
            val_rows=model.val_rows,
            val_logits=val_logits,
            embeddings=embeddings,
            balanced_tasks=balanced_tasks,
        )
    )
    *_, (fusion, _) = variants.values()
    logits = {} if fusion.encoders else {ONE_IMAGE: (val_logits, test_logits)}
    for name, variant in variants.items():
        fused = dataset.items[test_rows].fuse_logits(
            variant.model, model.decoder, test_logits, embeddings[test_rows]
        )
        logits[name] = variant.val_logits, fused

    rows = test_rows if len(test_rows) else model.val_rows
    val_targets, targets, outputs = (
        dataset.get_scored_targets(model.val_rows),
        dataset.get_scored_targets(rows),
        {},
    )
    for name, (variant_val, variant_test) in logits.items():
        decoder = calibrate_decoder(model.decoder, variant_val, val_targets)
        aligned = align_outputs(decoder, variant_test if len(test_rows) else variant_val, targets)
        outputs[name] = [labeled for labeled in aligned if labeled.task.name in fusion.tasks]
    *_, (fused_val, fused_test) = logits.values()
    return FusionResult(
        model=fusion,
        val_logits=fused_val,
        test_logits=fused_test,
        sources=score_variants(outputs, dataset.groups[rows], balanced_tasks),
    )


def _load_frozen_embeddings(context: ExperimentContext, model: FittedModel) -> Floats:
    """Return the graph's `frozen_embedding` for every row of the dataset, or no column if it has none."""
    config = max(model.configs, key=lambda config: config.trunk.tail_start)
    rows = np.arange(len(context.plan.dataset.images))
    if not (names := get_ood_feature_names(context.partitions.get(config.trunk))):
        return np.zeros((len(rows), 0), np.float32)
    store = context.features.load_store([config], NO_ROWS, NO_ROWS)
    store.ensure_cached(names, rows)
    batches = np.array_split(rows, len(rows) // _BATCH_SIZE + 1)
    features = np.concatenate(
        [pool_ood_features(*(store.gather(name, batch) for name in names)) for batch in batches]
    )
    return np.asarray(features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-12))
