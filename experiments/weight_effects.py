"""Check a study's findings on generated images, where it is known whether a loss weight matters.

    python experiments/weight_effects.py --seeds 10

In `competing`, the frozen features barely hold the task `digit`, so the shared tail has to learn it. They do
hold `colour` and `shape`, whose training labels are noisy, so that their gradients keep competing for the
tail. The weight of `digit` should be significant, and rank first. In `identical`, the three tasks have the
same labels under other names, so no weight changes the training loss, and none should be significant.

Each seed draws new images. `--setting KEY=VALUE` is passed on to each study.
"""

import os
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
import yaml
from measurement import print_table
from PIL import Image, ImageDraw, ImageFont

import mtl_core
from mtl_core.reports.effects import describe_settings

TASKS_BY_CASE = {"competing": "digit:label,colour,shape", "identical": "digit:label,second:label,third:label"}
COLORS = ("red", "green", "blue", "yellow", "magenta", "cyan")
CORNER_COUNTS = (3, 4, 40)
IMAGE_SIZE = 112
LABEL_NOISE = 0.5  # the fraction of training labels of `colour` and `shape` that are drawn at random


@click.command(help=__doc__)
@click.option("--seeds", "seed_count", default=10, show_default=True)
@click.option("--first-seed", default=0, show_default=True)
@click.option("--case", "cases", multiple=True, type=click.Choice(TASKS_BY_CASE), default=list(TASKS_BY_CASE))
@click.option("--rows", "row_count", default=400, show_default=True, help="For training, and for validation.")
@click.option("--setting", "assignments", multiple=True)
def main(seed_count, first_seed, cases, row_count, assignments):
    settings = {"image_size": 84, "hierarchy": "none", "blend": False, "register": False}
    settings |= {key: yaml.safe_load(value) for key, value in (text.split("=", 1) for text in assignments)}
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(directory, 'mlflow.db').as_posix()}"
        for case in cases:
            outcomes = []
            for seed in range(first_seed, first_seed + seed_count):
                table = write_dataset(Path(directory, f"{case}-{seed}"), case, row_count, seed)
                result = mtl_core.tune(table, tasks=TASKS_BY_CASE[case], seed=seed, **settings)
                outcomes.append(classify_findings(result.effects))
                print(f"\n{case}, seed {seed}: {result.trials}, {outcomes[-1]}", flush=True)
                for name, findings in describe_settings(result.effects):
                    print(f"  {name}: {'; '.join(findings)}", flush=True)
            rows.append([case, seed_count, *np.sum(outcomes, axis=0)])
    header = [
        "Case",
        "Studies",
        "A weight is significant",
        "Digit's is, and first of the weights",
        "And of all",
    ]
    print_table(header, rows)


def classify_findings(settings):
    """Return whether the study counts in each of the last three columns of the table."""
    significant = [setting.setting for setting in settings if setting.status == "significant"]
    weights = [name for name in significant if name.startswith("weight.")]
    return bool(weights), weights[:1] == ["weight.digit"], significant[:1] == ["weight.digit"]


def write_dataset(directory, case, row_count, seed):
    """Write `row_count` training images and as many validation images, and return their table's path."""
    directory.mkdir()
    rng, rows = np.random.default_rng(seed), []
    for index, split in enumerate(np.repeat(["train", "val"], row_count)):
        digit, color, corner_count = rng.integers(10), rng.choice(COLORS), rng.choice(CORNER_COUNTS)
        draw_image(rng, digit, str(color), int(corner_count)).save(directory / f"{index}.png")
        if split == "train" and rng.random() < LABEL_NOISE:
            color, corner_count = rng.choice(COLORS), rng.choice(CORNER_COUNTS)
        labels = {"digit": f"d{digit}", "colour": color, "shape": f"s{corner_count}"}
        if case == "identical":
            labels = {"digit": f"d{digit}", "second": f"e{(digit + 3) % 10}", "third": f"f{(digit + 7) % 10}"}
        rows.append({"path": f"{index}.png", "split": split, **labels})
    pd.DataFrame(rows).to_csv(directory / "labels.csv", index=False)
    return directory / "labels.csv"


def draw_image(rng, digit, color, corner_count):
    """Draw a large polygon on noise, and over it a small rotated digit."""
    noise = Image.fromarray(rng.integers(40, 140, (8, 8, 3), dtype=np.uint8))
    image = noise.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BILINEAR)
    circle = (*rng.uniform(38, IMAGE_SIZE - 38, 2).tolist(), rng.uniform(28, 38))
    ImageDraw.Draw(image).regular_polygon(circle, corner_count, rng.uniform(0, 360), fill=color)
    mask = Image.new("L", (40, 40))
    ImageDraw.Draw(mask).text((20, 20), str(digit), 255, ImageFont.load_default(36), "mm", stroke_width=1)
    position = tuple(rng.integers(0, IMAGE_SIZE - 40, 2).tolist())
    image.paste("black", position, mask.rotate(rng.uniform(-25, 25), Image.Resampling.BILINEAR))
    return image


if __name__ == "__main__":
    main()
