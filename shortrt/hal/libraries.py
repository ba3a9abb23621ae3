"""Finding a vendor's library. Containers and run-time packages often lack the unversioned name that IREE asks for."""

import ctypes
import os
import re
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 1, 4, 5, 6, 10, 11, 14
_READ_WRITE = 6


def find(names: Iterable[str], mode: int = ctypes.DEFAULT_MODE) -> str | None:
    """The first of these libraries that opens. It stays open."""
    for name in names:
        with suppress(OSError):
            ctypes.CDLL(name, mode)
            return name
    return None


def pci_address(library: str | None, start: str, query: str) -> tuple[int, ...] | None:
    """The domain, bus and device of GPU 0, from the two functions that CUDA and HIP each have for it."""
    if library is None:
        return None
    api, text = ctypes.CDLL(library), ctypes.create_string_buffer(32)
    if getattr(api, start)(0) or getattr(api, query)(text, len(text), 0):
        return None
    return tuple(int(part, 16) for part in re.split(rb"[:.]", text.value)[:3])


def alias(name: str, real: str) -> None:
    """Make `dlopen(name)` lead to the library `real`, in this process alone and with no file on disk.

    The loader looks among the open libraries for one that calls itself `name` before it searches, and `dlsym` looks in
    a library's dependencies too. So an empty library of that name, which depends on the real one, stands for it.
    """
    if sys.platform == "linux" and sys.maxsize > 2**32:
        # It stays open: the loader would take the next library that has this descriptor's path for the same one.
        descriptor = os.memfd_create(name)
        os.write(descriptor, _empty_library(name, real))
        find([f"/proc/self/fd/{descriptor}"])


def _empty_library(name: str, needed: str) -> bytes:
    """A 64-bit ELF file: its header, three segments, the dynamic section, a hash table, the null symbol and strings."""
    with open("/proc/self/exe", "rb") as interpreter:
        native = interpreter.read(64)
    strings = f"\0{name}\0{needed}\0".encode()
    dynamic_at, dynamic_size = 64 + 3 * 56, 8 * 16
    hash_at = dynamic_at + dynamic_size
    symbols_at = hash_at + 16
    strings_at = symbols_at + 24
    entries = {_DT_NEEDED: len(name) + 2, _DT_SONAME: 1, _DT_HASH: hash_at, _DT_SYMTAB: symbols_at, _DT_SYMENT: 24}
    entries |= {_DT_STRTAB: strings_at, _DT_STRSZ: len(strings), 0: 0}

    def segment(kind: int, at: int, size: int, alignment: int) -> bytes:
        return struct.pack("=2I6Q", kind, _READ_WRITE, at, at, at, size, size, alignment)

    return b"".join(
        [
            # A shared object, for the interpreter's own byte order, processor and ABI.
            struct.pack(
                "=16sH2sI3Q4s6H", native[:16], 3, native[18:20], 1, 0, 64, 0, native[48:52], 64, 56, 3, 0, 0, 0
            ),
            segment(_PT_LOAD, 0, strings_at + len(strings), 1 << 16),
            segment(_PT_DYNAMIC, dynamic_at, dynamic_size, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),
            *(struct.pack("=qQ", tag, value) for tag, value in entries.items()),
            struct.pack("=4I", 1, 1, 0, 0),
            bytes(24),
            strings,
        ]
    )
