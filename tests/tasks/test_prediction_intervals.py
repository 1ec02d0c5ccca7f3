import numpy as np
import pytest

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.postprocessing.regression import TargetTransform
from mtl_core.tasks import get_task_type_by_name
from mtl_core.tasks.scoring import align_outputs, calibrate_decoder, score_tasks

# The true value, from a uniform factor that the model knows and normal noise that it doesn't.
SCENARIOS = {
    "constant_noise": lambda known, noise: 10 * known + noise,
    "growing_noise": lambda known, noise: 10 * known + (0.15 + 1.5 * known) * noise,
    "shrinking_noise": lambda known, noise: 10 * known + (1.65 - 1.5 * known) * noise,
    "noisy_middle": lambda known, noise: 10 * known + (0.3 + 4 * known * (1 - known)) * noise,
    "price": lambda known, noise: 2e5 * np.exp(2.5 * known + (0.08 + 0.4 * known**2) * noise),
    "price_with_additive_noise": lambda known, noise: 2e5 * np.exp(3 * known) + 5e4 * noise,
}


def simulate_intervals(scenario, calibration_count, seed):
    """Return the predictions for 2,000 new rows, their targets, and their scores."""
    rng, task_type = np.random.default_rng(seed), get_task_type_by_name("number")
    known = rng.random(calibration_count + 2000)
    values = SCENARIOS[scenario](known, rng.normal(size=len(known)))
    cells = list(map(repr, values.tolist()))
    task = task_type.create_task("y", cells)
    logits = TargetTransform(*task.constants).apply(SCENARIOS[scenario](known, 0))[:, None]
    targets, (old, new) = (
        task_type.build_targets(task, cells),
        np.split(np.arange(len(known)), [calibration_count]),
    )
    decoder = calibrate_decoder(Decoder((task,)), logits[old], [targets[old]])
    return decoder.decode(logits[new]), values[new], align_outputs(decoder, logits[new], [targets[new]])


def compute_coverage_by_fifth(scenario, calibration_count, seed):
    table, values, _ = simulate_intervals(scenario, calibration_count, seed)
    is_covered = ((table.y_low <= values) & (values <= table.y_high)).to_numpy()
    return is_covered[np.argsort(table.y)].reshape(5, -1).mean(axis=1)


@pytest.mark.parametrize("calibration_count", [75, 400])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_intervals_cover_every_fifth_of_the_predictions(scenario, calibration_count):
    coverage = np.mean(
        [compute_coverage_by_fifth(scenario, calibration_count, seed) for seed in range(8)], axis=0
    )
    assert coverage.min() >= 0.8
    assert coverage.mean() == pytest.approx(0.9, abs=0.03)


def test_reported_width_is_the_median_of_the_served_intervals():
    table, _, outputs = simulate_intervals("price", 100, 0)
    scores = score_tasks(outputs, np.arange(len(table)))["y"]
    assert scores.interval_width == pytest.approx((table.y_high - table.y_low).median())
