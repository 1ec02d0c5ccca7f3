import pytest

from mtl_core.data.staging.in_memory import stage_in_memory
from mtl_core.data.staging.snapshots import (
    resolve_in_memory_url,
    restore_in_memory_table,
    save_in_memory_table,
)
from mtl_core.data.staging.tables import StagingOptions
from mtl_core.errors import MtlError
from mtl_core.storage import cache
from mtl_core.storage.stage_snapshots import DISPOSABLE_MARKER
from tests.storage_formats import read_frame_with_image_bytes


@pytest.fixture
def url(table):
    return stage_in_memory(read_frame_with_image_bytes(table), StagingOptions())


@pytest.fixture
def legacy_url(url):
    """The URL of a table that is staged as 0.2.0 left it."""
    resolve_in_memory_url(url).with_name(DISPOSABLE_MARKER).unlink()
    return url


def test_snapshot_restores_cleared_table(url, load_source, list_rows, expected_rows, tmp_path):
    save_in_memory_table(url, tmp_path / "tables")
    cache.clear()
    assert restore_in_memory_table(url, tmp_path / "tables")
    assert list_rows(load_source(url)) == expected_rows


def test_table_that_no_run_saved_leaves_no_copy(url, tmp_path):
    cache.clear()
    assert not list(tmp_path.rglob("*.zip"))
    with pytest.raises(MtlError, match="data=table"):
        resolve_in_memory_url(url)


@pytest.mark.parametrize("evict", [cache.clear, lambda: cache.ensure_cache_space(1)], ids=["clear", "evict"])
def test_legacy_table_survives_eviction(
    legacy_url, load_source, list_rows, expected_rows, monkeypatch, evict
):
    monkeypatch.setenv("MTL_CACHE_LIMIT_GB", "0")
    evict()
    assert cache.get_usage().size == 0
    assert list_rows(load_source(legacy_url)) == expected_rows


def test_legacy_table_stays_in_cache_if_snapshot_fails(legacy_url, tmp_path):
    (tmp_path / "user-data").write_text("not a directory")
    cache.clear()
    assert resolve_in_memory_url(legacy_url).is_file()


def test_corrupt_snapshot_is_named_in_error(url, tmp_path):
    save_in_memory_table(url, tmp_path / "tables")
    (snapshot_path,) = (tmp_path / "tables").iterdir()
    snapshot_path.write_bytes(snapshot_path.read_bytes().replace(b"IHDR", b"XXXX", 1))
    cache.clear()
    with pytest.raises(MtlError, match=snapshot_path.name):
        restore_in_memory_table(url, tmp_path / "tables")
