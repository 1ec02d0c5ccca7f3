import pytest

from mtl_core.data.splits.subject_pseudonyms import (
    SubjectKey,
    get_subject_key_path,
    load_matching_key,
    load_subject_key,
)
from mtl_core.errors import MtlError


def test_subject_key_is_created_once_and_can_be_shared(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "first"))
    load_matching_key(["0123456789abcdef"])
    assert not get_subject_key_path().exists()
    pseudonym, secret = load_subject_key().compute_pseudonym("a"), get_subject_key_path().read_text()
    assert load_subject_key().add_pseudonyms(["a", pseudonym]) == ("a", pseudonym, pseudonym, pseudonym)

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "second"))
    assert not load_subject_key().can_match([pseudonym])
    monkeypatch.setenv("MTL_SUBJECT_KEY", secret)
    assert load_subject_key().compute_pseudonym("a") == pseudonym


def test_short_subject_key_is_rejected(monkeypatch):
    monkeypatch.setenv("MTL_SUBJECT_KEY", "1234")
    with pytest.raises(MtlError, match=r"MTL_SUBJECT_KEY has 4 .* 16"):
        load_subject_key()


def test_only_same_key_decrypts():
    key, content = SubjectKey(b"first"), bytes(100)
    encrypted = key.encrypt(content)
    assert encrypted != key.encrypt(content)
    assert key.decrypt(encrypted) == content != SubjectKey(b"second").decrypt(encrypted)
