"""Gradient × input saliency on cached patch tokens, at the cost of one backward pass through each tail."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mtl_core.attribution.saliency import Misprediction
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Floats
from mtl_core.tasks import get_evidence

# As a fraction of the image's edge. One patch's attribution is noisy, and adjacent patches are redundant.
_BLUR_SIGMA = 1 / 14

# A function from features to one ensemble member's term of the (B, outputs) logits, and those features.
type LogitTerm = tuple[Callable[..., Tensor], Sequence[Tensor]]


def compute_gradient_saliency(
    terms: Sequence[LogitTerm],
    decoder: Decoder,
    mispredictions: Sequence[Misprediction],
    grid: tuple[int, ...],
) -> list[Floats]:
    """Compute a saliency map of shape `grid` for each misprediction; the features have a row for each.

    A patch's saliency is, to first order, the support that the prediction loses if the patch is replaced
    by the image's mean patch.
    """
    outputs = decoder.split_logits(
        np.array([misprediction.logits for misprediction in mispredictions], np.float64)
    )
    task_indices = [misprediction.task_index for misprediction in mispredictions]
    directions = [np.zeros_like(task_outputs) for task_outputs in outputs]
    for image_index, task_index in enumerate(task_indices):
        task, reference = decoder.tasks[task_index], outputs[task_index][image_index]
        calibration = decoder.calibrations.get(task.name, {})
        directions[task_index][image_index] = get_evidence(task).compute_direction(
            task, calibration, reference
        )
    token_attributions = _compute_token_attributions(terms, np.hstack(directions))
    patch_attributions = token_attributions[:, -grid[0] * grid[1] :]  # Register tokens precede the patches.

    saliency_maps = []
    for image_index, task_index in enumerate(task_indices):
        task, reference = decoder.tasks[task_index], outputs[task_index][image_index]
        calibration = decoder.calibrations.get(task.name, {})
        direction = directions[task_index][image_index]
        # Row 0 is unperturbed, and row i + 1 has patch i replaced.
        shifts = np.outer([0, *patch_attributions[image_index]], direction / (direction @ direction))
        support = get_evidence(task).compute_support(task, calibration, reference, reference - shifts)
        support_drop = (support[0] - support[1:]).clip(0)  # Opposite signs would cancel in the blur.
        saliency_maps.append(
            _build_blur_matrix(grid[0]) @ support_drop.reshape(grid) @ _build_blur_matrix(grid[1])
        )
    return saliency_maps


def _compute_token_attributions(terms: Sequence[LogitTerm], directions: Floats) -> Floats:
    """Compute the (B, tokens) effect of each token's deviation from the mean token along `directions`."""
    attributions = []
    for forward, features in terms:
        inputs = [feature.float().requires_grad_() if feature.dim() == 3 else feature for feature in features]
        token_inputs = [feature for feature in inputs if feature.dim() == 3]
        with torch.enable_grad():
            gradients = torch.autograd.grad(
                forward(*inputs), token_inputs, torch.from_numpy(directions).float()
            )
        for gradient, tokens in zip(gradients, map(Tensor.detach, token_inputs), strict=True):
            attributions.append(torch.linalg.vecdot(gradient, tokens - tokens.mean(dim=1, keepdim=True)))
    return torch.stack(attributions).sum(dim=0).numpy()


def _build_blur_matrix(length: int) -> Floats:
    """Build the symmetric (length, length) matrix of an unnormalized one-dimensional Gaussian blur."""
    positions = np.arange(length) / length
    return np.asarray(np.exp(-(((positions[:, None] - positions) / _BLUR_SIGMA) ** 2) / 2))
