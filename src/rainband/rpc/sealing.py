"""Encrypts what is stored where the cluster's token is not: secrets, and a mirror's keys."""

import os
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

_SALT_BYTES, _NONCE_BYTES = 16, 12
_SALT = os.urandom(_SALT_BYTES)
"""One for each process, since a key takes a while to derive. A token may be a weak password."""


def encrypt(token: str, purpose: str, data: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return _SALT + nonce + _cipher(token, _SALT).encrypt(nonce, data, purpose.encode())


def decrypt(token: str, purpose: str, sealed: bytes) -> bytes | None:
    """None if it was made with another token or for another purpose, or has been changed."""
    salt, rest = sealed[:_SALT_BYTES], sealed[_SALT_BYTES:]
    try:
        nonce, data = rest[:_NONCE_BYTES], rest[_NONCE_BYTES:]
        return _cipher(token, salt).decrypt(nonce, data, purpose.encode())
    except (InvalidTag, ValueError):
        return None


@lru_cache(maxsize=64)
def _cipher(token: str, salt: bytes) -> AESGCM:
    return AESGCM(Scrypt(salt, length=32, n=2**15, r=8, p=1).derive(token.encode()))
