"""Measure the peak memory and CPU time of loading one dataset, as files and as Parquet with embedded images.

Each measurement is a new process that loads the dataset and trains nothing. It needs Linux or macOS.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
from measurement import PROJECT_ROOT, measure_command, print_table

TABLE_BY_FORMAT = {"files": "table.csv", "embedded": "labels.parquet"}


@click.command(help=__doc__)
@click.option("--images", "image_count", default=20_000, show_default=True)
@click.option("--repeats", default=3, show_default=True, help="Warm readings, of which the median is shown.")
@click.option("--only", "step", hidden=True)  # in a subprocess: "write", or the table to load
def main(image_count, repeats, step):
    if not step:
        compare_formats(image_count, repeats)
    elif step == "write":
        write_tables(Path.cwd(), image_count)
    else:
        print_loading_cost(step)


def compare_formats(image_count, repeats):
    samples_by_format = {data_format: [] for data_format in TABLE_BY_FORMAT}
    with tempfile.TemporaryDirectory() as directory:
        run_step("write", "--images", image_count, directory=directory)
        for _ in range(1 + repeats):
            for data_format, table in TABLE_BY_FORMAT.items():
                output = run_step(table, directory=directory, cache_directory=Path(directory, data_format))
                samples_by_format[data_format].append(json.loads(output))
    digests = {sample["digest"] for samples in samples_by_format.values() for sample in samples}
    if len(digests) > 1:
        sys.exit(f"The formats gave different dataset digests: {sorted(digests)}.")
    rows = []
    for cache_state, selection in (("empty", slice(1)), ("warm", slice(1, None))):
        for data_format, samples in samples_by_format.items():
            seconds = statistics.median(sample["seconds"] for sample in samples[selection])
            megabytes = statistics.median(sample["megabytes"] for sample in samples[selection])
            rows.append([cache_state, data_format, f"{seconds:.1f} s", f"{megabytes:.0f} MB"])
    print_table(["Cache", "Form", "Processor time", "Peak memory"], rows)


def run_step(step, *options, directory, cache_directory=""):
    """Run one step of this script in a subprocess, and return its standard output.

    A child's peak memory starts from its parent's, so the parent must not hold the data.
    """
    command = sys.executable, Path(__file__).resolve(), "--only", step, *options
    variables = {"MTL_CACHE_DIR": str(cache_directory), "PYTHONPATH": str(PROJECT_ROOT)}
    return measure_command(*command, cwd=directory, **variables).stdout


def write_tables(directory, image_count):
    from synthetic_shapes import write_shapes_dataset

    table = write_shapes_dataset(directory, image_count)
    images = [{"bytes": (directory / path).read_bytes(), "path": path} for path in table.pop("path")]
    table.assign(image=images).to_parquet(directory / TABLE_BY_FORMAT["embedded"])


def print_loading_cost(table):
    import pandas  # noqa: F401  # Every command imports it, and Arrow with it.

    from mtl_core.data.loading import load_dataset
    from mtl_core.settings.data import DataSettings

    dataset = load_dataset(DataSettings(data=table, group="none"))
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(
        json.dumps({"digest": dataset.digest, "seconds": time.process_time(), "megabytes": peak_bytes / 1e6})
    )


if __name__ == "__main__":
    main()
