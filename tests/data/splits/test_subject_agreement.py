import numpy as np
import pytest

from mtl_core.data.splits.subject_agreement import RowSignals, has_appearance_agreement, has_label_agreement


def make_signals(labels, appearance=None):
    appearance = np.zeros((len(labels), 2, 1)) if appearance is None else appearance
    return RowSignals(
        splits=np.zeros_like(labels), strata=labels, labels=[labels], numbers=[], appearance=appearance
    )


@pytest.mark.parametrize(
    ("row_count", "value_count", "label_count"), [(40, 20, 2), (200, 10, 3), (60, 50, 30)]
)
def test_agreement_is_rare_for_independent_values(row_count, value_count, label_count):
    generator, units, agreement_count = np.random.default_rng(0), np.arange(row_count), 0
    for _ in range(60):
        values, labels = generator.integers(0, [[value_count], [label_count]], (2, row_count))
        signals = make_signals(labels, generator.normal(size=(row_count, 2, 4)))
        agreement_count += has_label_agreement(values, units, signals, is_numeric=False)
        agreement_count += has_appearance_agreement(values, units, signals, is_numeric=False)
    assert agreement_count <= 1


def test_label_agreement_is_found_with_rare_positives():
    values = np.arange(1000) // 4
    signals = make_signals((values % 25 == 0).astype(np.int64))
    assert has_label_agreement(values, np.arange(1000), signals, is_numeric=False)


def test_label_agreement_of_numbers_excludes_measurements():
    units, values = np.arange(3000), np.arange(3000) % 12
    assert not has_label_agreement(values, units, make_signals(values // 6), is_numeric=True)
    assert has_label_agreement(values, units, make_signals(values % 2), is_numeric=True)


def test_label_agreement_counts_each_unit_once():
    patients = np.arange(600) // 20
    sites, signals = patients // 3, make_signals(np.random.default_rng(0).integers(0, 2, 30)[patients])
    assert has_label_agreement(sites, np.arange(600), signals, is_numeric=False)
    assert not has_label_agreement(sites, patients, signals, is_numeric=False)


def test_appearance_agreement_is_judged_within_labels():
    generator, units = np.random.default_rng(0), np.arange(200)
    values, labels, noise = units // 4, units // 100, generator.normal(size=(200, 2, 4))
    by_label, by_value = generator.normal(0, 3, (2, 50, 2, 4))
    for offsets, expected in (by_label[labels], False), (by_value[values], True):
        signals = make_signals(labels, noise + offsets)
        assert has_appearance_agreement(values, units, signals, is_numeric=False) == expected
