"""Simulations with a known truth. `python -m tests.statistics.simulations [NAME...]` prints their tables."""

import sys

import numpy as np
from scipy.special import expit, ndtr

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.task import Task
from mtl_core.statistics.intervals import compute_accuracy_interval
from mtl_core.statistics.ood import fit_ood_detector
from mtl_core.tasks import Targets
from mtl_core.tasks.multilabel.metrics import (
    compute_macro_f1,
    compute_mean_average_precision,
    compute_micro_f1,
)
from mtl_core.tasks.regression.intervals import compute_r2
from mtl_core.tasks.regression.target_transform import fit_target_transform
from mtl_core.tasks.risk_coverage import compute_accuracy_bounds
from mtl_core.tasks.scoring import align_outputs, score_tasks
from tests.data.splits.samples import make_sample, split_samples

POPULATION_SIZE = 200_000
# Each maps a latent variable, which is about standard normal, to targets.
TARGET_DISTRIBUTIONS = {
    "normal": lambda latent: 50 + 10 * latent,
    "log-normal": lambda latent: np.exp(5 + 1.5 * latent),
    "uniform": ndtr,
    "exponential": lambda latent: -np.log(ndtr(-latent)),
    "Pareto": lambda latent: ndtr(-latent) ** -0.4,
    "left-skewed": lambda latent: -np.exp(0.8 * latent),
    "mostly zero": lambda latent: np.floor(np.exp(1.2 * latent - 0.7)),
    "1% outliers": lambda latent: 50 + 10 * latent,  # and `simulate_regression` multiplies those by 100
}
# The prior log odds of each tag, and the standard deviation of the model's outputs.
TAG_DISTRIBUTIONS = {
    "6 tags, one very rare": ((0.0, -1.0, -2.0, -3.0, -4.0, -6.0), 2.0),
    "4 frequent tags": ((0.0, -0.5, -1.0, -1.5), 3.0),
    "20 tags, weak model": (tuple(np.linspace(-1, -4.5, 20)), 1.0),
    "20 tags, strong model": (tuple(np.linspace(-3, -11, 20)), 5.0),
    "40 rare tags": (tuple(np.linspace(-4, -6, 40)), 2.5),
}


def sample_normal(rng, groups, *shape):
    """Sample a standard normal array for each row. Rows of one group have correlation 1/2."""
    shared = rng.normal(size=(groups.max() + 1, *shape))[groups]
    return (shared + rng.normal(size=shared.shape)) / np.sqrt(2)


def score_outputs(task, outputs, values, groups):
    targets = Targets(values, np.ones(len(values), bool), task.labels)
    return score_tasks(align_outputs(Decoder((task,)), outputs, [targets]), groups)[task.name]


def summarize_coverage(results):
    """Return, by metric, the coverage of the reported intervals and the fraction that was reported.

    Each of `results` is a task's scores, and the true value of each metric.
    """
    summary = {}
    for metric in results[0][1]:
        is_covered = [
            interval[0] <= truth[metric] <= interval[1]
            for scores, truth in results
            if (interval := getattr(scores, f"{metric}_interval"))
        ]
        summary[metric] = (np.mean(is_covered) if is_covered else np.nan, len(is_covered) / len(results))
    return summary


