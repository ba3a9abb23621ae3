"""Host memory for code and weights: aligned blocks, and files that are read into them or mapped."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader

from shortrt.errors import LoadError

# Another tool that rewrites a mapped file in place kills the process with SIGBUS. Small files are not worth that.
_MAP_FROM = 16 << 20


def aligned_block(nbytes: int) -> mmap.mmap:
    """Zeroed memory that starts on a page and goes back to the system when it is dropped."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    block = mmap.mmap(-1, max(nbytes, 1), **private)
    if nbytes >= 4 << 20 and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def aligned_copy(data: bytes) -> memoryview:
    block = aligned_block(len(data))
    block.write(data)
    return memoryview(block)[: len(data)]


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[BufferedReader]:
    """A file to read. What goes wrong with it is a LoadError."""
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"Cannot read {os.fspath(path)}: {error.strerror}.\nCheck the path.") from None


def read_into(target: memoryview, file: BufferedReader) -> None:
    if file.readinto(target) != target.nbytes:
        raise LoadError(f"{file.name} shrank while it was read.\nLoad it again once it is completely written.")


def read_file(path: str | os.PathLike[str]) -> memoryview:
    """An aligned copy of a file's contents, which no later change of the file reaches."""
    with opened(path) as file:
        if not file.seekable():  # a pipe does not tell its size
            return aligned_copy(file.read())
        nbytes = os.fstat(file.fileno()).st_size
        contents = memoryview(aligned_block(nbytes))[:nbytes]
        read_into(contents, file)
        return contents


def map_file(path: str | os.PathLike[str], writable: bool = False) -> memoryview:
    """A file's contents, aligned. It is opened only for reading, unlike with IREE's own `mmap`: no write reaches it."""
    with opened(path) as file:
        return map_opened(file, writable)


def map_opened(file: BufferedReader, writable: bool = False) -> memoryview:
    if os.fstat(file.fileno()).st_size < _MAP_FROM:
        return aligned_copy(file.read())
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ))
