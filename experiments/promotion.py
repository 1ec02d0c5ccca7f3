"""Measure how often a model that differs only in its seed is promoted, and whether one on 3x the data is.

    python experiments/promotion.py signs.yaml

The file names a dataset's table and tasks. The table's own splits are pooled. The champion and the retrained
models use a third of its rows, or of its groups. The last version uses all of them.
"""

import os
import tempfile
from contextlib import chdir
from pathlib import Path

import click
import numpy as np
import pandas as pd
import yaml
from measurement import print_table

import mtl_core
from mtl_core.runtime.formatting import format_percent, format_percentage_points


@click.command(help=__doc__)
@click.argument("config", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--retrains", "retrain_count", default=20, show_default=True)
def main(config, retrain_count):
    settings = yaml.safe_load(config.read_text())
    table_path = config.parent / settings["data"]
    table = pd.read_csv(table_path, dtype=str, keep_default_na=False).drop(columns="split", errors="ignore")
    group_ids = pd.factorize(table[settings["group"]])[0] if "group" in settings else np.arange(len(table))
    subset = table[np.random.default_rng(0).permutation(group_ids.max() + 1)[group_ids] % 3 == 0]

    def train_version(rows, seed):
        rows.to_csv("labels.csv", index=False)
        options = {"config": config, "root": table_path.parent, "name": "model", "gallery": False}
        return mtl_core.train("labels.csv", seed=seed, promote=True, **options)

    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(directory).as_posix()}/mlflow.db"
        champion = train_version(subset, 0)
        retrains = {f"seed {seed}": train_version(subset, seed) for seed in range(1, retrain_count + 1)}
        results = retrains | {"three times the data": train_version(table, 0)}
    print_table(
        ["", "Training images", "Test images", "Score", "Champion", "Gain", "95% interval", "Promoted"],
        [format_row(label, result) for label, result in results.items()],
    )
    higher_count = sum(result.promotion.gain.value > 0 for result in retrains.values())
    promoted_count = sum(result.promotion.promoted for result in retrains.values())
    print(f"The first champion had {champion.images}.")
    print(
        f"Of {retrain_count} retrains, {higher_count} scored higher than the champion, "
        f"and {promoted_count} were promoted."
    )


def format_row(label, result):
    promotion = result.promotion
    return [
        label,
        result.images["train"],
        promotion.images,
        format_percent(promotion.score),
        format_percent(promotion.champion_score),
        format_percentage_points(promotion.gain.value),
        " to ".join(map(format_percentage_points, promotion.gain.interval)),
        "yes" if promotion.promoted else "no",
    ]


if __name__ == "__main__":
    main()
