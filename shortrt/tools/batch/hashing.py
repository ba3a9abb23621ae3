"""Files that a run depends on: their hashes, and noticing when one changes."""

import hashlib
import os
import stat
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.layout.chunks import flat_chunks

_BLOCK = 1 << 20
_THREADS = 8

OnBytes = Callable[[int], object]


class Tracked:
    """A file as it was when the run began. `sha256` is empty until `hash_files` has read it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.sha256 = ""
        self.size, self._modified = self._stamp()

    def _stamp(self) -> tuple[int, tuple[int, int]]:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise ArgumentError(f"Cannot read {self.path}: {error.strerror}.") from None
        if not stat.S_ISREG(status.st_mode):
            fix = (
                f"For shards, give a pattern such as {self.path / '*.npy'}" if self.path.is_dir() else "Save it as one"
            )
            raise ArgumentError(f"{self.path} is not a regular file.\n{fix}.")
        return status.st_size, (status.st_mtime_ns, status.st_ctime_ns)  # `cp -p` sets the first back

    def check(self) -> None:
        """Raise unless the file is still the same. One that was only touched, or is a node's own copy, passes."""
        size, modified = self._stamp()
        if (size, modified) != (self.size, self._modified):
            if size != self.size or self._digest(lambda _: None) != self.sha256:
                raise ArgumentError(f"{self.path} is not what it was when the run began.\nPut the same file back.")
            self._modified = modified

    def _digest(self, on_bytes: OnBytes) -> str:
        digest, block = hashlib.sha256(), memoryview(bytearray(min(self.size + 1, _BLOCK)))
        with open(self.path, "rb", buffering=0) as file:
            while count := file.readinto(block):
                digest.update(block[:count])
                on_bytes(count)
        return digest.hexdigest()


def hash_files(files: Iterable[Tracked], on_bytes: OnBytes = lambda _: None) -> None:
    """Give each file its `sha256`, reading several at once."""
    lock, abandoned = threading.Lock(), threading.Event()

    def note(count: int) -> None:
        if abandoned.is_set():  # Ctrl-C need not wait for the end of a huge file
            raise InterruptedError
        with lock:
            on_bytes(count)

    def read(file: Tracked) -> None:
        file.check()
        digest = file._digest(note)
        file.check()
        file.sha256 = digest

    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            list(pool.map(read, files))
        finally:
            abandoned.set()


def hash_array(array: Array) -> str:
    """The SHA-256 of an array's elements in C order."""
    digest = hashlib.sha256()
    for chunk in flat_chunks(array):
        digest.update(chunk.tobytes())
    return digest.hexdigest()
