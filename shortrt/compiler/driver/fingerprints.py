"""Digests of contents. A file is read every time: a write through a mapping changes neither its size nor its times."""

from collections.abc import Callable
from pathlib import Path

from xxhash import xxh3_128

Contents = Path | bytes | memoryview
Digest = Callable[[Contents], str]

_BLOCK = 256 << 10  # small enough to be hashed from the CPU's cache
_SHA256_FROM = 256 << 10


def digest(contents: Contents) -> str:
    """A 128-bit hash of some bytes, or of those in a file. It is about as fast as reading them."""
    if not isinstance(contents, Path):
        return xxh3_128(contents).hexdigest()
    state, block = xxh3_128(), memoryview(bytearray(_BLOCK))
    with open(contents, "rb", buffering=0) as file:
        while count := file.readinto(block):
            state.update(block[:count])
    return state.hexdigest()


def original_digest(contents: Contents) -> str:
    """The slower hash after which release 1.0 named its tuning records. It must never change."""
    # hashlib loads OpenSSL, which takes longer than a whole cache hit.
    from _blake2 import blake2b

    if isinstance(contents, Path) and contents.stat().st_size < _SHA256_FROM:
        contents = contents.read_bytes()
    if not isinstance(contents, Path) and len(contents) < _SHA256_FROM:
        return blake2b(contents, digest_size=16).hexdigest()
    import hashlib

    if not isinstance(contents, Path):
        return hashlib.sha256(contents).hexdigest()[:32]
    with open(contents, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
