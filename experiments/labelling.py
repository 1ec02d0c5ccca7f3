"""Measure what rounds of `mtl select` gain over as many random labels, and if the test interval holds.

    python experiments/labelling.py aerial.yaml grocery.yaml signs.yaml --seeds 10 --confirm 1

Each file holds the settings of a dataset that has its own three splits and multiclass tasks. Its training
rows are the pool, and its test split scores every model. Each seed is simulated in memory, with the
command's own selection and splits, and with a logistic regression on the backbone's class token as the
model. `--confirm` seeds then run `mtl select`, `mtl train` and `mtl evaluate` on files.
"""

import os
import tempfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd
import torch
from measurement import print_table

import mtl_core
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.loading import load_inventory, split_inventory
from mtl_core.experiment.embeddings import load_probe_features
from mtl_core.features.view import ImageView
from mtl_core.labelling.pool import find_candidates
from mtl_core.labelling.quick_model import collect_examples
from mtl_core.labelling.sampling import select_batch
from mtl_core.models.backbones import load_backbone
from mtl_core.models.devices import select_device
from mtl_core.settings.loading import load_settings, replace_settings
from mtl_core.settings.selection import SelectSettings
from mtl_core.statistics.intervals import compute_accuracy_interval

INITIAL_COUNT, ROUND_COUNT, BATCH_SIZE = 80, 5, 20
RANDOM_REPEAT_COUNT = 3
L2_PENALTY = 0.01


@click.command(help=__doc__)
@click.argument(
    "configs", nargs=-1, required=True, type=click.Path(exists=True, resolve_path=True, path_type=Path)
)
@click.option("--seeds", "seed_count", default=10, show_default=True)
@click.option("--confirm", "confirmed_count", default=1, show_default=True)
def main(configs, seed_count, confirmed_count):
    benchmarks = {config.stem: Benchmark(config) for config in configs}
    rows = []
    for name, benchmark in benchmarks.items():
        selected, random, is_covered = zip(*map(benchmark.simulate_rounds, range(seed_count)), strict=True)
        gains = 100 * (np.array(selected) - random)
        rows.append(
            [
                name,
                f"{100 * np.mean(random):.1f}",
                f"{100 * np.mean(selected):.1f}",
                f"{gains.mean():+.1f} ± {gains.std() / max(seed_count - 1, 1) ** 0.5:.1f}",
                f"{(gains > 0).sum()} of {seed_count}",
                f"{np.sum(is_covered)} of {np.size(is_covered)}",
            ]
        )
    print_table(["", "Random", "Selected", "Gain ± SE", "Seeds won", "Intervals that hold"], rows)
    for seed in range(confirmed_count):
        for name, benchmark in benchmarks.items():
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path(directory, 'mlflow.db').as_posix()}"
                for line in benchmark.run_commands(seed):
                    print(f"{name}, seed {seed}: {line}", flush=True)


