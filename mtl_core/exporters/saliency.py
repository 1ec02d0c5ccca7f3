"""Saliency maps for the misclassified images in a report, within a small time budget."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from torch import Tensor, from_numpy

from mtl_core.attribution.gradients import LogitTerm, compute_gradient_saliency
from mtl_core.attribution.occlusion import compute_misprediction_saliency
from mtl_core.attribution.saliency import Misprediction, SaliencySource
from mtl_core.ensemble.model import FittedModel
from mtl_core.experiment.context import ExperimentContext
from mtl_core.experiment.plan import NO_ROWS
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.session import OnnxSession
from mtl_core.inference.task import Floats
from mtl_core.models.backend_flags import use_ieee_float32
from mtl_core.models.network import Network

_MAX_GRADIENT_MAPS, _MAX_OCCLUSION_MAPS = 12, 1
_MAX_OCCLUSION_PIXELS = 256**2  # Above this image area, even one occlusion map costs a study seconds.


def create_saliency_source(
    context: ExperimentContext,
    model: FittedModel,
    networks: Sequence[Network],
    session: OnnxSession,
    decoder: Decoder,
) -> SaliencySource:
    """Return a function that computes the maps on demand. `networks` are the members', on the CPU."""
    partitions = [context.partitions.get(config.trunk) for config in model.configs]
    grid, image_size = partitions[0].trunk.grid, partitions[0].spec.image_size
    if not all(grid):
        limit = _MAX_OCCLUSION_MAPS if math.prod(image_size) <= _MAX_OCCLUSION_PIXELS else 0
        return lambda mistakes: compute_misprediction_saliency(
            session, decoder, context.plan.dataset, image_size, mistakes[:limit]
        )

    def compute_patch_maps(mistakes: Sequence[Misprediction]) -> list[Floats]:
        mistakes = mistakes[:_MAX_GRADIENT_MAPS]
        rows = np.array([mistake.row for mistake in mistakes])
        store = context.features.load_store(model.configs, NO_ROWS, rows)
        terms: list[LogitTerm] = []
        for member, network, partition in zip(model.members, networks, partitions, strict=True):
            features = [from_numpy(store.gather(name, rows)) for name in partition.feature_names]
            weights = from_numpy(model.get_logit_weights(member))
            terms.append((partial(_compute_weighted_logits, network, weights), features))
        with use_ieee_float32():
            return compute_gradient_saliency(terms, decoder, mistakes, grid)

    return compute_patch_maps


def _compute_weighted_logits(network: Callable[..., Tensor], weights: Tensor, *features: Tensor) -> Tensor:
    return network(*features) * weights
