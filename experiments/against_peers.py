"""Compare the default study with its peers, each run to completion on one core: time, memory and accuracy.

    python experiments/against_peers.py signs.yaml --ludwig ENV/bin/python --autogluon OTHER_ENV/bin/python

The file holds the dataset's `data`, and any other data setting. Time is CPU time, and mtl-core starts from an
empty cache. A peer that saves its predictions also gets paired 95% intervals. Results are saved in `--out`,
and reused.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
from measurement import PROJECT_ROOT, measure_command, print_table, write_peer_table
from paired import format_paired_gains, read_peer_scores, read_study_scores

from mtl_core.data.loading import load_dataset
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import load_settings
from mtl_core.settings.model import DEFAULT_BACKBONE

MTL_CORE = "mtl-core"
PEER_COMMANDS = {  # the script, the epochs, and further arguments
    "tuned-fine-tune": ["tuned_fine_tune.py", 20],
    "fine-tune": ["fine_tune.py", 8, DEFAULT_BACKBONE, 2e-5, "bf16"],
    "resnet18": ["fine_tune.py", 8, "resnet18.tv_in1k", 5e-4, "bf16"],
    "probe": ["linear_probe.py", 0],
    "ludwig": ["with_ludwig.py", 20],
    "autogluon": ["with_autogluon.py", 0],
    "autogluon-medium": ["with_autogluon.py", 0, "medium_quality"],
}
METHODS = (MTL_CORE, *PEER_COMMANDS)
INTERPRETER_PATH = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("config", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--ludwig", type=INTERPRETER_PATH, help="The Python of an environment with ludwig.")
@click.option(
    "--autogluon", type=INTERPRETER_PATH, help="The Python of an environment with autogluon.multimodal."
)
@click.option("--only", "selected_methods", multiple=True, type=click.Choice(METHODS), help="Run only these.")
@click.option("--wall-time", "use_wall_time", is_flag=True, help="Use every core, and measure wall time.")
@click.option(
    "--out", "output_directory", default="peers", show_default=True, type=click.Path(path_type=Path)
)
def main(config, selected_methods, use_wall_time, output_directory, **peer_interpreters):
    output_directory.mkdir(exist_ok=True)
    results = {}
    for method in METHODS:
        interpreter = peer_interpreters.get(method.partition("-")[0], Path(sys.executable))
        result_path = output_directory / f"{config.stem}-{method}.json"
        if interpreter and not result_path.exists() and method in (selected_methods or METHODS):
            result = measure_method(method, interpreter.absolute(), config, use_wall_time)
            result_path.write_text(json.dumps(result))
        if result_path.exists():
            results[method] = json.loads(result_path.read_text())
    rows = [format_row(method, result) for method, result in results.items()]
    print_table([config.stem, "Time", "Peak memory", "Accuracy by task", "Mean"], rows)
    scores = {
        method: pd.DataFrame(result["scores"]) for method, result in results.items() if result["scores"]
    }
    if (study_scores := scores.pop(MTL_CORE, None)) is not None and scores:
        rows = [[method, *format_paired_gains(table, study_scores)] for method, table in scores.items()]
        print_table([config.stem, "Its accuracy", MTL_CORE, "Our gain by task", "Our mean gain"], rows)


def measure_method(method, interpreter, config, use_wall_time):
    """Run one method, and return its time, its peak memory, each task's accuracy and any per-image scores."""
    with tempfile.TemporaryDirectory() as directory:
        if method == MTL_CORE:
            arguments = ["-m", "mtl_core", "tune", "--json", "--config", config]
        else:
            script, *options = PEER_COMMANDS[method]
            write_peer_table(
                load_dataset(load_settings(DataSettings, config, {})), Path(directory, "table.csv")
            )
            arguments = [PROJECT_ROOT / "experiments/peers" / script, "table.csv", *options]
        variables = {"MTL_CACHE_DIR": str(Path(directory, "cache"))}
        variables |= {} if use_wall_time else {"OMP_NUM_THREADS": "1"}
        measurement = measure_command(interpreter, *arguments, cwd=directory, **variables)
        if method == MTL_CORE:
            result = json.loads(measurement.stdout)
            accuracies = [scores["accuracy"] for scores in (result["test"] or result["val"]).values()]
            scores = read_study_scores(result).to_dict()
        else:
            accuracies = json.loads(measurement.stdout.splitlines()[-1])["accuracy"]
            predictions_path = Path(directory, "predictions.csv")
            scores = read_peer_scores(predictions_path).to_dict() if predictions_path.exists() else None
    return {
        "seconds": measurement.wall_seconds if use_wall_time else measurement.cpu_seconds,
        "gigabytes": measurement.peak_memory_gb,
        "accuracy": accuracies,
        "scores": scores,
    }


def format_row(method, result):
    return [
        method,
        f"{result['seconds']:,.0f} s",
        f"{result['gigabytes']:.1f} GB",
        " / ".join(f"{100 * accuracy:.1f}" for accuracy in result["accuracy"]),
        f"{100 * np.mean(result['accuracy']):.1f}",
    ]


if __name__ == "__main__":
    main()
