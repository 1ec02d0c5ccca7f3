"""Measure a round of `mtl select` with its features cached, on generated pools of several sizes.

The images are tiny, which speeds up only the first, unmeasured round: a cached embedding has a fixed width.
"""

import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from measurement import measure_command, print_table
from PIL import Image

LABELED_COUNT, CLASS_COUNT = 100, 10


@click.command(help=__doc__)
@click.argument("pool_sizes", nargs=-1, required=True, type=int)
def main(pool_sizes):
    rows = []
    for pool_size in pool_sizes:
        with tempfile.TemporaryDirectory() as directory:
            write_images(Path(directory), pool_size)
            command = sys.executable, "-m", "mtl_core", "select", "--data", "labels.csv", "--pool", "images"
            for _ in range(2):
                result = measure_command(
                    *command, "--image-size", 28, cwd=directory, MTL_CACHE_DIR=str(Path(directory, "cache"))
                )
        rows.append([f"{pool_size:,}", f"{result.cpu_seconds:.1f} s", f"{result.peak_memory_gb:.2f} GB"])
    print_table(["Pool", "Processor time", "Peak memory"], rows)


def write_images(directory, pool_size):
    rng = np.random.default_rng(0)
    (directory / "images").mkdir()
    for index in range(LABELED_COUNT + pool_size):
        Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
            directory / f"images/{index}.png"
        )
    lines = (f"images/{index}.png,class_{index % CLASS_COUNT}\n" for index in range(LABELED_COUNT))
    (directory / "labels.csv").write_text("".join(["path,label\n", *lines]))


if __name__ == "__main__":
    main()
