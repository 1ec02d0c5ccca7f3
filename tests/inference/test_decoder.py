import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.inference.decoder import Decoder
from mtl_core.inference.hierarchy import ANY_PARENT, HierarchyEdge
from mtl_core.inference.postprocessing.multiclass import compute_probabilities
from mtl_core.inference.selective_prediction import RiskCoverageCurve
from mtl_core.inference.task import Task

ANIMALS = Decoder(
    (Task("class", ("Mammals", "Birds")), Task("species", ("rabbits", "rats", "chickens"))),
    (HierarchyEdge(1, 0, (0, 0, 1)),),
)


def make_tasks(*sizes):
    return tuple(Task(f"task {index}", tuple(map(str, range(size)))) for index, size in enumerate(sizes))


def set_temperatures(decoder, temperatures):
    pairs = zip(decoder.tasks, temperatures, strict=True)
    return replace(decoder, calibrations={task.name: {"temperature": value} for task, value in pairs})


def predict_labels(decoder: Decoder, logits):
    return np.column_stack([outputs.argmax(axis=1) for outputs in decoder.split_logits(logits)])


@st.composite
def draw_decoder(draw):
    """Draw any hierarchy: chains, forks, diamonds, cycles, unconstrained labels. All zeros is consistent."""
    sizes = draw(st.lists(st.integers(1, 4), min_size=2, max_size=5))
    pairs = draw(st.sets(st.permutations(range(len(sizes))).map(lambda order: tuple(order[:2])), max_size=5))
    edges = [
        HierarchyEdge(
            child,
            parent,
            (0, *(draw(st.integers(ANY_PARENT, sizes[parent] - 1)) for _ in range(sizes[child] - 1))),
        )
        for child, parent in pairs
    ]
    return set_temperatures(
        Decoder(make_tasks(*sizes), tuple(edges)), [draw(st.floats(0.1, 10)) for _ in sizes]
    )


@settings(derandomize=True, deadline=None, max_examples=150)
@given(draw_decoder(), st.booleans())
def test_decoding_matches_exhaustive_search(decoder, has_ties):
    sizes = [len(task.labels) for task in decoder.tasks]
    logits = np.random.default_rng(0).normal(size=(12, sum(sizes))).round(0 if has_ties else 9)
    consistent = [
        labels
        for labels in product(*map(range, sizes))
        if all(
            edge.parent_labels[labels[edge.child]] in (ANY_PARENT, labels[edge.parent])
            for edge in decoder.hierarchy_edges
        )
    ]
    combination_scores = logits[:, consistent + np.cumsum([0, *sizes[:-1]])].sum(axis=2)

    predicted, margins, table = (
        predict_labels(decoder, logits),
        decoder.split_logits(logits),
        decoder.decode(logits),
    )
    for row, labels in enumerate(predicted.tolist()):
        assert combination_scores[row, consistent.index(tuple(labels))] == pytest.approx(
            combination_scores[row].max()
        )
    assert (predict_labels(decoder, logits[3:4]) == predicted[3:4]).all()
    for task, name in enumerate(task.name for task in decoder.tasks):
        probabilities = compute_probabilities(margins[task], decoder.calibrations[name])
        assert table[name].tolist() == list(map(str, predicted[:, task]))
        assert (probabilities.argmax(axis=1) == predicted[:, task]).all()
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        for label in range(sizes[task]):
            best = combination_scores[:, np.array(consistent)[:, task] == label].max(axis=1, initial=-np.inf)
            actual_margins = margins[task][:, label] - margins[task].max(axis=1)
            np.testing.assert_allclose(actual_margins, best - combination_scores.max(axis=1), atol=1e-9)


def test_more_confident_task_resolves_conflict():
    assert predict_labels(ANIMALS, np.array([[0, 1, 5, 0, 0], [0, 5, 1, 0, 0]])).tolist() == [[0, 0], [1, 2]]


def test_independent_task_uses_softmax_at_temperature():
    table = set_temperatures(Decoder(make_tasks(2)), [0.5]).decode(np.log([[1.0, 3.0]]) + 1000)
    assert table.iloc[0].tolist() == ["1", pytest.approx(0.9)]


def test_decoding_scales_to_several_large_child_tasks():
    edges = tuple(HierarchyEdge(child, 0, (0, 1) * 500) for child in (1, 2, 3, 4))
    predicted = predict_labels(
        Decoder(make_tasks(2, *[1000] * 4), edges), np.random.default_rng(0).normal(size=(5, 4002))
    )
    assert (predicted % 2 == predicted[:, :1]).all()


@pytest.mark.parametrize("has_rank_edges", [False, True])
def test_trellis_size_is_linear_in_label_count_with_empty_ranks(has_rank_edges):
    sizes = (404, 200, 40, 8)  # species, genus, family, order
    edges = [
        HierarchyEdge(0, rank, (*(label % sizes[rank] for label in range(400)), *[ANY_PARENT] * 4))
        for rank in (1, 2, 3)
    ]
    if has_rank_edges:
        edges += [
            HierarchyEdge(rank, rank + 1, tuple(label % sizes[rank + 1] for label in range(sizes[rank])))
            for rank in (1, 2)
        ]
    [component] = Decoder(make_tasks(*sizes), tuple(edges)).hierarchy_components
    assert sum(len(layer.sources) for layer in component.layers) < 2 * sum(sizes)


def test_empty_logits_give_empty_table():
    assert predict_labels(ANIMALS, np.zeros((0, 5))).shape == (0, 2)
    assert ANIMALS.decode(np.zeros((0, 5))).shape == (0, 4)


def test_wrong_logit_width_is_rejected():
    with pytest.raises(ValueError, match=r"\(rows, 5\)"):
        predict_labels(ANIMALS, np.zeros((1, 6)))


def test_decoder_round_trips_with_stored_keys():
    tasks = (*ANIMALS.tasks, Task("tags", ("a",), "set", (-1.5,)))
    curve = RiskCoverageCurve((0.5,), (0.9,), (0.95,), (80.0,), 100, 0.01, True)
    decoder = Decoder(tasks, ANIMALS.hierarchy_edges, {"class": {"temperature": 0.5}}, {"class": curve})
    decoder.split_logits(np.zeros((1, 6)))  # Cached properties must not be serialized.
    stored = json.loads(json.dumps(decoder.to_dict()))
    assert stored == {
        "tasks": [
            {"name": "class", "labels": ["Mammals", "Birds"], "kind": "label", "constants": []},
            {"name": "species", "labels": ["rabbits", "rats", "chickens"], "kind": "label", "constants": []},
            {"name": "tags", "labels": ["a"], "kind": "set", "constants": [-1.5]},
        ],
        "links": [{"child": 1, "parent": 0, "parents": [0, 0, 1]}],
        "calibrations": {"class": {"temperature": 0.5}},
        "promises": {
            "class": {
                "cuts": [0.5],
                "bounds": [0.9],
                "accuracies": [0.95],
                "sizes": [80.0],
                "images": 100,
                "least_risk": 0.01,
                "chose_the_model": True,
            }
        },
    }
    assert Decoder.from_dict(stored) == decoder


def test_contradictory_hierarchy_is_rejected():
    decoder = Decoder(make_tasks(2, 2), (HierarchyEdge(0, 1, (0, 1)), HierarchyEdge(1, 0, (1, 0))))
    with pytest.raises(ValueError, match="'task 0', 'task 1'"):
        decoder.split_logits(np.zeros((1, 4)))
