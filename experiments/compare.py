"""Compare single-task with multi-task training, and the loss weightings, as means over seeds."""

import os
import tempfile
from contextlib import chdir
from pathlib import Path

import click
import numpy as np
from measurement import print_table

import mtl_core

EXISTING_PATH = click.Path(exists=True, resolve_path=True)


@click.command(help=__doc__)
@click.option("--data", type=EXISTING_PATH, required=True)
@click.option("--val", type=EXISTING_PATH)
@click.option("--test", type=EXISTING_PATH)
@click.option("--config", type=EXISTING_PATH, help="A recipe. By default, the default model.")
@click.option("--weightings", default="uncertainty,upgrad,pcgrad,cagrad", show_default=True)
@click.option("--seeds", "seed_count", default=1, show_default=True)
def main(weightings, seed_count, **options):
    def measure_accuracies(name, **overrides):
        """Return each task's mean accuracy over the seeds. Any loss weights in `--config` are ignored."""
        results = [
            mtl_core.train(**options, **overrides, weights={}, name=name, seed=seed)
            for seed in range(seed_count)
        ]
        scores_by_seed = [result.test or result.val for result in results]
        return {
            task: np.mean([scores[task].accuracy for scores in scores_by_seed]) for task in scores_by_seed[0]
        }

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(directory).as_posix()}/mlflow.db"
        equal_weights = measure_accuracies("together")
        tasks = list(equal_weights)
        single_task = {
            task: measure_accuracies(f"alone {index}", tasks=[task])[task] for index, task in enumerate(tasks)
        }
        accuracies_by_method = {"each task alone": single_task, "together, equal weights": equal_weights}
        for weighting in filter(None, weightings.split(",")):
            accuracies_by_method[f"together, {weighting}"] = measure_accuracies(
                "together", weighting=weighting
            )
    rows = [
        format_row(method, list(accuracies.values())) for method, accuracies in accuracies_by_method.items()
    ]
    print_table(["", *tasks, "Mean"], rows)


def format_row(method, accuracies):
    return [method, *(f"{100 * accuracy:.1f}" for accuracy in (*accuracies, np.mean(accuracies)))]


if __name__ == "__main__":
    main()
