"""A loss, a metric, a callback and a sampler of one's own. `study.yaml` names them, and has the command."""

import math

import numpy as np
import optuna
import torch
from torch.nn.functional import cross_entropy


class PolyLoss(torch.nn.Module):
    """The cross-entropy plus epsilon * (1 - p), where p is the probability of the target."""

    def __init__(self, epsilon=1.0):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, logits, targets):
        losses = cross_entropy(logits, targets, reduction="none")
        return losses + self.epsilon * (1 - torch.exp(-losses))


def compute_worst_recall(y_true, y_pred):
    """Return the recall of the class that is recognized least often."""
    return min(np.mean(y_pred[y_true == label] == label) for label in np.unique(y_true))


class WeightNormLogger:
    """Logs the norm of the trainable weights after each epoch."""

    def on_epoch_end(self, event):
        norms = [parameter.detach().norm().item() for parameter in event.network.parameters()]
        return {"weight_norm": math.hypot(*norms)}


class LocalSampler(optuna.samplers.RandomSampler):
    """Draws each float near the best trial's value, and anything else at random."""

    def __init__(self, spread=0.2, seed=None):
        super().__init__(seed)
        self.spread = spread

    def sample_independent(self, study, trial, param_name, param_distribution):
        draw = super().sample_independent(study, trial, param_name, param_distribution)
        complete = study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        if not complete or not isinstance(param_distribution, optuna.distributions.FloatDistribution):
            return draw
        best_value = study.best_params.get(param_name, draw)
        return best_value + self.spread * (draw - best_value)
