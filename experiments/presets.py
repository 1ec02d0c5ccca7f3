"""Compare `--preset best` with the default study: its choice, its paired test gain, and its time.

    python experiments/presets.py signs.yaml coffee.yaml
    python experiments/presets.py grocery.yaml --shrink 32 --train-rows 1200 --test-rows 600

Each file holds a dataset's `data`, and any other data setting. Each study starts from an empty cache.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import pandas as pd
from measurement import measure_command, print_table
from paired import format_paired_gains, read_study_scores
from PIL import Image

from mtl_core.data.loading import load_dataset
from mtl_core.settings.data import DataSettings
from mtl_core.settings.loading import load_settings

HEADER = ["", "Selected", "Default", "Best", "Gain by task", "Mean gain", "Default's time", "Best's time"]


@click.command(help=__doc__)
@click.argument(
    "configs", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.option("--shrink", "image_size", type=int, help="Use a sample of the images, resized to this size.")
@click.option("--train-rows", default=1200, show_default=True, help="The training rows of that sample.")
@click.option("--test-rows", default=600, show_default=True, help="The test rows of that sample.")
@click.option("--seed", default=0, show_default=True)
def main(configs, image_size, train_rows, test_rows, seed):
    rows = []
    for config in configs:
        with tempfile.TemporaryDirectory() as directory:
            options = ["--config", config]
            if image_size:
                row_counts = {"train": train_rows, "test": test_rows}
                options = [
                    "--data",
                    write_shrunk_sample(config, image_size, row_counts, seed, Path(directory)),
                ]
            rows.append([config.stem, *compare_presets([*options, "--seed", seed], Path(directory))])
    print_table(HEADER, rows)


def write_shrunk_sample(config, image_size, row_counts, seed, directory):
    """Write a sample of each split in `row_counts` as small PNG files, and return its table's path."""
    dataset = load_dataset(load_settings(DataSettings, config, {}))
    cells = {task.name: column for task, column in zip(dataset.tasks, dataset.cells, strict=True)}
    table = pd.DataFrame({"path": [image.path for image in dataset.images], **cells, "split": dataset.splits})
    table = pd.concat(
        table[table.split == split].sample(frac=1, random_state=seed).head(count)
        for split, count in row_counts.items()
    )
    for row, path in table.path.items():
        image = Image.open(path).convert("RGB").resize((image_size, image_size), Image.Resampling.LANCZOS)
        image.save(directory / f"{row}.png")
    table.assign(path=[f"{row}.png" for row in table.index]).to_csv(directory / "table.csv", index=False)
    return directory / "table.csv"


def compare_presets(options, directory):
    """Run a study with each preset, and return the cells of their row."""
    scores, times = [], []
    for preset in ("default", "best"):
        (study_directory := directory / preset).mkdir()
        measurement = measure_command(
            *(sys.executable, "-m", "mtl_core", "tune", "--json", "--preset", preset, *options),
            cwd=study_directory,
            MTL_CACHE_DIR=str(study_directory / "cache"),
        )
        result = json.loads(measurement.stdout)
        scores.append(read_study_scores(result))
        times.append(f"{measurement.wall_seconds:.0f} s")
    selection = result["backbone_selection"]
    click.echo(json.dumps(selection), err=True)
    return [f"{selection['backbone']}, {selection['image_size']} px", *format_paired_gains(*scores), *times]


if __name__ == "__main__":
    main()
