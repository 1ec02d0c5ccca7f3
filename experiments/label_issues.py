"""Measure the suspect labels of `mtl check` on the tutorial's images: clean, and with planted errors."""

import tempfile
from contextlib import chdir
from pathlib import Path

import click
import numpy as np
from measurement import print_table

import mtl_core


@click.command(help=__doc__)
@click.option("--seeds", "seed_count", default=5, show_default=True)
@click.option("--errors", "error_count", default=10, show_default=True)
def main(seed_count, error_count):
    rows = [[0, *count_suspects(0, 0)]]
    rows += [[error_count, *count_suspects(error_count, seed)] for seed in range(seed_count)]
    print_table(["Planted errors", "Of those, listed", "Correct labels listed"], rows)


def count_suspects(error_count, seed):
    """Move `error_count` images to another label's directory. Count the moved and the other suspects."""
    rng = np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        images = sorted(mtl_core.draw_demo("photos").rglob("*.jpg"))
        directories, moved_names = {image.parent for image in images}, set()
        for image in rng.choice(images, error_count, replace=False):
            image.rename(rng.choice(sorted(directories - {image.parent})) / image.name)
            moved_names.add(image.name)
        names = {Path(suspect.path).name for suspect in mtl_core.check("photos").suspects}
    return len(names & moved_names), len(names - moved_names)


if __name__ == "__main__":
    main()
