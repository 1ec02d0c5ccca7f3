from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, reject, settings, strategies

from mtl_core.errors import MtlError
from mtl_core.statistics.intervals import compute_accuracy_interval
from tests.data.splits.samples import get_split_by_id, make_balanced_samples, make_sample, split_samples


@strategies.composite
def generate_samples(draw, splits):
    row_strategy = strategies.tuples(
        strategies.sampled_from("aaabbbcd"),
        strategies.sampled_from(["", "x", "y"]),
        strategies.integers(0, 150),
        strategies.sampled_from([""] * 20 + list("pqrstu")),
        strategies.sampled_from(splits),
    )
    rows = draw(strategies.lists(row_strategy, min_size=15, max_size=50))
    return [
        make_sample(
            index, species, color, duplicate_id=duplicate_id or 200 + index, subject=subject, split=split
        )
        for index, (species, color, duplicate_id, subject, split) in enumerate(rows)
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    generate_samples([""])
    | generate_samples(["train", "train", "test"])
    | generate_samples(["train", "train", "val", "test"]),
    strategies.data(),
)
def test_splits_are_complete_leak_free_and_order_invariant(samples, data):
    seed = data.draw(strategies.integers(0, 2**32 - 1))
    try:
        dataset = split_samples(samples, split_seed=seed)
    except MtlError:
        reject()
    split_by_id = get_split_by_id(dataset)
    assert len(split_by_id) == len(dataset.images)
    assert {"train", "val"} <= set(split_by_id.values())

    splits_by_group = defaultdict(set)
    for index, sample in enumerate(samples):
        if sample.record.split in ("", "test"):
            assert index in split_by_id
        if split := split_by_id.get(index):
            assert sample.record.split in ("", "train", split)
            splits_by_group[sample.duplicate_id].add(split)
            if subject := sample.record.subjects[0]:
                splits_by_group[subject].add(split)
    assert all(len(splits) == 1 for splits in splits_by_group.values())
    if not samples[0].record.split:
        assert [targets.labels for targets in dataset.targets] == [task.labels for task in dataset.tasks]

    shuffled = split_samples(data.draw(strategies.permutations(samples)), split_seed=seed)
    assert (shuffled.images, shuffled.digest) == (dataset.images, dataset.digest)
    assert shuffled.groups.tolist() == dataset.groups.tolist()


@pytest.mark.parametrize(("provided_split", "expected_sizes"), [("test", (34, 6, 1)), ("val", (40, 1, 0))])
def test_only_validation_is_added_to_predefined_splits(provided_split, expected_sizes):
    samples = [*make_balanced_samples(40, split="train"), make_sample(40, "a", split=provided_split)]
    assert tuple(split_samples(samples).get_split_sizes().values()) == expected_sizes


def test_cross_split_duplicate_is_removed_from_earlier_split():
    dataset = split_samples(
        [
            *make_balanced_samples(4, split="train"),
            make_sample(4, "a", split="val", duplicate_id=0),
            make_sample(5, "a", split="val", subject="p"),
            make_sample(6, "a", split="test", subject="p"),
            make_sample(7, "a", split="train", source_id=0),
            make_sample(8, "a", split="train", source_id=2),
            make_sample(9, "a", split="test", source_id=2),
        ]
    )
    assert get_split_by_id(dataset) == {1: "train", 2: "train", 3: "train", 4: "val", 6: "test", 8: "train"}
    groups = dataset.groups[np.argsort(dataset.inventory_indices)].tolist()
    assert [groups.index(group) for group in groups] == [0, 1, 2, 3, 4, 1]
    [note] = [note for note in dataset.notes if "0.jpg, 7.jpg" in note]
    assert all(value in note for value in ("2 training", "owner", "validation"))


def test_leak_that_empties_split_is_rejected():
    samples = [
        *make_balanced_samples(4, split="train", subject="p"),
        make_sample(4, "a", split="val", subject="p"),
    ]
    with pytest.raises(MtlError, match=r"training.*owner.*validation.*t\.csv line 2"):
        split_samples(samples)


def test_augmented_rows_are_kept_only_with_training_sources():
    originals = make_balanced_samples(40)
    augmented = [make_sample(40 + index, "ab"[index % 2], source_id=index) for index in range(40)]
    expected = get_split_by_id(split_samples(originals))
    expected |= {40 + index: "train" for index, split in expected.items() if split == "train"}
    assert get_split_by_id(split_samples([*originals, *augmented])) == expected


