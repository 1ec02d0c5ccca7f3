import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtl_core.data.dataset import Dataset
from mtl_core.errors import MtlError
from mtl_core.inference.task import Task
from mtl_core.training.folds import assign_folds


def create_folds(groups, labels, fold_count):
    dataset = Dataset(
        name="",
        tasks=(Task("x", ()),),
        images=(),
        cells=(tuple(labels),),
        splits=np.array([]),
        groups=np.array(groups),
    )
    return assign_folds(dataset, np.arange(len(labels)), fold_count, 0)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc")), min_size=1, max_size=80),
    st.integers(2, 6),
)
def test_folds_partition_rows_without_splitting_groups(rows, fold_count):
    groups, labels = zip(*rows, strict=True)
    if (group_count := len(set(groups))) < fold_count:
        with pytest.raises(MtlError, match=rf"folds.* {fold_count}\b.* {group_count}\b"):
            create_folds(groups, labels, fold_count)
        return
    folds = create_folds(groups, labels, fold_count)
    assert sorted(np.concatenate(folds)) == list(range(len(rows)))
    assert sum(len({groups[row] for row in fold}) for fold in folds) == group_count
    assert all(len(fold) for fold in folds)


def test_rare_label_is_stratified_across_folds():
    labels = ["rare" if row % 20 == 0 else "common" for row in range(100)]
    folds = create_folds(range(100), labels, 5)
    assert [sum(labels[row] == "rare" for row in fold) for fold in folds] == [1] * 5
