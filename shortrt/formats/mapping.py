"""Host memory for code and weights: mapped files, and aligned blocks."""

import mmap
import os
from contextlib import suppress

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


def map_file(path: str | os.PathLike[str], writable: bool = False) -> memoryview:
    """A file's contents, aligned. It is opened only for reading, unlike with IREE's own `mmap`: no write reaches it."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size >= _MAP_FROM:
                return memoryview(
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY if writable else mmap.ACCESS_READ)
                )
            return aligned_copy(file.read())
    except OSError as error:
        raise LoadError(f"Cannot read {os.fspath(path)}: {error.strerror}.\nCheck the path.") from None
