import csv
import shlex

import pytest

from mtl_core.data.readers.sources import read_for_training
from mtl_core.settings.data import DataSettings


@pytest.fixture
def create_files(tmp_path):
    """Create empty files under `tmp_path`. They serve as images, because the readers open none."""

    def create(*relative_paths):
        for relative_path in relative_paths:
            (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / relative_path).touch()

    return create


@pytest.fixture
def write_columns(tmp_path, create_files):
    """Write a CSV table of a path column and `columns`, with an empty image file for each row."""

    def write(columns, name="t.csv"):
        rows = [[f"{index}.jpg", *cells] for index, cells in enumerate(zip(*columns.values(), strict=True))]
        create_files(*(row[0] for row in rows))
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as stream:
            csv.writer(stream).writerows([["path", *columns], *rows])
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def read_task_cells():
    """Read training data, and return {"name:task_type": cells}."""

    def read(data, **options):
        labelled = read_for_training(DataSettings(data=data, **options))
        columns = zip(*(row.labels for row in labelled.rows), strict=True)
        return {
            f"{name}:{task_type}": list(cells)
            for name, task_type, cells in zip(labelled.task_names, labelled.task_types, columns, strict=True)
        }

    return read


@pytest.fixture(scope="session")
def parse_suggestions():
    """Parse each line of options that an error message suggests into keyword arguments."""

    def parse(error):
        lines = [line for line in str(error).splitlines() if line.startswith("  --")]
        assert lines, error
        suggestions = []
        for line in lines:
            arguments = shlex.split(line, comments=True)
            keywords = [option.removeprefix("--").replace("-", "_") for option in arguments[::2]]
            suggestions.append(dict(zip(keywords, arguments[1::2], strict=True)))
        return suggestions

    return parse
