"""Writing a file so that nobody ever sees half of it, and locking one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Give a file that replaces `path` when the block ends, and vanishes if the block raises.

    The old file is replaced, never overwritten, so a process that has it mapped keeps its contents.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name[:100]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "x+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def exclusive_lock(path: Path, *, wait: bool) -> Iterator[None]:
    """Hold a lock file, whose folder is made if need be. Unless it may `wait`, a taken one raises `TimeoutError`.

    The system lets go when a process dies, so no lock is ever stale. The holder may delete the file and its folder.
    """
    from filelock import FileLock  # takes longer to import than a cache hit does

    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    while not lock.is_locked:
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):  # the last holder has just taken the folder away
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
