import json
from dataclasses import replace

import numpy as np
import pytest

from mtl_core.fusion.fitting import fit_fusion
from mtl_core.inference.decoder import Decoder
from mtl_core.inference.fusion import FusionModel
from mtl_core.tasks import TASK_TYPE_NAMES
from tests.fusion.simulation import simulate_items

SMALL = (60, 20, 10)


def predict_rows(model, simulation, rows):
    dataset, logits, embeddings = (
        simulation.data.dataset,
        simulation.logits[rows],
        simulation.data.embeddings[rows],
    )
    return dataset.items[rows].fuse_logits(model, Decoder(dataset.tasks), logits, embeddings)


def replace_labels(data, rows, label="3.0"):
    cells = np.array(data.dataset.cells[0], object)
    cells[rows] = label
    return replace(data, dataset=replace(data.dataset, cells=(tuple(cells),)))


@pytest.fixture(scope="module")
def simulation():
    return simulate_items("sum", "number", item_counts=SMALL)


@pytest.fixture(scope="module")
def fitted(simulation):
    return fit_fusion(simulation.data)["both"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "task_type"),
    [
        *(("sum", task_type) for task_type in TASK_TYPE_NAMES),
        *((target, "number") for target in ("product", "sign", "maximum", "price")),
        ("sign", "label"),
    ],
)
def test_combination_beats_each_source_if_the_target_needs_both(target, task_type):
    gains = simulate_items(target, task_type, is_skewed=target == "price").compute_gains()
    assert min(gain.interval[0] for gain in gains.values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("task_type", ["number", "label"])
@pytest.mark.parametrize(("target", "source"), [("useless_table", "images"), ("useless_images", "table")])
def test_combination_matches_the_only_useful_source(target, source, task_type, seed):
    gain = simulate_items(target, task_type, seed, is_skewed=True).compute_gains()[source]
    assert gain.within_noise
    assert gain.value > -0.04


def test_stored_model_ignores_the_order_and_the_other_items(simulation, fitted):
    rows = simulation.data.dataset.get_split_rows("test")
    expected = predict_rows(fitted.model, simulation, rows)
    stored = FusionModel.from_dict(json.loads(json.dumps(fitted.model.to_dict(), allow_nan=False)))
    order = np.random.default_rng(0).permutation(8)
    np.testing.assert_allclose(predict_rows(stored, simulation, rows[order]), expected[order], atol=1e-6)
    np.testing.assert_array_equal(expected[::2], expected[1::2])


def test_test_labels_and_inputs_change_nothing(simulation, fitted):
    data = replace_labels(simulation.data, simulation.data.dataset.get_split_rows("test"))
    items, test_count = data.dataset.items, 2 * SMALL[2]
    inputs = {name: (*cells[:-test_count], *["77"] * test_count) for name, cells in items.inputs.items()}
    data = replace(data, dataset=replace(data.dataset, items=replace(items, inputs=inputs)))
    assert fit_fusion(data)["both"].model.to_dict() == fitted.model.to_dict()


@pytest.mark.parametrize("has_folds", [False, True])
def test_validation_logits_barely_depend_on_the_label_of_the_item(simulation, has_folds):
    """The item's embedding is unique, so a base model that saw the item would fit its label."""
    data = simulation.data
    val_rows = data.train_rows if has_folds else data.val_rows
    embeddings = data.embeddings.copy()
    embeddings[:, 0] = 50 * np.isin(np.arange(len(embeddings)), val_rows[:2])
    data = replace(data, val_rows=val_rows, val_logits=simulation.logits[val_rows], embeddings=embeddings)
    low, high = (fit_fusion(replace_labels(data, val_rows[:2], label))["both"] for label in ("-5.0", "5.0"))
    served_low, served_high = (
        predict_rows(fitted.model, replace(simulation, data=data), val_rows[:2])[0, 0]
        for fitted in (low, high)
    )
    assert abs(high.val_logits[0, 0] - low.val_logits[0, 0]) < 0.3 * (served_high - served_low)


@pytest.mark.parametrize("item_counts", [(3, 1, 1), (8, 2, 1)])
def test_tiny_dataset_gives_finite_logits(item_counts):
    simulation = simulate_items("sum", "label", item_counts=item_counts)
    model, val_logits = fit_fusion(simulation.data)["both"]
    assert np.isfinite([*val_logits, *predict_rows(model, simulation, np.arange(4))]).all()
