import os

import pytest

from mtl_core.data.duplicates.detection import find_duplicates
from mtl_core.data.duplicates.inspection import inspect_images, load_cached_inspections
from mtl_core.storage import cache


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def image_paths(shapes):
    return sorted(shapes.parent.glob("images/*"))


def test_check_results_are_counted_and_cleared_unless_leased(image_paths):
    inspections = inspect_images(image_paths)
    find_duplicates(inspections)
    cache_files = list(cache.get_checks_directory().iterdir())
    cache.clear()
    leased_bytes = sum(path.stat().st_size for path in cache_files)
    assert len(cache_files) <= 5
    assert leased_bytes <= cache.get_usage().in_use < leased_bytes + 5 * 4096

    del inspections  # releases the lease
    assert cache.get_usage().size >= leased_bytes
    assert cache.get_usage().in_use == 0
    cache.clear()
    assert cache.get_usage().size == 0
    assert not any(path.exists() for path in cache_files)


@pytest.mark.parametrize("evict", [lambda: cache.ensure_cache_space(0), lambda: inspect_images([])])
def test_least_recently_used_fingerprints_are_evicted(image_paths, monkeypatch, evict):
    recent_digests, stale_digests = (
        [inspection.digest for inspection in inspect_images(paths)]
        for paths in (image_paths[:45], image_paths[45:])
    )
    for path in cache.get_checks_directory().iterdir():
        os.utime(path, (1, 1))
    load_cached_inspections(recent_digests)
    monkeypatch.setenv("MTL_CACHE_LIMIT_GB", str(0.7 * cache.get_usage().size / 1e9))
    evict()
    assert (len(load_cached_inspections(recent_digests)), len(load_cached_inspections(stale_digests))) == (
        45,
        0,
    )


@pytest.mark.parametrize("evict", [cache.clear, lambda: cache.ensure_cache_space(0)])
def test_user_files_in_cache_directory_are_not_counted_or_removed(cache_directory, monkeypatch, evict):
    monkeypatch.setenv("MTL_CACHE_LIMIT_GB", "0")
    paths = [cache_directory / name for name in ("photos/north/1.jpg", "staged/may/1.jpg", "checks/a.npz")]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("user data")
    evict()
    assert [path for path in paths if not path.exists()] == []
    assert cache.get_usage().size == 0
