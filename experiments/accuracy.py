"""Measure the default study's test accuracy at each stage, on several datasets, as means over seeds.

    python experiments/accuracy.py signs.yaml coffee.yaml --seeds 3

Each file holds one dataset's `data`, and any other setting. Results are saved in `--out`, and reused.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from measurement import measure_command, print_table

from mtl_core.settings.loading import get_cache_directory

HEADER = ["", "Trial 0", "Best trial", "Blend", "Trained again", "By task", "Calibration error: val, test"]


@click.command(help=__doc__)
@click.argument(
    "configs", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.option("--seeds", "seed_count", default=3, show_default=True)
@click.option(
    "--out", "output_directory", default="accuracy", show_default=True, type=click.Path(path_type=Path)
)
def main(configs, seed_count, output_directory):
    output_directory.mkdir(exist_ok=True)
    results_by_dataset = {
        config.stem: [load_or_run_study(config, seed, output_directory) for seed in range(seed_count)]
        for config in configs
    }
    rows = [
        [
            name,
            *format_stage_scores(results),
            format_task_accuracies(results),
            format_calibration_errors(results),
        ]
        for name, results in results_by_dataset.items()
    ]
    all_results = [result for results in results_by_dataset.values() for result in results]
    rows.append(["mean", *format_stage_scores(all_results), "", ""])
    print_table(HEADER, rows)


def load_or_run_study(config, seed, output_directory):
    """Return the JSON result of `mtl tune`, which runs only if no result is saved."""
    result_path = output_directory / f"{config.stem}-{seed}.json"
    if not result_path.exists():
        command = sys.executable, "-m", "mtl_core", "tune", "--json", "--config", config, "--seed", seed
        with tempfile.TemporaryDirectory() as directory:
            result_path.write_text(
                measure_command(*command, cwd=directory, MTL_CACHE_DIR=str(get_cache_directory())).stdout
            )
    return json.loads(result_path.read_text())


def format_stage_scores(results):
    means = np.mean([[stage["score"] for stage in result["stages"]] for result in results], axis=0)
    return [f"{100 * mean:.2f}" for mean in means]


def format_task_accuracies(results):
    means = np.mean(
        [[scores["accuracy"] for scores in result["test"].values()] for result in results], axis=0
    )
    return " / ".join(f"{100 * mean:.1f}" for mean in means)


def format_calibration_errors(results):
    means = [
        np.mean([scores["calibration_error"] for result in results for scores in result[split].values()])
        for split in ("val", "test")
    ]
    return ", ".join(f"{100 * mean:.1f}" for mean in means)


if __name__ == "__main__":
    main()
