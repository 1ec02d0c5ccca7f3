"""Measure time and memory against the number of images, on synthetic images, under a memory limit.

A case is MODEL:IMAGES, such as small:10000. Every study runs the same number of epochs without pruning, so
that only the number of images differs.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import numpy as np
from measurement import measure_command, print_table
from synthetic_shapes import CSV_HEADER, write_images

OPTIONS_BY_MODEL = {
    "default": [],
    "small": ["--backbone", "mobilenetv3_small_100.lamb_in1k", "--image-size", "64"],
}
DEFAULT_CASES = ("default:1000", "default:10000", "small:10000", "small:100000")


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--trials", default=2, show_default=True)
@click.option("--epochs", default=8, show_default=True)
@click.option(
    "--cap",
    "memory_limit_gb",
    default=4.0,
    show_default=True,
    help="Gigabytes. A study that takes more fails.",
)
def main(cases, trials, epochs, memory_limit_gb):
    cases = [parse_case(case) for case in cases or DEFAULT_CASES]
    rows = []
    peaks_by_model = defaultdict(dict)
    with tempfile.TemporaryDirectory() as directory:
        lines = write_images(Path(directory), max(image_count for _, image_count in cases))
        table_path = Path(directory, "table.csv")
        options = "--data", table_path, "--trials", trials, "--no-prune", "--epochs", epochs
        for model, image_count in cases:
            table_path.write_text("\n".join([CSV_HEADER, *lines[:image_count]]))
            measurement, cache_bytes = measure_study([*options, *OPTIONS_BY_MODEL[model]], memory_limit_gb)
            rows.append(format_row(model, image_count, measurement, cache_bytes))
            peaks_by_model[model][image_count] = measurement.peak_memory_gb
            print(*rows[-1], file=sys.stderr)
    print_table(["Model", "Images", "Time", "For each image", "Peak memory", "Cache", "Test accuracy"], rows)
    for model, peak_gb_by_count in peaks_by_model.items():
        min_count, max_count = min(peak_gb_by_count), max(peak_gb_by_count)
        if max_count > min_count:
            slope_kb = (
                1e6 * (peak_gb_by_count[max_count] - peak_gb_by_count[min_count]) / (max_count - min_count)
            )
            print(
                f"\n{model}: the peak grows {slope_kb:.1f} KB an image from {min_count:,} to {max_count:,}."
            )


def parse_case(case):
    model, image_count = case.split(":")
    return model, int(image_count)


def measure_study(options, memory_limit_gb):
    """Run `mtl tune` from an empty cache. Return its measurement and the size of its cached features."""
    command = sys.executable, "-m", "mtl_core", "tune", "--json", *options
    with tempfile.TemporaryDirectory() as directory:
        measurement = measure_command(
            *command, cwd=directory, memory_limit_gb=memory_limit_gb, MTL_CACHE_DIR=directory
        )
        return measurement, sum(path.stat().st_size for path in Path(directory).rglob("*.features"))


def format_row(model, image_count, measurement, cache_bytes):
    accuracy = np.mean([scores["accuracy"] for scores in json.loads(measurement.stdout)["test"].values()])
    return [
        model,
        f"{image_count:,}",
        f"{measurement.wall_seconds:.0f} s",
        f"{1000 * measurement.wall_seconds / image_count:.1f} ms",
        f"{measurement.peak_memory_gb:.2f} GB",
        f"{cache_bytes / 1e9:.2f} GB",
        f"{accuracy:.1%}",
    ]


if __name__ == "__main__":
    main()
