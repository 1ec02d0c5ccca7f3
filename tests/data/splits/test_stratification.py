import hashlib
from collections import Counter

import numpy as np
import pytest

from mtl_core.data.splits import stratification
from mtl_core.data.splits.stratification import stratify_groups
from tests.data.splits.samples import (
    get_split_by_id,
    make_balanced_samples,
    make_long_tailed_samples,
    make_sample,
    split_samples,
)


def test_holdout_splits_are_stratified_by_every_task():
    dataset = split_samples(make_long_tailed_samples(2000))
    for split in ("val", "test"):
        assert dataset.get_split_sizes()[split] == pytest.approx(300, abs=15)
        for targets in dataset.targets:
            holdout_counts = Counter(targets.values[dataset.get_split_rows(split)])
            for label, total_count in Counter(targets.values).items():
                assert holdout_counts[label] == pytest.approx(0.15 * total_count, abs=2 + total_count / 200)


def test_new_seed_moves_many_rows_and_new_rows_move_few():
    original = get_split_by_id(split_samples(make_long_tailed_samples(2000)))
    reseeded = get_split_by_id(split_samples(make_long_tailed_samples(2000), split_seed=1))
    extended = get_split_by_id(split_samples(make_long_tailed_samples(2010)))
    assert len(original.items() - reseeded.items()) > 700
    assert len(original.items() - extended.items()) < 40


def test_holdout_size_is_capped(monkeypatch):
    monkeypatch.setattr(stratification, "MAX_HOLDOUT_SIZE", 20)
    assert split_samples(make_balanced_samples(1000)).get_split_sizes() == {
        "train": 960,
        "val": 20,
        "test": 20,
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("class_count", "class_size"), [(10, 4), (50, 4), (50, 5), (50, 3)])
def test_small_classes_keep_training_fraction(class_count, class_size, seed):
    samples = [make_sample(index, str(index // class_size)) for index in range(class_count * class_size)]
    dataset = split_samples(samples, split_seed=seed)
    assert len(dataset.get_split_rows("train")) / len(samples) == pytest.approx(0.7, abs=0.06)
    assert len(dataset.tasks[0].labels) == class_count


def test_multilabel_rows_are_stratified_by_every_tag():
    rng = np.random.default_rng(0)
    row_tags = [tuple(np.array(list("abcd"))[rng.random(4) < [0.6, 0.3, 0.1, 0.03]]) for _ in range(1000)]
    digests = [rng.bytes(8).hex() for _ in row_tags]
    splits = stratify_groups([row_tags], digests, np.arange(1000), ["val", "test"], seed=0)
    for tag in "abcd":
        counts = Counter(splits[[tag in tags for tags in row_tags]])
        assert [counts["val"], counts["test"]] == pytest.approx([0.15 * counts.total()] * 2, abs=2)


@pytest.mark.parametrize("seed", range(5))
def test_rare_label_gets_quota_beside_high_cardinality_column(seed):
    digests = [hashlib.sha256(bytes(row)).hexdigest() for row in range(600)]
    name_strata = [(str(row // 4),) for row in range(600)]
    defect_strata = [(str(row % 30 == 0),) for row in range(600)]
    splits = stratify_groups([name_strata, defect_strata], digests, np.arange(600), ["val", "test"], seed)
    assert Counter(splits[::30].tolist()) == {"train": 14, "val": 3, "test": 3}


@pytest.mark.parametrize("group_count", [2, 3, 4, 7])
def test_few_large_groups_still_give_validation_split(group_count):
    samples = [
        make_sample(index, "ab"[index % 2], subject=str(index // 10)) for index in range(10 * group_count)
    ]
    split_sizes = split_samples(samples).get_split_sizes()
    assert split_sizes["train"] >= split_sizes["val"] >= 10