def simulate_regression(distribution, row_count, group_size=1, repeats=200, train_count=None):
    """Simulate test sets beside training sets of `train_count` rows, or of 70 / 15 times their size."""
    rng, to_targets = np.random.default_rng(1), TARGET_DISTRIBUTIONS[distribution]

    def sample_rows(groups):
        latent, noise = sample_normal(rng, groups, 2).T
        factors = np.where(rng.random(len(groups)) < 0.01, 100, 1) if distribution == "1% outliers" else 1
        return to_targets(latent), factors * to_targets(latent + 0.5 * noise)

    all_predictions, all_targets = sample_rows(np.arange(POPULATION_SIZE))
    groups, results = np.arange(row_count) // group_size, []
    for _ in range(repeats):
        transform = fit_target_transform(
            sample_rows(np.arange(train_count or row_count * 70 // 15) // group_size)[1]
        )
        clipped = all_predictions.clip(transform.minimum, transform.maximum)
        truth = {"mae": np.abs(clipped - all_targets).mean(), "r2": compute_r2(clipped, all_targets)}
        predictions, targets = sample_rows(groups)
        task = Task("x", (), "number", tuple(transform))
        outputs = transform.apply(predictions)[:, None]
        results.append((score_outputs(task, outputs, targets, groups), truth))
    return summarize_coverage(results)


def simulate_multilabel(distribution, row_count, group_size=1, repeats=200):
    rng, (priors, output_scale) = np.random.default_rng(1), TAG_DISTRIBUTIONS[distribution]
    task = Task("x", tuple(map(str, range(len(priors)))), "set", priors)

    def sample_rows(groups):
        outputs = output_scale * sample_normal(rng, groups, len(priors))
        return outputs, ndtr(sample_normal(rng, groups, len(priors))) < expit(outputs + priors)

    outputs, targets = sample_rows(np.arange(POPULATION_SIZE))
    weights, predictions = np.ones((1, POPULATION_SIZE)), outputs + priors > 0
    truth = {
        "map": compute_mean_average_precision(outputs, targets, weights)[0],
        "f1": compute_micro_f1(predictions, targets, weights)[0],
        "macro_f1": compute_macro_f1(predictions, targets, weights)[0],
    }
    groups = np.arange(row_count) // group_size
    return summarize_coverage(
        [(score_outputs(task, *sample_rows(groups), groups), truth) for _ in range(repeats)]
    )


def simulate_bound_failures(accuracy_function, row_count, group_size=1, repeats=1000):
    """Return how often any bound of the report's table exceeds its true accuracy. Confidence is uniform."""
    rng, groups, failure_count = np.random.default_rng(1), np.arange(row_count) // group_size, 0
    for _ in range(repeats):
        confidences, draws = ndtr(sample_normal(rng, groups, 2).T)
        bounds = compute_accuracy_bounds(confidences, draws < accuracy_function(confidences), groups)
        failure_count += any(
            bound is not None and bound > accuracy_function(np.linspace(threshold, 1, 501)).mean()
            for threshold, bound in bounds.items()
        )
    return failure_count / repeats


def simulate_false_flags(row_count, group_size=1, is_trunk_frozen=True, repeats=200):
    """Return, for each simulated dataset, the fraction of new rows that the OOD detector flags."""
    rng, width, rates = np.random.default_rng(1), 64, []
    scales = np.arange(1, width + 1) ** -0.5

    def sample_features(groups):
        radii = np.exp(0.25 * rng.normal(size=(groups.max() + 1, 1)))[groups]
        return 3 + radii * scales * sample_normal(rng, groups, width)

    train_groups = np.arange(round(0.7 * row_count)) // group_size
    held_out_groups = np.arange(round((0.15 if is_trunk_frozen else 0.3) * row_count)) // group_size
    for _ in range(repeats):
        detector = fit_ood_detector(
            sample_features(train_groups),
            sample_features(held_out_groups),
            held_out_groups + row_count,
            train_groups if is_trunk_frozen else None,
        )
        rates.append(np.mean(detector.compute_scores(sample_features(np.arange(500))) > 1))
    return np.array(rates)


def make_label_frequencies(tail):
    """Return the probability of each label: Zipf's law with exponent `tail`, or a uniform 30% tail."""
    if tail == "uniform":
        return np.r_[np.full(3, 0.7 / 3), np.full(100_000, 0.3 / 100_000)]
    weights = np.arange(1, 5001) ** -float(tail)
    return weights / weights.sum()


def simulate_long_tail(tail, row_count, repeats=200):
    """Return the coverage and the bias of the test accuracy, on splits that are drawn as in a run.

    The model's recall of a label with k training rows is k / (k + 1).
    """
    rng, frequencies, is_covered, errors = np.random.default_rng(1), make_label_frequencies(tail), [], []
    for seed in range(repeats):
        labels = rng.choice(len(frequencies), row_count, p=frequencies)
        samples = [make_sample(index, f"species {label}") for index, label in enumerate(labels)]
        dataset = split_samples(samples, split_seed=seed)
        labels = labels[list(dataset.inventory_indices)]
        train_counts = np.bincount(labels[dataset.splits == "train"], minlength=len(frequencies))
        recalls, test_labels = train_counts / (train_counts + 1), labels[dataset.splits == "test"]
        is_correct, truth = rng.random(len(test_labels)) < recalls[test_labels], recalls @ frequencies
        low, high = compute_accuracy_interval(is_correct, np.arange(len(is_correct)))
        is_covered.append(low <= truth <= high)
        errors.append(is_correct.mean() - truth)
    return np.mean(is_covered), np.mean(errors)


def print_coverage_table(simulate, distributions, min_row_count=30):
    for distribution in distributions:
        for row_count, group_size in ((min_row_count, 1), (80, 1), (500, 1), (200, 5)):
            cells = (
                f"{metric} {coverage:.1%} ({reported:.0%} reported)"
                for metric, (coverage, reported) in simulate(distribution, row_count, group_size).items()
            )
            print(
                f"{distribution}, {row_count} rows in groups of {group_size}: {', '.join(cells)}", flush=True
            )


def print_bound_table():
    functions = {"constant": lambda x: np.full_like(x, 0.8), "rising": lambda x: 1 - 0.5 * (1 - x) ** 2}
    for name, function in (functions | {"calibrated": lambda x: x}).items():
        for row_count, group_size in ((80, 1), (1000, 1), (5000, 1), (500, 5)):
            failure_rate = simulate_bound_failures(function, row_count, group_size)
            print(f"{name}, {row_count} rows in groups of {group_size}: {failure_rate:.1%} fail")


def print_false_flag_table():
    for row_count, group_size in ((30, 1), (80, 1), (80, 4), (300, 1), (1000, 1)):
        for is_trunk_frozen in (True, False):
            rates = simulate_false_flags(row_count, group_size, is_trunk_frozen)
            print(
                f"{row_count} rows in groups of {group_size}, frozen {is_trunk_frozen}: "
                f"mean {rates.mean():.1%}, 95th percentile {np.quantile(rates, 0.95):.1%}"
            )


def print_long_tail_table():
    for tail in ("uniform", 1.0, 1.3, 2.0):
        for row_count in (200, 1000):
            coverage, bias = simulate_long_tail(tail, row_count)
            print(
                f"{tail}, {row_count} rows: coverage {coverage:.1%}, bias {100 * bias:+.1f} points",
                flush=True,
            )


if __name__ == "__main__":
    tables = {
        "numbers": lambda: print_coverage_table(simulate_regression, TARGET_DISTRIBUTIONS, 50),
        "sets": lambda: print_coverage_table(simulate_multilabel, TAG_DISTRIBUTIONS),
        "bounds": print_bound_table,
        "unfamiliar": print_false_flag_table,
        "rare-labels": print_long_tail_table,
    }
    for table_name in sys.argv[1:] or tables:
        tables[table_name]()
