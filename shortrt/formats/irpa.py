"""IREE's parameter archives. Its own reader drops the entries' types, and names no entry of a truncated file."""

import json
import math
import struct
from mmap import mmap
from pathlib import Path
from typing import Any

from shortrt.dtypes import BY_NAME, DType
from shortrt.errors import ArgumentError
from shortrt.formats.entry import UNTYPED, Entry, read_exactly

_SPLAT, _DATA, _EXTERNAL = 1, 2, 3


def _unpack(file: mmap, codes: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{codes}", read_exactly(file, struct.calcsize(f"<{codes}")))


def read_header(path: Path, file: mmap) -> list[Entry]:
    """Every archive in the file: each header gives the distance to the next."""
    entries, base = [], 0
    while True:
        file.seek(base)
        magic, major, following, count, table, texts, storage = _unpack(file, "4sH10xQ8xQQ8xQ8xQ")
        if (magic, major) != (b"IRPA", 0):
            raise ArgumentError(f"{path} holds a parameter archive of version {major}, and only 0 is known.")
        at = base + table
        for _ in range(count):
            file.seek(at)
            size, kind, *spans = _unpack(file, "QI8xQQQQ8x")
            if size < file.tell() - at:
                raise ValueError("an entry is too short")
            at += size + -size % 16
            if kind in (_SPLAT, _DATA):
                entries.append(_entry(path, file, kind, spans, base + texts, base + storage))
            elif kind == _EXTERNAL:
                raise ArgumentError(f"{path} refers to other files.\nPack them in with iree-convert-parameters.")
        if not following:
            return entries
        base += following


def _entry(path: Path, file: mmap, kind: int, spans: list[int], texts: int, storage: int) -> Entry:
    if kind == _SPLAT:
        nbytes, pattern, length = _unpack(file, "Q16sB")
        if length not in (1, 2, 4, 8, 16):
            raise ValueError(f"a splat's pattern has {length} bytes")
        offset, pattern = 0, pattern[:length]
    else:
        (offset, nbytes), pattern = _unpack(file, "QQ"), None
    file.seek(texts + spans[0])
    name = read_exactly(file, spans[1]).decode(errors="replace")
    file.seek(texts + spans[2])
    dtype, shape = _type(read_exactly(file, spans[3]), nbytes)
    return Entry(path, name, dtype, shape, storage + offset, nbytes, pattern=pattern)


def _type(metadata: bytes, nbytes: int) -> tuple[DType, tuple[int, ...]]:
    """The type that iree.runtime and iree-turbine record beside an entry. The format itself has none."""
    try:
        fields = json.loads(metadata.partition(b":")[2])
        dtype, shape = BY_NAME[fields["dtype"].removeprefix("torch.")], tuple(map(int, fields["shape"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        return UNTYPED, (nbytes,)
    return (dtype, shape) if math.prod(shape) * dtype.itemsize == nbytes else (UNTYPED, (nbytes,))
