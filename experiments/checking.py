"""Measure the CPU time to read a dataset, check its images and find duplicates: cold, and then cached."""

import os
import tempfile
import time

import click
from measurement import print_table

from mtl_core.data.loading import load_inventory
from mtl_core.settings.data import DataSettings


@click.command(help=__doc__)
@click.argument("sources", nargs=-1, required=True)
@click.option("--tasks", default="", help="Where the sets need them named.")
def main(sources, tasks):
    rows = []
    for source in sources:
        with tempfile.TemporaryDirectory() as cache_directory:
            os.environ["MTL_CACHE_DIR"] = cache_directory
            image_count, cold_seconds = measure_check(source, tasks)
            _, warm_seconds = measure_check(source, tasks)
        rows.append([source, f"{image_count:,}", f"{cold_seconds:.2f} s", f"{warm_seconds:.2f} s"])
    print_table(["Data", "Images", "First", "Again"], rows)


def measure_check(source, tasks):
    """Return the number of images and the CPU seconds."""
    start_time = time.process_time()
    image_count = len(load_inventory(DataSettings(data=source, tasks=tasks)).rows)
    return image_count, time.process_time() - start_time


if __name__ == "__main__":
    main()
