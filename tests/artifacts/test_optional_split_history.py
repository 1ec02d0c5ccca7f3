import mlflow
import pytest

from mtl_core.artifacts.optional_split_history import load_split_history_if_available
from mtl_core.data.splits.history import EMPTY_SPLIT_HISTORY, SplitHistory
from mtl_core.settings.commands import CheckSettings


@pytest.fixture
def tracking_uri(client, tmp_path, monkeypatch):
    """The URI of an existing store that is neither configured nor in the working directory."""
    uri = mlflow.get_tracking_uri()
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    monkeypatch.chdir(tmp_path)
    yield uri
    mlflow.set_tracking_uri(None)


def test_check_history_is_empty_without_store(tracking_uri, shapes, tmp_path):
    assert load_split_history_if_available(CheckSettings(data=shapes), "shapes") == EMPTY_SPLIT_HISTORY
    assert not (tmp_path / "mlflow.db").exists()


def test_check_history_honors_set_tracking_uri(tracking_uri, shapes):
    mlflow.set_tracking_uri(tracking_uri)
    assert load_split_history_if_available(CheckSettings(data=shapes), "shapes") == SplitHistory(
        model_name="shapes"
    )


def test_check_history_finds_default_database(tracking_uri, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "store")
    assert load_split_history_if_available(CheckSettings(data=shapes), "shapes") == SplitHistory(
        model_name="shapes"
    )
