"""Digests of file contents, remembered for large files so that a cache hit does not read them."""

import os
import time
from _blake2 import blake2b
from contextlib import suppress
from pathlib import Path

from shortrt.files import atomic_write

# Below this, hashing takes about as long as looking the answer up.
_LARGE = 256 << 10
_DIGITS = 32


def digest(data: bytes | memoryview) -> str:
    """A 128-bit cryptographic hash."""
    # SHA-256 is the fastest on current CPUs, but hashlib loads OpenSSL, which takes longer than a whole cache hit.
    if len(data) < _LARGE:
        return blake2b(data, digest_size=_DIGITS // 2).hexdigest()
    import hashlib

    return hashlib.sha256(data).hexdigest()[:_DIGITS]


def file_digest(path: Path, notes: Path, *, settle: bool = False) -> str:
    """The `digest` of a file's contents, with the answer for a large file kept in the folder `notes`.

    With `settle`, wait the few milliseconds until a file that was just written is old enough to be remembered.
    """
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < _LARGE:
            return digest(file.read())
        note = notes / digest(os.fsencode(os.path.realpath(path)))
        identity = _identity(status)
        with suppress(OSError, ValueError):
            noted, answer, check = note.read_text().split()
            if noted == identity and check == digest(f"{noted} {answer}".encode()):
                return answer
        import hashlib

        if settle and 0 < (wait := _unsettled_for(status)) < 0.1:
            time.sleep(wait)
        settled = _unsettled_for(status) <= 0
        answer = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
        if settled and _identity(os.fstat(file.fileno())) == identity:
            line = f"{identity} {answer}"
            with suppress(OSError):  # Without a note the next call is slower, no more.
                notes.mkdir(parents=True, exist_ok=True)
                with atomic_write(note) as out:
                    out.write(f"{line} {digest(line.encode())}".encode())
        return answer


def _identity(status: os.stat_result) -> str:
    # The change time is the part that no program can set back.
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _unsettled_for(status: os.stat_result) -> float:
    """Seconds during which a further write could leave the file's times as they are.

    Timestamps advance in ticks: a few milliseconds on most file systems, up to two seconds on those that keep no
    fraction.
    """
    tick = 0.025 if status.st_ctime_ns % 1_000_000_000 else 2.5
    return status.st_ctime + tick - time.time()