class Benchmark:
    """One dataset. Rows are indices into its inventory, without those that leak across its splits."""

    def __init__(self, config):
        self.settings = load_settings(SelectSettings, config, {"count": BATCH_SIZE})
        self.inventory = load_inventory(self.settings)
        dataset = split_inventory(self.inventory, self.settings)
        self.rows = {
            split: np.array(dataset.inventory_indices)[dataset.get_split_rows(split)]
            for split in ("train", "val", "test")
        }
        images = (
            ImageRef(str(row.path), digest)
            for row, digest in zip(self.inventory.rows, self.inventory.digests, strict=True)
        )
        views = [ImageView(image, intensity=dataset.intensity) for image in images]
        self.features = load_probe_features(views, self.settings, 0, select_device(self.settings.device))
        self.class_tokens = torch.tensor(
            self.features[:, : load_backbone(self.settings, 0).module.num_features]
        )
        columns = zip(*(row.labels for row in self.inventory.rows), strict=True)
        self.classes = [torch.tensor(np.unique(cells, return_inverse=True)[1]) for cells in columns]

    def simulate_rounds(self, seed):
        """Return the mean test accuracy with selected and with random labels, and each task's coverage."""
        rng, pool = np.random.default_rng(seed), self.rows["train"]
        order = rng.permutation(len(pool))
        methods = dict.fromkeys(order[:INITIAL_COUNT].tolist(), "")  # by index into `pool`
        settings = replace_settings(self.settings, seed=seed, val=None, test=None)
        for _ in range(ROUND_COUNT):
            inventory = self._build_inventory(methods)
            examples, candidates = collect_examples(inventory), find_candidates(inventory, [])
            features = self.features[pool[[*examples.inventory_indices, *candidates]]]
            picks, _ = select_batch(inventory, examples, candidates, features, settings)
            methods |= {pick.index: pick.selected_by for pick in picks}
        random_samples = (
            np.concatenate([order[:INITIAL_COUNT], rng.permutation(order[INITIAL_COUNT:])])[: len(methods)]
            for _ in range(RANDOM_REPEAT_COUNT)
        )
        return (
            self._score_rows(pool[list(methods)], self.rows["test"]).mean(),
            np.mean([self._score_rows(pool[sample], self.rows["test"]) for sample in random_samples]),
            self._check_intervals(split_inventory(self._build_inventory(methods), settings)),
        )

    def run_commands(self, seed):
        """Yield the results of real rounds and training runs, in the working directory."""
        order = np.random.default_rng(seed).permutation(self.rows["train"])
        tables = {
            "initial": order[:INITIAL_COUNT],
            "random": order[INITIAL_COUNT : INITIAL_COUNT + ROUND_COUNT * BATCH_SIZE],
            "pool": order[INITIAL_COUNT:],  # `mtl select` reads no label from its pool.
        } | self.rows
        for name, rows in tables.items():
            self._build_table(rows).to_csv(f"{name}.csv", index=False)
        names, data = list(self.inventory.task_names), ["initial.csv"]
        truth = self._build_table(order).set_index("path")[names]
        model_keys = {"backbone", "backbone_file", "image_size", "device"}
        options = self.settings.model_dump(include=model_keys) | {
            "tasks": names,
            "group": self.settings.group,
            "seed": seed,
        }
        for _ in range(ROUND_COUNT):
            result = mtl_core.select(data, pool="pool.csv", count=BATCH_SIZE, **options)
            batch = pd.read_csv(result.batch, dtype=str, keep_default_na=False)
            batch[names] = truth.loc[[image.path for image in result.images]].to_numpy()
            batch.to_csv(result.batch, index=False)
            data.append(result.batch)

        for name, sources in {"selected": data, "random": ["initial.csv", "random.csv"]}.items():
            scores = mtl_core.train(sources, val="val.csv", test="test.csv", name=name, **options).test
            yield f"{name} labels: {', '.join(f'{task} {scores[task].accuracy:.1%}' for task in names)}"
        model = mtl_core.train(data, name="drawn", **options)
        actual = mtl_core.evaluate(model.model_uri, "test.csv").scores
        for task, scores in model.test.items():
            low, high = scores.interval
            interval = f"{low:.1%} to {high:.1%} on {scores.images} drawn images"
            yield f"{task}: {interval}; {actual[task].accuracy:.1%} on the dataset's test split"

    def _build_table(self, rows):
        records = [self.inventory.rows[row] for row in rows]
        header = [
            "path",
            *self.inventory.task_names,
            *(column.name for column in self.inventory.subject_columns),
        ]
        return pd.DataFrame([[str(row.path), *row.labels, *row.subjects] for row in records], columns=header)

    def _build_inventory(self, methods):
        """Return the pool as data without splits, in which only the keys of `methods` have labels."""
        pool, inventory = self.rows["train"], self.inventory
        records = [
            replace(
                record := inventory.rows[row],
                split="",
                labels=record.labels if index in methods else ("",) * len(record.labels),
                selected_by=methods.get(index, ""),
                is_training_only=methods.get(index, "") not in ("", "random"),
            )
            for index, row in enumerate(pool)
        ]
        arrays = {
            key: getattr(inventory, key)[pool]
            for key in ("duplicate_ids", "near_duplicate_ids", "source_ids")
        }
        digests = tuple(inventory.digests[row] for row in pool)
        return replace(inventory, rows=tuple(records), digests=digests, columns={}, **arrays)

    def _check_intervals(self, dataset):
        """Return, for each task, whether the drawn test split's interval holds the real test accuracy."""
        rows, is_test = self.rows["train"][list(dataset.inventory_indices)], dataset.splits == "test"
        is_correct = self._score_rows(rows[~is_test], np.concatenate([rows[is_test], self.rows["test"]]))
        drawn, actual = np.hsplit(is_correct, [is_test.sum()])
        lows, highs = np.transpose(
            [compute_accuracy_interval(task, dataset.groups[is_test]) for task in drawn]
        )
        return (lows <= actual.mean(axis=1)) & (actual.mean(axis=1) <= highs)

    def _score_rows(self, train_rows, test_rows):
        """Fit a logistic regression for each task, and return the (tasks, test rows) mask of correct rows."""
        train_features, test_features = self.class_tokens[train_rows], self.class_tokens[test_rows]
        return np.array(
            [
                (test_features @ fit_logistic_regression(train_features, classes[train_rows]))
                .argmax(dim=1)
                .eq(classes[test_rows])
                .numpy()
                for classes in self.classes
            ]
        )


def fit_logistic_regression(features, classes):
    """Return the (width, classes) weights of a multinomial logistic regression with an L2 penalty."""
    weights = torch.zeros(features.shape[1], int(classes.max()) + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=40, history_size=10, line_search_fn="strong_wolfe")

    def compute_loss():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(features @ weights, classes, reduction="sum")
        loss = loss + L2_PENALTY / 2 * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach()


if __name__ == "__main__":
    main()
