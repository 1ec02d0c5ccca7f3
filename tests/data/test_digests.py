import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from mtl_core.data import digests
from mtl_core.data.digests import DigestCache
from mtl_core.data.image_ref import ImageRef, verify_image_digests
from mtl_core.errors import StoreError


@pytest.fixture
def new_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "a.png").write_bytes(b"old")
    return tmp_path / "a.png"


@pytest.fixture
def cacheable_file(new_file, monkeypatch):
    """A file whose ctime is reliable, and which any further write would change."""
    if new_file.stat().st_dev not in digests._find_ctime_devices():
        pytest.skip("this file system has no reliable ctime")
    monkeypatch.setattr(digests, "_MIN_CTIME_AGE_NS", 0)
    probe, deadline = new_file.with_name("probe"), time.monotonic() + 10
    probe.touch()
    while probe.stat().st_ctime_ns <= new_file.stat().st_ctime_ns:  # until the kernel's clock ticks
        assert time.monotonic() < deadline
        probe.touch()
    return new_file


@pytest.fixture
def is_cache_miss(monkeypatch):
    """Hash a file as a new run would, check the digest, and return whether the file was read."""
    hash_file = Mock(wraps=digests._hash_file)
    monkeypatch.setattr(digests, "_hash_file", hash_file)

    def check_cache_miss(path):
        hash_file.reset_mock()
        with ThreadPoolExecutor(1) as pool:
            [result] = DigestCache(pool).hash_files([path])
        assert result.digest == hashlib.sha256(path.read_bytes()).hexdigest()
        return hash_file.called

    return check_cache_miss


def test_unchanged_file_is_hashed_once(cacheable_file, is_cache_miss):
    assert [is_cache_miss(cacheable_file), is_cache_miss(cacheable_file)] == [True, False]


@pytest.mark.parametrize("written_name", ["a.png", "replacement.png"])
def test_change_with_same_size_and_mtime_is_detected(cacheable_file, is_cache_miss, written_name):
    image = ImageRef(str(cacheable_file), hashlib.sha256(b"old").hexdigest())
    original_stat = cacheable_file.stat()
    assert verify_image_digests([image])
    assert not is_cache_miss(cacheable_file)

    written_path = cacheable_file.with_name(written_name)
    written_path.write_bytes(b"new")
    os.utime(written_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    if written_path != cacheable_file:
        written_path.replace(cacheable_file)
    assert is_cache_miss(cacheable_file)
    assert not verify_image_digests([image])


def test_recently_written_file_is_not_cached(new_file, is_cache_miss):
    os.utime(new_file, (0, 0))
    assert [is_cache_miss(new_file), is_cache_miss(new_file)] == [True, True]


def test_file_system_without_ctime_is_always_read(cacheable_file, is_cache_miss, monkeypatch):
    is_cache_miss(cacheable_file)
    monkeypatch.setattr(digests, "_CTIME_FILE_SYSTEMS", set())
    assert is_cache_miss(cacheable_file)


def test_digest_mismatch_invalidates_cache(cacheable_file, is_cache_miss):
    is_cache_miss(cacheable_file)
    with pytest.raises(StoreError, match=r"a\.png changed"):
        ImageRef(str(cacheable_file), "0" * 64).read_bytes()
    assert is_cache_miss(cacheable_file)
