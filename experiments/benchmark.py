"""Time the default study against one epoch of plain fine-tuning, on all cores. Keep the machine idle.

    python experiments/benchmark.py animals.yaml

The file holds the dataset's `data`, and any other data setting. E is the training pass of one epoch of an
eager fp32 loop over the same backbone. A study is timed from `mlflow run` to the registered model.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import click
from measurement import PROJECT_ROOT, measure_command, print_table, write_peer_table

from mtl_core.data.loading import load_dataset
from mtl_core.models.backbones import load_backbone
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import load_settings
from mtl_core.settings.model import ModelSettings

LABEL_SUFFIX_BY_PRECISION = {"auto": "", "fp32": ", without bfloat16"}


@click.command(help=__doc__)
@click.argument("config", type=click.Path(exists=True, resolve_path=True))
def main(config):
    # Download the weights first, so that no measurement includes the network.
    load_backbone(ModelSettings(), seed=0)
    os.environ["HF_HUB_OFFLINE"] = "1"
    studies = {}
    for precision, suffix in LABEL_SUFFIX_BY_PRECISION.items():
        with tempfile.TemporaryDirectory() as cache_directory:
            for cache_state in "empty", "warm":
                studies[f"{cache_state} cache{suffix}"] = measure_study(config, precision, cache_directory)
    fine_tuning = measure_fine_tuning(config)
    epoch_seconds = json.loads(fine_tuning.stdout.splitlines()[-1])["epoch_seconds"]
    rows = [
        [
            label,
            f"{measurement.wall_seconds:.0f} s",
            f"{measurement.wall_seconds / epoch_seconds:.2f}",
            f"{measurement.peak_memory_gb:.1f} GB",
            epoch_count,
            f"{store_bytes / 1e6:.0f} MB",
        ]
        for label, (measurement, epoch_count, store_bytes) in studies.items()
    ]
    rows.append(["E", f"{epoch_seconds:.0f} s", 1, f"{fine_tuning.peak_memory_gb:.1f} GB", 1, ""])
    print_table(["", "Time", "In E", "Peak memory", "Epochs", "Artifacts"], rows)


def measure_study(config, precision, cache_directory):
    """Run a study in a new store. Return its measurement, its trials' total epochs and the store's size."""
    command = sys.executable, "-m", "mlflow", "run", PROJECT_ROOT, "-e", "tune", "--env-manager", "local"
    parameters = "-P", f"config={config}", "-P", f"precision={precision}"
    with tempfile.TemporaryDirectory() as directory:
        measurement = measure_command(*command, *parameters, cwd=directory, MTL_CACHE_DIR=cache_directory)
        epoch_count = sum(len(json.loads(path.read_text())) for path in Path(directory).rglob("history.json"))
        store_bytes = sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())
    return measurement, epoch_count, store_bytes


def measure_fine_tuning(config):
    script = PROJECT_ROOT / "experiments/peers/fine_tune.py"
    with tempfile.TemporaryDirectory() as directory:
        write_peer_table(load_dataset(load_settings(DataSettings, config, {})), Path(directory, "table.csv"))
        return measure_command(sys.executable, script, "table.csv", 1, cwd=directory)


if __name__ == "__main__":
    main()
