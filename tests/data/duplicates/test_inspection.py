import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

from mtl_core.data.duplicates import inspection
from mtl_core.data.duplicates.fingerprint_reader import FingerprintReader
from mtl_core.data.duplicates.fingerprints import compute_fingerprint
from mtl_core.data.duplicates.inspection import inspect_images, load_cached_inspections
from mtl_core.errors import MtlError, StoreError
from mtl_core.storage import cache


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(tmp_path / "cache"))
    Image.radial_gradient("L").save(tmp_path / "a.jpg")
    return tmp_path / "a.jpg"


def read_fingerprints(images):
    return FingerprintReader(images)[np.arange(len(images))].tobytes()


def hash_file(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_inspection_has_digest_or_error(image_path):
    truncated_path = image_path.with_name("partial.jpg")
    truncated_path.write_bytes(image_path.read_bytes()[:-500])
    truncated, valid, missing = inspect_images([truncated_path, image_path, image_path.with_name("b.jpg")])
    assert (valid.error, valid.digest) == (None, hash_file(image_path))
    assert "truncated" in truncated.error
    assert "no such file" in missing.error


def test_cached_content_is_not_decoded_again(image_path, monkeypatch):
    expected = inspect_images([image_path])
    monkeypatch.setattr(inspection, "compute_fingerprint", lambda path: pytest.fail(f"decoded {path}"))
    assert inspect_images([image_path]) == expected


def test_modified_file_gets_new_fingerprint(image_path):
    original_fingerprint = read_fingerprints(inspect_images([image_path]))
    Image.linear_gradient("L").save(image_path)
    assert read_fingerprints(inspect_images([image_path])) != original_fingerprint


@pytest.mark.parametrize("corruption", [slice(0), slice(900), slice(None, None, -1)])
@pytest.mark.parametrize("suffix", [".records", ".keys"])
def test_corrupt_fingerprint_cache_is_rebuilt(image_path, suffix, corruption):
    expected = read_fingerprints(inspect_images([image_path]))
    [cache_file] = cache.get_checks_directory().glob(f"fingerprints*{suffix}")
    cache_file.write_bytes(cache_file.read_bytes()[corruption])
    assert read_fingerprints(inspect_images([image_path])) == expected
    assert read_fingerprints(load_cached_inspections([hash_file(image_path)])) == expected


def test_file_modified_during_inspection_is_not_cached(image_path, monkeypatch):
    def modify_and_fingerprint(path):
        Image.new("L", (9, 9)).save(path)
        return compute_fingerprint(path)

    original_digest = hash_file(image_path)
    monkeypatch.setattr(inspection, "compute_fingerprint", modify_and_fingerprint)
    with pytest.raises(StoreError, match=r"a\.jpg"):
        inspect_images([image_path])
    assert load_cached_inspections([original_digest]) == []


def test_reading_from_deleted_cache_raises(image_path):
    images = inspect_images([image_path])
    shutil.rmtree(cache.get_checks_directory())
    with pytest.raises(StoreError, match="checks"):
        read_fingerprints(images)


def test_unwritable_cache_error_names_variable(image_path, monkeypatch):
    monkeypatch.setenv("MTL_CACHE_DIR", str(image_path))
    with pytest.raises(MtlError, match="MTL_CACHE_DIR"):
        inspect_images([image_path])
