"""Simulated items, with the outputs of a frozen trunk and of a network that sees one image at a time."""

from dataclasses import dataclass

import numpy as np

from mtl_core.data.dataset import Dataset
from mtl_core.data.image_ref import ImageRef
from mtl_core.data.items import ItemTable
from mtl_core.fusion.fitting import FusionData, fit_fusion
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.item_schema import ItemSchema
from mtl_core.tasks import get_task_type_by_name
from mtl_core.tasks.scoring import align_outputs, calibrate_decoder, compute_gain

# A target as a function of what the item's two images show, a number, and the effect of a 50-value category.
TARGETS = {
    "sum": lambda first, second, number, effect: first + second + number,
    "product": lambda first, second, number, effect: (2 + first) * (2 + second) * (2 + 0.7 * number) / 5,
    "sign": lambda first, second, number, effect: np.sign(number) * (first + second),
    "maximum": lambda first, second, number, effect: np.maximum(first, second) + number / 2,
    "price": lambda first, second, number, effect: 0.7 * (first + second + number) + effect,
    "useless_table": lambda first, second, number, effect: first + second,
    "useless_images": lambda first, second, number, effect: number + effect,
}


@dataclass
class Simulation:
    data: FusionData
    logits: np.ndarray  # of every row

    def score_variants(self):
        """Fit the fusion stage, and return each variant's labeled outputs on the test split."""
        dataset, decoder = self.data.dataset, Decoder(self.data.dataset.tasks)
        rows, items, graded = dataset.get_split_rows("test"), dataset.items, {}
        for variant, (model, val_logits) in fit_fusion(self.data).items():
            calibrated = calibrate_decoder(
                decoder, val_logits, dataset.get_scored_targets(self.data.val_rows)
            )
            logits = items[rows].fuse_logits(model, decoder, self.logits[rows], self.data.embeddings[rows])
            graded[variant] = align_outputs(calibrated, logits, dataset.get_scored_targets(rows))
        return graded

    def compute_gains(self):
        """Return the gain of both sources over each alone."""
        graded, dataset = self.score_variants(), self.data.dataset
        groups = dataset.groups[dataset.get_split_rows("test")]
        return {name: compute_gain(graded["both"], graded[name], groups) for name in ("images", "table")}


def simulate_items(target, task_type, seed=0, item_counts=(350, 75, 150), is_skewed=False):
    rng, item_count = np.random.default_rng(seed), sum(item_counts)
    shown, numbers = rng.uniform(-1.7, 1.7, (item_count, 2)), rng.normal(size=item_count)
    categories = rng.integers(50, size=item_count)
    values = TARGETS[target](*shown.T, numbers, rng.normal(size=50)[categories])
    values += 0.3 * rng.normal(size=item_count)
    cells = {
        "number": [repr(value) for value in (5e5 * np.exp(0.6 * values) if is_skewed else values).tolist()],
        "label": np.array(list("abc"))[np.digitize(values, np.quantile(values, [0.3, 0.7]))].tolist(),
        "set": np.array(["[]", '["a"]', '["a", "b"]'])[
            np.digitize(values, np.quantile(values, [0.3, 0.7]))
        ].tolist(),
    }[task_type]
    item_ids = np.repeat(np.arange(item_count), 2)
    splits = np.repeat(["train", "val", "test"], item_counts)[item_ids]
    task = get_task_type_by_name(task_type).create_task("y", cells[: item_counts[0]])
    inputs = {
        "number": np.where(rng.random(item_count) < 0.03, "", numbers.astype(str)),
        "zip": categories.astype(str),
    }
    schema = ItemSchema(item_tasks=("y",), input_types={"number": "number", "zip": "category"})
    dataset = Dataset(
        name="items",
        tasks=(task,),
        images=tuple(ImageRef("", str(row)) for row in range(len(item_ids))),
        cells=(tuple(cells[item] for item in item_ids),),
        splits=splits,
        groups=item_ids,
        items=ItemTable(
            schema,
            tuple(item_ids.tolist()),
            {name: tuple(column[item_ids].tolist()) for name, column in inputs.items()},
        ),
    )
    factors = np.column_stack([shown.ravel(), rng.normal(size=(len(item_ids), 7))])
    features = np.tanh(factors @ rng.normal(size=(8, 48)) / 3) + 0.1 * rng.normal(size=(len(item_ids), 48))
    is_train, train_rows, val_rows = (
        splits == "train",
        np.flatnonzero(splits != "test"),
        dataset.get_split_rows("val"),
    )

    # The network regresses the item's target on what one image shows.
    design = np.vander(shown.ravel() + 0.15 * rng.normal(size=len(item_ids)), 3)
    targets = get_task_type_by_name(task_type).probe_head.encode_targets(
        task, dataset.targets[0].values[is_train]
    )
    logits = design @ np.linalg.lstsq(design[is_train], targets - targets.mean(axis=0))[0]
    logits *= 1 if task_type == "number" else 4
    data = FusionData(
        dataset=dataset,
        train_rows=train_rows,
        val_rows=val_rows,
        val_logits=logits[val_rows],
        embeddings=features,
    )
    return Simulation(data, logits)
