"""The posterior probability that a label is wrong, under a uniform label noise model.

An observed label is the true one, or with probability `noise_rate` a uniform draw from the classes. The true
label has the softmax distribution of held-out logits. A model's own errors have moderate logits, which the
temperature explains, so they don't raise the noise rate.
"""

from dataclasses import dataclass

import numpy as np
import scipy  # Loads its subpackages on first use.

from mtl_core.inference.task import Floats, Indices

MIN_ERROR_PROBABILITY = 0.2  # A label is reported if its posterior probability of being wrong reaches this.

_LOG_SCALE_BOUNDS = (-3.0, 2.0)
_NOISE_LOG_ODDS_BOUNDS = (-12.0, 0.0)


@dataclass(frozen=True)
class LabelNoiseModel:
    inverse_temperature: float
    noise_rate: float

    def compute_probabilities(self, logits: Floats) -> Floats:
        """Compute the (rows, classes) distribution of the true labels, before they are observed."""
        return np.asarray(scipy.special.softmax(self.inverse_temperature * logits.astype(np.float64), axis=1))

    def compute_error_probabilities(self, logits: Floats, labels: Indices) -> Floats:
        """Compute the (rows,) posterior probability that each of the observed `labels` is wrong."""
        probabilities, likelihoods = self.compute_likelihoods(logits, labels)
        return np.asarray((1 - probabilities) * self.noise_rate / logits.shape[1] / likelihoods)

    def compute_likelihoods(self, logits: Floats, labels: Indices) -> tuple[Floats, Floats]:
        """Return the probability that each label is the true one, and that it is observed."""
        probabilities = self.compute_probabilities(logits)[np.arange(len(labels)), labels]
        return probabilities, (1 - self.noise_rate) * probabilities + self.noise_rate / logits.shape[1]


def fit_label_noise(logits: Floats, labels: Indices) -> LabelNoiseModel:
    """Fit the temperature and the noise rate to (rows, classes) `logits`, with a Beta(2, 2) prior."""

    def build_model(parameters: Floats) -> LabelNoiseModel:
        return LabelNoiseModel(float(np.exp(parameters[0])), float(scipy.special.expit(parameters[1])))

    def compute_loss(parameters: Floats) -> float:
        model = build_model(parameters)
        _, likelihoods = model.compute_likelihoods(logits, labels)
        return -float(np.log(likelihoods).sum() + np.log(model.noise_rate * (1 - model.noise_rate)))

    bounds = [_LOG_SCALE_BOUNDS, _NOISE_LOG_ODDS_BOUNDS]
    return build_model(scipy.optimize.minimize(compute_loss, np.array([0.0, -3.0]), bounds=bounds).x)
