"""Keyed hashes (HMAC) of subjects, and encryption with the same key, for a store that others can read.

A plain hash of a short ID can be inverted by enumeration. The key never leaves the user's machine.
"""

import hashlib
import hmac
import os
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import platformdirs

from mtl_core.errors import MtlError

KEY_VARIABLE = "MTL_SUBJECT_KEY"

_SEPARATOR = ":"  # between the key's ID and the HMAC; no plain hash or file digest contains it
_MIN_KEY_LENGTH = 16
_NONCE_LENGTH = 16


@dataclass(frozen=True)
class SubjectKey:
    """The secret that turns subject hashes into pseudonyms."""

    secret: bytes

    @cached_property
    def _prefix(self) -> str:
        return hashlib.sha256(self.secret).hexdigest()[:8] + _SEPARATOR

    def compute_pseudonym(self, subject_hash: str) -> str:
        """Return the pseudonym of `subject_hash`. A pseudonym is returned unchanged."""
        if _SEPARATOR in subject_hash:
            return subject_hash
        return self._prefix + hmac.digest(self.secret, subject_hash.encode(), "sha256").hex()[:16]

    def can_match(self, stored_hashes: Iterable[str]) -> bool:
        """Return whether all pseudonyms among `stored_hashes` were made with this key."""
        return all(value.startswith(self._prefix) for value in stored_hashes if _SEPARATOR in value)

    def add_pseudonyms(self, subject_hashes: Collection[str]) -> tuple[str, ...]:
        """Return `subject_hashes` in both forms in which a run may have stored them."""
        return (*subject_hashes, *map(self.compute_pseudonym, subject_hashes))

    def encrypt(self, content: bytes) -> bytes:
        """Return a random nonce, followed by `content` in AES-256-CTR."""
        nonce = secrets.token_bytes(_NONCE_LENGTH)
        return nonce + self._apply_keystream(nonce, content)

    def decrypt(self, content: bytes) -> bytes:
        """Invert `encrypt`. Another key gives noise, so the plaintext must have its own checksum."""
        return self._apply_keystream(content[:_NONCE_LENGTH].ljust(_NONCE_LENGTH), content[_NONCE_LENGTH:])

    def _apply_keystream(self, nonce: bytes, content: bytes) -> bytes:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        key = hmac.digest(self.secret, b"encryption", "sha256")
        return Cipher(algorithms.AES(key), modes.CTR(nonce)).encryptor().update(content)


def get_subject_key_path() -> Path:
    return platformdirs.user_data_path("mtl-core") / "subject-key"


def load_matching_key(stored_hashes: Iterable[str]) -> SubjectKey:
    """Return the user's key if `stored_hashes` has pseudonyms. Otherwise no key file is created."""
    return load_subject_key() if any(_SEPARATOR in value for value in stored_hashes) else SubjectKey(b"")


def load_subject_key() -> SubjectKey:
    """Return the key in `MTL_SUBJECT_KEY`, or else the one in the user's key file, which is created once."""
    source, secret = KEY_VARIABLE, os.environ.get(KEY_VARIABLE, "").strip()
    if not secret:
        source, secret = str(get_subject_key_path()), _read_or_create_key_file(get_subject_key_path())
    if len(secret) < _MIN_KEY_LENGTH:
        raise MtlError(
            f"The key in {source} has {len(secret)} characters; expected at least {_MIN_KEY_LENGTH}."
        )
    return SubjectKey(secret.encode(errors="surrogateescape"))


def _read_or_create_key_file(path: Path) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            suppress(FileExistsError),
            os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream,
        ):
            stream.write(secrets.token_hex(32))
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError as error:
        raise MtlError(
            f"{path} can't be used: {error.strerror}. Set {KEY_VARIABLE} to a random secret."
        ) from None
