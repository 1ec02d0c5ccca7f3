"""Measure out-of-distribution detection, on foreign images and unseen labels, and selective prediction.

    python experiments/trust.py grocery.yaml --foreign photos/a --foreign photos/b --tail-start 4

The file holds one dataset's `data`, with a test split, and any other setting. Its tasks must be multiclass.
"""

import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import pandas as pd
from measurement import print_table

import mtl_core
from mtl_core.data.readers.image_paths import walk_images
from mtl_core.tasks.risk_coverage import fit_risk_coverage_curve

FOREIGN_IMAGE_COUNT = 60  # from each directory
HALF_SPLIT_COUNT = 200
TARGET_ACCURACY = 0.95
EXISTING_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)


class TaskPredictions(NamedTuple):
    """One task's predictions on its labelled rows."""

    confidence: np.ndarray
    is_correct: np.ndarray
    is_in_distribution: np.ndarray

    def select_rows(self, mask):
        return TaskPredictions(*(values[mask] for values in self))

    def fit_threshold(self, selected_the_model=False):
        """Return the confidence above which the in-distribution rows reach the target accuracy."""
        rows = self.select_rows(self.is_in_distribution)
        groups = np.arange(len(rows.confidence))
        return fit_risk_coverage_curve(
            rows.confidence, rows.is_correct, groups, selected_the_model
        ).get_threshold(TARGET_ACCURACY)

    def accept_above(self, threshold):
        """Return a mask of the rows that need no review."""
        return self.is_in_distribution & (self.confidence > threshold)

    def format_selection(self, is_accepted):
        """Format the coverage and the accuracy of the accepted rows."""
        if not is_accepted.any():
            return "none"
        return f"{is_accepted.mean():.0%}, {self.is_correct[is_accepted].mean():.1%}"


@click.command(help=__doc__)
@click.argument("config", type=EXISTING_PATH)
@click.option(
    "--foreign",
    "foreign_directories",
    multiple=True,
    type=EXISTING_PATH,
    help="A folder of images of something else.",
)
@click.option("--tail-start", type=int, help="Also measure a trunk that ends early.")
@click.option("--trials", type=int, help="Measure a study of so many trials, and not one training run.")
def main(config, foreign_directories, tail_start, trials):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        result = mtl_core.tune(config=config, trials=trials) if trials else mtl_core.train(config=config)
        table = download_splits(result.run_id)
        tasks = list(result.test)
        test_rows, val_rows = (table[table.split == split].reset_index() for split in ("test", "val"))
        test_predictions = mtl_core.predict(result.model_uri, test_rows.path, target_accuracy=TARGET_ACCURACY)

        ood_rows = [["default", *measure_ood_rates(result.model_uri, foreign_directories, test_predictions)]]
        if tail_start:
            early_uri = mtl_core.train(config=config, tail_start=tail_start).model_uri
            early_predictions = mtl_core.predict(early_uri, test_rows.path)
            ood_rows.append(
                [f"start {tail_start}", *measure_ood_rates(early_uri, foreign_directories, early_predictions)]
            )
        print_table(
            ["Flagged", *(path.name for path in foreign_directories), "its own test images"], ood_rows
        )

        # A study's ensemble is refit on the validation rows, so they can't set a threshold.
        val_predictions = None if trials else mtl_core.predict(result.model_uri, val_rows.path)
        print_table(
            ["Task", "Accuracy", "Test: answered, right", "Half to half: and missed", "Validation to test"],
            [
                measure_selective_accuracy(task, test_rows, test_predictions, val_rows, val_predictions)
                for task in tasks
            ],
        )
        if not trials:
            print_unseen_label_rates(table, tasks)


def download_splits(run_id):
    import mlflow  # after mtl_core has turned its telemetry off

    path = mlflow.artifacts.download_artifacts(f"runs:/{run_id}/splits.csv", dst_path=".")
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def measure_ood_rates(model_uri, foreign_directories, test_predictions):
    """Return the formatted rate of `unfamiliar` in a sample of each directory, and then in the test split."""
    samples = [
        np.random.default_rng(0).permutation(list(walk_images(directory)))[:FOREIGN_IMAGE_COUNT]
        for directory in foreign_directories
    ]
    is_ood = mtl_core.predict(model_uri, list(np.concatenate(samples))).unfamiliar.to_numpy()
    flags_by_directory = np.split(is_ood, np.cumsum([len(sample) for sample in samples])[:-1])
    return [
        *(f"{flags.mean():.0%}" for flags in flags_by_directory),
        f"{test_predictions.unfamiliar.mean():.1%}",
    ]


def measure_selective_accuracy(task, test_rows, test_predictions, val_rows, val_predictions):
    """Return a task's table row.

    The model's own threshold is fitted on the test rows. The last two columns score rows that fitted none.
    """
    test = extract_task_predictions(task, test_rows, test_predictions)
    is_accepted = ~test_predictions[f"{task}_review"][test_rows[task] != ""].to_numpy()
    val_to_test = ""
    if val_predictions is not None:
        val = extract_task_predictions(task, val_rows, val_predictions)
        val_to_test = test.format_selection(test.accept_above(val.fit_threshold(selected_the_model=True)))
    return [
        task,
        f"{test.is_correct.mean():.1%}",
        test.format_selection(is_accepted),
        measure_half_splits(test),
        val_to_test,
    ]


def extract_task_predictions(task, rows, predictions):
    is_labelled = rows[task] != ""
    columns = predictions[f"{task}_confidence"], predictions[task] == rows[task], ~predictions.unfamiliar
    return TaskPredictions(*(column[is_labelled].to_numpy() for column in columns))


def measure_half_splits(predictions):
    """Fit a threshold on random halves of the rows, and score the other halves.

    Return the formatted coverage, the accuracy, and the fraction of the splits that missed the target.
    """
    rng = np.random.default_rng(0)
    row_count = len(predictions.confidence)
    samples = []
    for _ in range(HALF_SPLIT_COUNT):
        is_fitted = rng.permutation(row_count) < row_count // 2
        held_out = predictions.select_rows(~is_fitted)
        is_accepted = held_out.accept_above(predictions.select_rows(is_fitted).fit_threshold())
        samples.append((is_accepted.mean(), held_out.is_correct[is_accepted].sum(), is_accepted.sum()))
    coverages, correct_counts, accepted_counts = np.array(samples).T
    accuracy = correct_counts.sum() / max(accepted_counts.sum(), 1)
    miss_rate = np.mean(correct_counts < TARGET_ACCURACY * accepted_counts)
    return f"{coverages.mean():.0%}, {accuracy:.1%}, {miss_rate:.0%}"


def print_unseen_label_rates(table, tasks):
    """Train without a fifth of the labels of the task that has the most, and predict their test images."""
    task = max(tasks, key=lambda name: table[name].nunique())
    is_unseen = table[task].isin(sorted(set(table[task]))[::5])
    table[~is_unseen][["path", *tasks, "split"]].to_csv("fewer.csv", index=False)
    result = mtl_core.train("fewer.csv", tasks=tasks, name="fewer")
    paths = table.path[is_unseen & (table.split == "test")]
    predictions = mtl_core.predict(result.model_uri, paths, target_accuracy=TARGET_ACCURACY)
    rates = [f"{predictions[column].mean():.0%}" for column in ("unfamiliar", f"{task}_review")]
    print_table(["Unseen labels of", "Images", "Unfamiliar", "For review"], [[task, len(paths), *rates]])


if __name__ == "__main__":
    main()