def test_only_augmented_training_rows_are_rejected():
    with pytest.raises(MtlError, match=r"t\.csv.*augmented.*--val"):
        split_samples(make_balanced_samples(10, source_id=50))


def test_near_duplicates_share_split():
    samples = [make_sample(index, "ab"[index % 2], near_duplicate_id=index // 5) for index in range(100)]
    split_by_id = get_split_by_id(split_samples(samples))
    assert len({(index // 5, split) for index, split in split_by_id.items()}) == 20
    assert set(split_by_id.values()) == {"train", "val", "test"}


def test_near_duplicates_are_one_resampling_unit():
    samples = [make_sample(index, "ab"[index % 2], near_duplicate_id=index // 6) for index in range(198)]
    dataset = split_samples(samples)
    groups = dataset.groups[dataset.get_split_rows("test")]
    assert sorted(Counter(groups).values()) == [6] * 5
    assert compute_accuracy_interval(np.ones(30, bool), groups) == pytest.approx((0.627, 1), abs=0.01)


def test_near_duplicates_cross_splits_only_with_group_setting():
    samples = [
        make_sample(index, "ab"[index % 2], near_duplicate_id=0 if index < 98 else index)
        for index in range(100)
    ]
    with pytest.raises(MtlError, match=r"(?s)\b3 scenes.*--val.*--group none"):
        split_samples(samples)
    dataset = split_samples(samples, group="none")
    assert min(dataset.get_split_sizes().values()) >= 14
    assert len(set(dataset.groups)) == 100
    assert len(dataset.train_related_rows) >= 26


def test_near_duplicate_across_predefined_splits_is_kept_only_with_group_none():
    samples = [
        *make_balanced_samples(4, split="train"),
        make_sample(4, "a", split="val"),
        make_sample(5, "a", split="test", near_duplicate_id=0),
        make_sample(6, "b", split="test"),
    ]
    assert sorted(get_split_by_id(split_samples(samples))) == [1, 2, 3, 4, 5, 6]
    dataset = split_samples(samples, group="none")
    assert len(dataset.images) == 7
    assert [dataset.inventory_indices[row] for row in dataset.train_related_rows] == [5]
    assert any("1 of 2 test" in note and "(1 by near" in note and "5.jpg" in note for note in dataset.notes)


@pytest.mark.parametrize("group", ["", "owner"])
def test_near_duplicates_throughout_predefined_splits_require_group_none(group):
    splits = ["train"] * 8 + ["val"] * 2
    samples = [
        make_sample(index, "ab"[index % 2], near_duplicate_id=0, split=split)
        for index, split in enumerate(splits)
    ]
    with pytest.raises(MtlError, match=r"(?s)\b8 of 10\b.*--group none"):
        split_samples(samples, group=group)
    assert len(split_samples(samples, group="none").images) == 10


def test_single_group_cannot_be_split():
    with pytest.raises(MtlError, match=r"\b20 .*t\.csv.* 1 independent group.*--val"):
        split_samples(make_balanced_samples(20, subject="p"))


def test_label_unseen_in_training_is_encoded():
    holdout = [make_sample(4, "A new one", split="val"), make_sample(5, "a", split="val")]
    dataset = split_samples([*make_balanced_samples(4), *holdout])
    assert (dataset.tasks[0].labels, dataset.targets[0].labels) == (("a", "b"), ("a", "b", "A new one"))
    assert sorted(dataset.get_split_targets("val")[0].values.tolist()) == [0, 2]


@pytest.mark.parametrize("split", ["val", "test"])
def test_split_without_training_label_is_rejected(split):
    with pytest.raises(MtlError) as error:
        split_samples([*make_balanced_samples(20), make_sample(20, "hen", split=split)])
    assert all(value in str(error.value) for value in (split, "species", "20.jpg", "hen", "a, b"))


def test_single_class_task_is_dropped_unless_requested():
    samples = [make_sample(0, "a", "x"), make_sample(1, "a", "y"), make_sample(2, "b", "x", split="val")]
    assert [task.name for task in split_samples(samples).tasks] == ["color"]
    with pytest.raises(MtlError, match=r"species.*'a'"):
        split_samples(samples, tasks="species,color")


def test_task_without_validation_labels_is_reported():
    samples = [make_sample(0, "a", "x"), make_sample(1, "b", "y"), make_sample(2, "b", "", split="val")]
    assert any("validation" in note and "color" in note for note in split_samples(samples).notes)
