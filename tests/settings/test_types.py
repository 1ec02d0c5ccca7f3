import pandas as pd

from mtl_core.settings.types import is_in_memory_table


def test_is_in_memory_table_accepts_dataframe_and_subclass():
    class Annotations(pd.DataFrame):
        pass

    assert is_in_memory_table(pd.DataFrame())
    assert is_in_memory_table(Annotations())


def test_is_in_memory_table_rejects_same_class_name_from_other_package():
    class Dataset:
        pass

    assert not any(map(is_in_memory_table, [Dataset(), pd.DataFrame, pd.Series(), "labels.csv", None]))
