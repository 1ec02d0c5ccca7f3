import uuid

import fsspec
import platformdirs
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from mtl_core.data.loading import load_dataset
from mtl_core.settings.data import DataSettings
from tests.conftest import write_shapes
from tests.storage_formats import read_frame, upload_directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(platformdirs, "user_data_path", lambda name: tmp_path / "user-data")
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A local table of 36 images, with no split column."""
    path = write_shapes(tmp_path_factory.mktemp("sets") / "shapes", 36)
    read_frame(path).drop(columns=["split", "warmth"]).to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def load_source():
    return lambda data, **options: load_dataset(DataSettings(data=data, **options))


@pytest.fixture(scope="session")
def list_rows():
    """List everything that training sees of a dataset: each row's digest, split and labels, in order."""

    def list_dataset_rows(dataset):
        digests = (image.digest for image in dataset.images)
        return list(zip(digests, dataset.splits, *dataset.cells, strict=True))

    return list_dataset_rows


@pytest.fixture(scope="session")
def expected_rows(table, load_source, list_rows):
    """The rows of `table`, which every other form of the same data must give."""
    return list_rows(load_source(table))


@pytest.fixture
def file_system():
    return fsspec.filesystem("memory")


@pytest.fixture
def bucket(file_system, table):
    """The URL of an in-memory bucket that has `table` and its images under shapes/."""
    url = f"memory://{uuid.uuid4().hex}"
    upload_directory(file_system, table.parent, f"{url}/shapes")
    yield url
    MemoryFileSystem().rm(url, recursive=True)  # A test may have patched `file_system`.
