import numpy as np
import pytest

from mtl_core.data.splits.history import SplitHistory
from mtl_core.data.splits.singletons import find_singleton_groups
from mtl_core.errors import MtlError
from tests.data.splits.samples import get_split_by_id, make_sample, split_samples
from tests.statistics.simulations import simulate_long_tail


def make_samples(sample_count, **options):
    """Return samples of which 3 in 10 have a label of their own."""
    return [
        make_sample(index, f"rare {index}" if index % 10 < 3 else "ab"[index % 2], **options)
        for index in range(sample_count)
    ]


def compute_unseen_fraction(dataset, split):
    return np.mean(dataset.get_split_targets(split)[0].values >= len(dataset.tasks[0].labels))


def build_history(dataset, splits):
    split_by_key = dict(zip((image.digest for image in dataset.images), splits.tolist(), strict=True))
    trained_keys = frozenset(key for key, split in split_by_key.items() if split == "train")
    return SplitHistory("pets", 0, split_by_key, trained_keys)


def test_only_test_split_gets_proportion_of_singletons():
    dataset = split_samples(make_samples(500))
    assert compute_unseen_fraction(dataset, "test") == pytest.approx(0.3, abs=0.01)
    assert compute_unseen_fraction(dataset, "val") == 0
    assert not any("30.0%" in note for note in dataset.notes)


def test_singletons_are_independent_of_row_order():
    samples = make_samples(200)
    assert get_split_by_id(split_samples(samples[::-1])) == get_split_by_id(split_samples(samples))


def test_singletons_keep_splits_and_proportion_as_data_grows():
    first = split_samples(make_samples(300))
    second = split_samples(make_samples(500), build_history(first, first.splits))
    assert get_split_by_id(first).items() <= get_split_by_id(second).items()
    assert compute_unseen_fraction(second, "test") == pytest.approx(0.3, abs=0.01)


def test_inherited_test_split_without_singletons_is_refused_until_new_rows_fill_it():
    first = split_samples(make_samples(300))
    is_singleton = np.char.startswith(first.cells[0], "rare")
    history = build_history(first, np.where(is_singleton, "train", first.splits))
    with pytest.raises(MtlError, match=r"(?s)30\.0%.*--split-seed 1$"):
        split_samples(make_samples(300), history)
    redrawn = split_samples(make_samples(300), history, split_seed=1)
    assert compute_unseen_fraction(redrawn, "test") == pytest.approx(0.3, abs=0.02)
    grown = split_samples(make_samples(360), history)
    assert compute_unseen_fraction(grown, "test") == pytest.approx(0.3, abs=0.02)


def test_singletons_in_too_few_groups_are_rejected():
    samples = [
        make_sample(index, f"rare {index}" if index < 60 else "ab"[index % 2], subject=str(max(index, 59)))
        for index in range(300)
    ]
    with pytest.raises(MtlError, match=r"(?s)20\.0%.*--test"):
        split_samples(samples)


def test_predefined_test_split_gets_no_singletons():
    samples = [*make_samples(200, split="train"), make_sample(200, "a", split="test")]
    dataset = split_samples(samples)
    assert (dataset.get_split_sizes()["test"], len(dataset.tasks[0].labels)) == (1, 62)


@pytest.mark.parametrize("seed", range(5))
def test_three_singletons_stay_in_training(seed):
    samples = [make_sample(index, f"rare {index}" if index < 3 else "ab"[index % 2]) for index in range(15)]
    assert len(split_samples(samples, split_seed=seed).tasks[0].labels) == 5


def test_singleton_groups_are_held_out_undivided():
    samples = [
        make_sample(
            index, f"rare {index // 4}" if index < 160 else "ab"[index // 4 % 2], subject=str(index // 4)
        )
        for index in range(400)
    ]
    dataset = split_samples(samples)
    assert compute_unseen_fraction(dataset, "test") == pytest.approx(0.4, abs=0.03)
    assert len(set(zip(dataset.groups, dataset.splits, strict=True))) == 100


def test_labels_of_two_rows_get_proportion_of_test_split():
    labels = [f"pair {index // 2}" if index < 1000 else "a" for index in range(2000)]
    dataset = split_samples([make_sample(index, label) for index, label in enumerate(labels)])
    test_cells = np.array(dataset.cells[0])[dataset.splits == "test"]
    assert np.mean(test_cells != "a") == pytest.approx(0.5, abs=0.04)
    assert compute_unseen_fraction(dataset, "test") == 0


def test_find_singleton_groups_considers_every_tag():
    tags = [("a", "b"), ("a",), ("b", "c"), ("c",), ()]
    assert find_singleton_groups(tags, np.array([0, 1, 2, 2, 3])).tolist() == [2]


@pytest.mark.slow
def test_accuracy_interval_covers_new_rows_of_zipf_labels():
    coverage, bias = simulate_long_tail(1.3, 500, repeats=100)
    assert coverage >= 0.92
    assert abs(bias) < 0.025
