import numpy as np
import pytest

from mtl_core.data.dataset import Dataset
from mtl_core.data.hierarchy import describe_hierarchy, find_hierarchy_violations, fit_hierarchy
from mtl_core.errors import MtlError
from mtl_core.inference.hierarchy import ANY_PARENT, HierarchyEdge
from mtl_core.inference.task import Task

ANIMAL_COUNTS = {(0, 0): 100, (1, 0): 100, (2, 1): 100}
ANIMAL_EDGE = HierarchyEdge(0, 1, (0, 0, 1))


def make_dataset(targets, task_names=("species", "class", "order"), groups=None, val_count=0) -> Dataset:
    """`targets` is a (rows, tasks) array, or the row count of each tuple of classes. -1 is missing."""
    if isinstance(targets, dict):
        targets = np.repeat(list(targets), list(targets.values()), axis=0)
    return Dataset(
        name="set",
        tasks=tuple(
            Task(task_names[index], tuple(map(str, range(max_class + 1))))
            for index, max_class in enumerate(targets.max(axis=0))
        ),
        images=(),
        cells=tuple(tuple(str(label) if label >= 0 else "" for label in column) for column in targets.T),
        splits=np.array(["train"] * (len(targets) - val_count) + ["val"] * val_count),
        groups=np.arange(len(targets)) if groups is None else groups,
    )


def infer_edges(targets, **options) -> tuple[HierarchyEdge, ...]:
    return fit_hierarchy(make_dataset(targets, **options), ["auto"])


@pytest.mark.parametrize(
    "noise", [{}, {(0, 1): 2, (1, 1): 1, (2, 0): 2}, {(0, 2): 1}, {(-1, 1): 9, (1, -1): 90}]
)
def test_edge_is_inferred_despite_label_noise_and_missing_labels(noise):
    assert infer_edges(ANIMAL_COUNTS | noise) == (ANIMAL_EDGE,)


def test_edge_is_inferred_from_small_dataset():
    assert infer_edges(dict.fromkeys(ANIMAL_COUNTS, 6)) == (ANIMAL_EDGE,)


@pytest.mark.parametrize("class_count", [2, 10, 100, 1000])
@pytest.mark.parametrize("minority_fraction", [0.01, 0.05, 0.5])
@pytest.mark.parametrize("row_count", [12, 60, 400])
def test_independent_tasks_have_no_edge(class_count, minority_fraction, row_count):
    rng = np.random.default_rng(0)
    for _ in range(5):
        child = np.unique(rng.integers(class_count, size=row_count), return_inverse=True)[1]
        assert infer_edges(np.column_stack([child, rng.random(row_count) < minority_fraction])) == ()


def test_duplicates_are_no_evidence_for_edge():
    targets = {(label, label % 2): 10 for label in range(30)}
    assert infer_edges(targets)
    assert infer_edges(targets, groups=np.arange(300) // 10) == ()


@pytest.mark.parametrize("majority_count", [50, 200, 5000])
@pytest.mark.parametrize("minority_count", [3, 6])
def test_recurring_minority_pair_stays_allowed(majority_count, minority_count):
    few_classes = {(1, 1): majority_count, (2, 0): majority_count}
    many_classes = {(label, label % 2): majority_count for label in range(1, 20)}
    for other_classes in few_classes, many_classes:
        dataset = make_dataset({(0, 0): majority_count, (0, 1): minority_count} | other_classes)
        edges = fit_hierarchy(dataset, ["auto"])
        assert find_hierarchy_violations(dataset, edges) == []
    assert edges == (HierarchyEdge(0, 1, (ANY_PARENT, *(label % 2 for label in range(1, 20)))),)


def test_duplicates_of_mislabeled_row_count_once():
    assert infer_edges(ANIMAL_COUNTS | {(0, 1): 4}, groups=np.minimum(np.arange(304), 300)) == (ANIMAL_EDGE,)


def test_validation_rows_violate_edges_but_do_not_fit_them():
    dataset = make_dataset(ANIMAL_COUNTS | {(-1, 0): 1, (0, 1): 50}, val_count=50)
    assert fit_hierarchy(dataset, ["auto"]) == (ANIMAL_EDGE,)
    assert find_hierarchy_violations(dataset, [ANIMAL_EDGE]) == [
        (row, ANIMAL_EDGE) for row in range(301, 351)
    ]


@pytest.mark.parametrize("ambiguous", [{(20, 0): 14, (20, 1): 6}, {(20, -1): 5}, {(20, 0): 1, (20, 1): 1}])
def test_class_without_unique_parent_is_unconstrained(ambiguous):
    dataset = make_dataset({(label, label % 2): 20 for label in range(20)} | ambiguous)
    [edge] = fit_hierarchy(dataset, ["auto"])
    assert edge == HierarchyEdge(0, 1, (0, 1) * 10 + (ANY_PARENT,))
    assert find_hierarchy_violations(dataset, [edge]) == []
    assert describe_hierarchy([edge], dataset.tasks) == [
        "species determines class, so the two are answered together. Any class may go with 20."
    ]


@pytest.mark.parametrize("extra_rows", [{(-1, 2): 30}, {(0, 2): 3}])
def test_edge_never_makes_supported_parent_unreachable(extra_rows):
    assert infer_edges(ANIMAL_COUNTS | extra_rows) == ()


def test_transitive_edge_is_omitted():
    edges = infer_edges({(label, label // 2, label // 4): 20 for label in range(8)})
    assert {(edge.child, edge.parent) for edge in edges} == {(0, 1), (1, 2)}


def test_one_to_one_tasks_get_single_edge():
    assert infer_edges({(0, 1): 20, (1, 2): 20, (2, 0): 20}) == (HierarchyEdge(0, 1, (1, 2, 0)),)


def test_hierarchy_setting_overrides_inference():
    assert fit_hierarchy(make_dataset(ANIMAL_COUNTS), ["none"]) == ()
    assert fit_hierarchy(make_dataset(ANIMAL_COUNTS | {(0, 1): 40}, ("a:b", "c")), ["a:b:c"]) == (
        ANIMAL_EDGE,
    )


@pytest.mark.parametrize(
    ("entry", "expected_value"),
    [
        ("specie:class", "species, class"),
        ("class:class", "child:parent"),
        ("class:species", "'1' for species"),
    ],
)
def test_invalid_hierarchy_entry_is_rejected(entry, expected_value):
    with pytest.raises(MtlError, match=f"'{entry}'.*{expected_value}"):
        fit_hierarchy(make_dataset(ANIMAL_COUNTS | {(0, 0): 120}), [entry])
