"""Measure what pooling an item's images, and adding table inputs, gain on real images.

    python experiments/items.py pooling retina.csv --item patient --tasks age:number,eye
    python experiments/items.py fusion aerial.csv --label land_use

Both take a table with the columns `path` and `split`, and pass any further options to `mtl tune`.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import pandas as pd
from measurement import measure_command, print_table

from mtl_core.settings.loading import get_cache_directory

# The log price, from the values of the two images, a standardized log area, and the effect of a zone.
SCENARIOS = {
    "sum": lambda first, second, area, zone: 0.3 * (first + second) + 0.4 * area + 0.3 * zone,
    "product": lambda first, second, area, zone: 0.1 * (2 + first) * (2 + second) + 0.4 * area,
    "sign": lambda first, second, area, zone: 0.4 * np.sign(area) * (first + second),
    "useless_table": lambda first, second, area, zone: 0.4 * (first + second),
    "useless_images": lambda first, second, area, zone: 0.4 * area + 0.4 * zone,
}
ZONE_COUNT = 50
COMMAND_SETTINGS = {"ignore_unknown_options": True}

table_argument = click.argument("table", type=click.Path(exists=True, resolve_path=True, path_type=Path))
options_argument = click.argument("options", nargs=-1, type=click.UNPROCESSED)


@click.group(help=__doc__)
def main():
    pass


@main.command("pooling", context_settings=COMMAND_SETTINGS)
@table_argument
@click.option("--item", required=True)
@click.option("--seed", "seeds", multiple=True, default=[0, 1, 2], show_default=True)
@options_argument
def measure_pooling(table, item, seeds, options):
    """Compare `--item COLUMN` with `--group COLUMN`, which has the same splits and predicts per image."""
    rows = []
    for seed in seeds:
        per_image, per_item = (
            run_study(table, option, item, "--seed", seed, *options)["test"]
            for option in ("--group", "--item")
        )
        for task, scores in per_item.items():
            rows.append([task, seed, *format_score(per_image[task]), *format_score(scores)])
    print_table(["Task", "Seed", "Per image", "Scored", "With --item", "Scored"], sorted(rows))


@main.command("fusion", context_settings=COMMAND_SETTINGS)
@table_argument
@click.option("--label", required=True, help="The column whose labels get random values.")
@click.option("--scenario", "scenarios", multiple=True, default=list(SCENARIOS), type=click.Choice(SCENARIOS))
@options_argument
def measure_fusion(table, label, scenarios, options):
    """Pair the images into items with a generated price, and compare each source with both."""
    rows = []
    for scenario in scenarios:
        with tempfile.TemporaryDirectory() as directory:
            item_table = Path(directory, "items.csv")
            generate_items(table, label, scenario).to_csv(item_table, index=False)
            columns = "--tasks", "price:number", "--inputs", "area,zone:category", "--group", "none"
            sources = run_study(item_table, *columns, *options)["sources"]
        scores = {name: source["scores"]["price"] for name, source in sources.items()}
        rows.append(
            [
                scenario,
                *(f"{scores[name]['mae']:,.0f}" for name in ("table", "images", "both")),
                *(format_gain(sources[name]["gains"]["price"]) for name in ("table", "images")),
                f"{scores['both']['coverage']:.0%}",
            ]
        )
    header = ["Price", "MAE: table", "images", "both", "Skill gain over table", "over images", "Coverage"]
    print_table(header, rows)


def generate_items(table, label, scenario):
    """Return a row for each pair of images in one split."""
    rng, images = np.random.default_rng(0), pd.read_csv(table).sample(frac=1, random_state=0)
    labels = sorted(set(images[label]))
    values = dict(zip(labels, rng.permutation(np.linspace(-1.7, 1.7, len(labels))), strict=True))
    images = images.assign(
        path=[table.parent / path for path in images.path], value=images[label].map(values)
    )
    pairs = pd.DataFrame(
        (split, first.path, second.path, first.value, second.value)
        for split, rows in images.groupby("split")
        for first, second in zip(rows[::2].itertuples(), rows[1::2].itertuples(), strict=False)
    ).set_axis(["split", "front", "back", "first", "second"], axis=1)
    area, zone = rng.normal(size=len(pairs)), rng.integers(ZONE_COUNT, size=len(pairs))
    log_price = SCENARIOS[scenario](
        pairs.pop("first"), pairs.pop("second"), area, rng.normal(size=ZONE_COUNT)[zone]
    )
    price = 5e5 * np.exp(log_price + rng.normal(0, 0.1, len(pairs)))
    return pairs.assign(area=(150 * np.exp(0.4 * area)).round(), zone=90_000 + zone, price=price.round(-2))


def run_study(table, *options):
    command = sys.executable, "-m", "mtl_core", "tune", "--json", "--data", table, *options
    with tempfile.TemporaryDirectory() as directory:
        return json.loads(
            measure_command(*command, cwd=directory, MTL_CACHE_DIR=str(get_cache_directory())).stdout
        )


def format_score(scores):
    metric = next(name for name in ("mae", "accuracy", "map") if name in scores)
    return f"{metric} {scores[metric]:.3f}", scores["images"]


def format_gain(gain):
    low, high = gain["interval"]
    return f"{100 * gain['value']:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


if __name__ == "__main__":
    main()
