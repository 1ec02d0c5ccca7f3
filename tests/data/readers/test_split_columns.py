import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.errors import AmbiguousDataError, MtlError
from mtl_core.settings.data import DataSettings

YEAR_COLUMNS = {"species": "xyxy", "Jahr": [2019, 2020, 2021, 2022]}


def read_splits(table, **options):
    """Return the split of each row, space-separated, with `-` for none."""
    labelled = read_for_training(DataSettings(data=table, **options))
    assert labelled.task_names == ("species",)
    return " ".join(row.split or "-" for row in labelled.rows)


@pytest.mark.parametrize("name", ["partition", "Eval Partition", "split", "split_id"])
def test_celeba_split_numbering_is_recognized(write_columns, name):
    table = write_columns({"species": "xyxyx", name: [0, 2, 0, 1.0, 0]})
    assert read_splits(table) == "train test train val train"


@pytest.mark.parametrize("tasks", ["", "species"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"fold": "1231"}, ["train val test train", "train test val train"]),
        ({"split": "1101"}, ["train train val train", "train train test train"]),
        ({"train": ["True", "True", "False", "True"]}, ["train train test train"]),
        (
            {"old": ["train", "test"] * 2, "new": ["val", "train"] * 2},
            ["train test train test", "val train val train"],
        ),
    ],
)
def test_ambiguous_split_column_suggests_valid_options(
    write_columns, parse_suggestions, columns, expected, tasks
):
    table = write_columns({"species": "xyxy", **columns})
    with pytest.raises(AmbiguousDataError) as error:
        read_splits(table, tasks=tasks)
    actual = [read_splits(table, tasks=tasks, **options) for options in parse_suggestions(error.value)]
    assert actual == [*expected, "- - - -"]


def test_task_column_is_not_split_candidate(write_columns, read_task_cells):
    table = write_columns({"train": "1010", "fold": "1122"})
    assert list(read_task_cells(table, tasks="train,fold")) == ["train:label", "fold:label"]


def test_split_column_setting_maps_values_of_any_column(write_columns):
    table = write_columns(YEAR_COLUMNS)
    assert read_splits(table, split_column="jahr:test=2021+2022") == "train train test test"


@pytest.mark.parametrize(
    ("setting", "pattern"),
    [
        ("year", "'year'.*species, Jahr, none"),
        ("Jahr:test=1999", "'test=1999'.*2019, 2020"),
        ("Jahr", "--split-column .*Jahr:val=2021,test=2022"),
    ],
)
def test_invalid_split_column_setting_lists_choices(write_columns, setting, pattern):
    with pytest.raises(MtlError, match=pattern):
        read_splits(write_columns(YEAR_COLUMNS), split_column=setting)
