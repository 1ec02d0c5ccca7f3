import numpy as np
import pytest

from mtl_core.statistics.label_noise import MIN_ERROR_PROBABILITY, fit_label_noise


def simulate_labels(noise_rate):
    """Return the logits of a calibrated model with 85% accuracy, the true labels and the observed ones."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 5, (3000, 4))
    true_labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return (
        logits,
        true_labels,
        np.where(rng.random(3000) < noise_rate, rng.integers(4, size=3000), true_labels),
    )


@pytest.mark.parametrize("noise_rate", [0, 0.05, 0.2])
def test_fit_recovers_noise_rate_and_temperature(noise_rate):
    logits, _, labels = simulate_labels(noise_rate)
    model = fit_label_noise(logits / 2, labels)
    assert model.noise_rate == pytest.approx(noise_rate, abs=0.02)
    assert model.inverse_temperature == pytest.approx(2, rel=0.15)


def test_model_errors_on_clean_labels_are_not_reported():
    logits, _, labels = simulate_labels(0)
    probabilities = fit_label_noise(logits, labels).compute_error_probabilities(logits, labels)
    assert (probabilities >= MIN_ERROR_PROBABILITY).sum() < (logits.argmax(axis=1) != labels).sum() / 50


def test_error_probabilities_sum_to_error_count():
    logits, true_labels, labels = simulate_labels(0.1)
    probabilities = fit_label_noise(logits, labels).compute_error_probabilities(logits, labels)
    assert probabilities.sum() == pytest.approx((labels != true_labels).sum(), rel=0.15)
