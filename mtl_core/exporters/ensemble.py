"""Export of a fitted model to one ONNX graph, which is then verified, calibrated and scored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mtl_core.attribution.saliency import SaliencySource
from mtl_core.ensemble.model import FittedModel
from mtl_core.errors import MtlError
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.exporters.graphs import export_tail_template
from mtl_core.exporters.ood import fit_model_ood_detector, get_ood_feature_names
from mtl_core.exporters.saliency import create_saliency_source
from mtl_core.exporters.scoring import ScoredModel, score_network_logits
from mtl_core.features.extraction import is_extracted_in_float16
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats, Indices, Mask
from mtl_core.models.backbones import Backbone
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.onnx_graph import TailGraph, build_ensemble_graph, join_graphs
from mtl_core.runtime import progress

_VERIFIED_IMAGE_COUNT = 4
_TOLERANCE = 0.02  # of a logit; it grows in proportion once the largest logit exceeds 10
_FLOAT16_TOLERANCE = 0.05  # the same, between features from a half-precision trunk and from the served one

type _InputLoader = Callable[[int], list[NDArray[Any]]]  # from a row to a session's inputs


@dataclass(frozen=True, kw_only=True)
class ExportedModel:
    fitted: FittedModel
    scored: ScoredModel
    graph: bytes
    backbone: Backbone
    saliency_source: SaliencySource


def export_model(context: ExperimentContext, model: FittedModel) -> ExportedModel:
    """Export and score a model.

    The scores come from the exported graph, except on validation rows that a refit has trained on.
    """
    dataset, graph = context.plan.scored_dataset, _ModelGraph(context, model)
    test_rows, is_val_trained = (
        dataset.get_split_rows("test"),
        bool(np.isin(model.val_rows, model.train_rows).any()),
    )
    rows = test_rows if is_val_trained else np.concatenate([model.val_rows, test_rows])
    with use_ieee_float32():
        logits, is_ood = graph.verify_and_run(rows)
    val_logits, test_logits = np.split(logits, [len(rows) - len(test_rows)])
    if is_val_trained and model.held_out_logits is not None:
        val_logits = model.held_out_logits
    scored = score_network_logits(context, model, val_logits, test_logits)
    decoder = replace(scored.decoder, risk_coverage_curves=scored.fit_risk_coverage_curves(dataset, is_ood))
    return ExportedModel(
        fitted=model,
        scored=replace(scored, decoder=decoder),
        graph=graph.content,
        backbone=graph.partition.backbone,
        saliency_source=create_saliency_source(context, model, graph.networks, graph.session, decoder),
    )


class _ModelGraph:
    """A model's ONNX graph, beside the PyTorch networks that it must agree with."""

    def __init__(self, context: ExperimentContext, model: FittedModel) -> None:
        self._context, self._model = context, model
        partitions = [context.partitions.get(member.config.trunk) for member in model.members]
        self.partition = partitions[0]  # Every member has this trunk.
        self.networks = [member.build_network(context).cpu() for member in model.members]
        self._tails = [
            TailGraph(
                export_tail_template(partition, model.decoder.output_widths),
                network.state_dict(),
                partition.feature_names,
                model.get_logit_weights(member),
            )
            for member, partition, network in zip(model.members, partitions, self.networks, strict=True)
        ]
        deepest = max(range(len(partitions)), key=lambda index: partitions[index].spec.tail_start)
        detector = fit_model_ood_detector(context, model, model.members[deepest])
        tails_graph = build_ensemble_graph(
            self._tails, deepest, detector, get_ood_feature_names(partitions[deepest])
        )
        self.content = join_graphs(context.features.get_trunk_graph(self.partition.spec), tails_graph)
        self.session, self._tails_session = OnnxSession(self.content), OnnxSession(tails_graph)

    def verify_and_run(self, rows: Indices) -> tuple[Floats, Mask]:
        """Return the logits of `rows`, and which rows of the dataset were found out-of-distribution."""
        session, load_inputs = self._verify(rows)
        logits = np.zeros((len(rows), sum(self._model.decoder.output_widths)), np.float32)
        is_ood = np.zeros(len(self._context.plan.dataset.images), bool)
        outputs = progress.track_progress(
            session.map(load_inputs, rows.tolist()), "Scoring the exported model", len(rows)
        )
        for index, (row_logits, ood_score, *_) in enumerate(outputs):
            logits[index], is_ood[rows[index]] = row_logits[0], ood_score.item() > 1
        return logits, is_ood

    def _verify(self, rows: Indices) -> tuple[OnnxSession, _InputLoader]:
        """Compare the graph with PyTorch on a few images, and return the fastest way to score `rows`."""
        context, partition = self._context, self.partition
        population = rows if len(rows) else self._model.val_rows
        sample = population[np.linspace(0, len(population) - 1, _VERIFIED_IMAGE_COUNT, dtype=int)].tolist()

        def load_pixels(row: int) -> list[NDArray[Any]]:
            return [context.features.views[row].load_pixels(partition.spec.image_size)[None]]

        served_logits = {row: self.session.run(*load_pixels(row))[0] for row in sample}
        for row in () if partition.is_int8 else sample:  # PyTorch has no int8 trunk.
            outputs = partition.trunk(torch.tensor(load_pixels(row)[0]))
            features = dict(zip(partition.trunk.output_names, outputs, strict=True))
            self._require_agreement(served_logits[row], features)
        if not partition.depth.is_cached:
            return self.session, load_pixels

        store = context.features.load_store(self._model.configs, NO_ROWS, np.union1d(rows, sample))
        tails_session = self._tails_session

        def load_features(row: int) -> list[NDArray[Any]]:
            return [store.gather(name, np.array([row])) for name in tails_session.input_names]

        tolerance = _FLOAT16_TOLERANCE if is_extracted_in_float16(partition, context.device) else _TOLERANCE
        matches_cache = True
        for row in sample:
            arrays = load_features(row)
            logits = tails_session.run(*arrays)[0]
            self._require_agreement(
                logits, dict(zip(tails_session.input_names, map(torch.from_numpy, arrays), strict=True))
            )
            matches_cache &= _is_close(served_logits[row], logits, tolerance)
        # The trunk needn't run again, unless the cache differs from it, as another processor's may.
        return (tails_session, load_features) if matches_cache else (self.session, load_pixels)

    def _require_agreement(self, logits: Floats, features: Mapping[str, torch.Tensor]) -> None:
        with torch.no_grad():
            terms: Sequence[Floats] = [
                tail.ensemble_weights * network(*(features[name] for name in tail.feature_names)).numpy()
                for network, tail in zip(self.networks, self._tails, strict=True)
            ]
        if not _is_close(logits, expected := np.sum(terms, axis=0)):
            raise MtlError(
                f"The exported model's logits differ from the trained network's by up to "
                f"{np.abs(logits - expected).max():.3g}, so it isn't registered. The backbone "
                f"{self.partition.backbone.name} doesn't export to ONNX correctly: choose another."
            )


def _is_close(actual: Floats, expected: Floats, tolerance: float = _TOLERANCE) -> bool:
    return bool(np.abs(actual - expected).max() <= tolerance * max(1.0, float(np.abs(actual).max()) / 10))
