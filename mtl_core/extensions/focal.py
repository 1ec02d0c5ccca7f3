"""Focal loss (Lin et al., 2017), written as a user would write a `Loss`."""

from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


class FocalLoss(nn.Module):
    """Scales the cross-entropy by (1 - p) ** gamma, where p is the probability of the target."""

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        if gamma < 0:
            raise ValueError(f"gamma is {gamma}; expected at least 0.")
        self.gamma = gamma

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the (B,) losses of a multiclass or a multilabel task."""
        if outputs.dim() == 1:
            raise ValueError("focal needs a classification task. Name the tasks, as in --loss TASK=focal.")
        if targets.dim() == 1:
            return self._modulate(cross_entropy(outputs, targets, reduction="none"))
        losses = self._modulate(binary_cross_entropy_with_logits(outputs, targets, reduction="none"))
        return losses.sum(dim=1).div(targets.shape[1] ** 0.5)  # the scale of the default multilabel loss

    def _modulate(self, losses: Tensor) -> Tensor:
        # At p = 1, the gradient of the power is infinite for gamma < 1.
        return losses * (-losses).expm1().neg().clamp(min=1e-12).pow(self.gamma)
