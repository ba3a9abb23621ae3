"""Putting a program's kernels and weights into the .vmfb that was compiled with placeholders for them.

A .vmfb is an uncompressed ZIP64 archive. Its first entry is the module, which points at the others by offset. Python's
`zipfile` can neither align an entry nor be made to write the directory in that form.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from shortrt.compiler.backend.arena import ALIGNMENT
from shortrt.compiler.backend.contents import Segment
from shortrt.compiler.backend.program import placeholder
from shortrt.dtypes import Array
from shortrt.formats.vmfb.container import Container

_VERSION, _DATE, _IN_EXTRA = 45, 0x21, 0xFFFFFFFF  # of ZIP64; the first day that ZIP knows; "see the extra field"
_RUN = 1 << 19  # bytes that stay in the cache while they are reordered, summed and written
_ZIP64, _PADDING = 0x0001, 0xFECA  # kinds of extra field


def assemble(compiled: bytes, data: Sequence[Segment], file: BinaryIO) -> None:
    container = Container(compiled)
    module = bytearray(container.module())
    entries: list[tuple[str, Iterable[Any], int]] = [("module.fb", [module], len(module))]
    entries += [(f"data{at}.bin", _pieces(segment), segment.nbytes) for at, segment in enumerate(data)]

    headers, starts, end = [], [], 0
    for name, _, size in entries:
        headers.append(end)
        starts.append(_aligned(end + len(_header(name, 0, 0, 0))))
        end = starts[-1] + size
    ordinals = {container.constant(ordinal): ordinal for ordinal in range(container.constant_count())}
    for at, (segment, start) in enumerate(zip(data, starts[1:], strict=True)):
        offset = start - _aligned(starts[0] + len(module))
        for field, number in zip(
            container.extent_fields(ordinals[placeholder(at)]), (offset, segment.nbytes), strict=True
        ):
            struct.pack_into("<Q", module, field, number)

    directory = b""
    for (name, pieces, size), header, start in zip(entries, headers, starts, strict=True):
        checksum = 0
        file.seek(start)
        for piece in pieces:
            checksum = zlib.crc32(piece, checksum)
            file.write(piece)
        file.seek(header)
        file.write(_header(name, checksum, size, start - header - len(_header(name, 0, 0, 0))))
        directory += _listing(name, checksum, size, header)
    file.seek(end)
    file.write(directory + _ending(len(entries), len(directory), end))


def _aligned(offset: int) -> int:
    return offset + -offset % ALIGNMENT


def _pieces(segment: Segment) -> Iterator[Any]:
    """A weight is only now brought into the order that its kernel wants, a little at a time."""
    ends = [offset for offset, _ in segment.arrays[1:]] + [segment.nbytes]
    for (offset, array), end in zip(segment.arrays, ends, strict=True):
        yield from _runs(array)
        yield bytes(end - offset - array.nbytes)


def _runs(array: Array) -> Iterator[Array]:
    if array.nbytes <= _RUN:
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return
    rows = _RUN * len(array) // array.nbytes
    for part in (array[at : at + rows] for at in range(0, len(array), rows)) if rows else array:
        yield from _runs(part)


def _header(name: str, checksum: int, size: int, padding: int) -> bytes:
    extra = struct.pack("<HHQQHH", _ZIP64, 16, size, size, _PADDING, padding) + bytes(padding)
    fields = _VERSION, 0, 0, 0, _DATE, checksum, _IN_EXTRA, _IN_EXTRA, len(name), len(extra)
    return b"PK\x03\x04" + struct.pack("<5H3I2H", *fields) + name.encode() + extra


def _listing(name: str, checksum: int, size: int, header: int) -> bytes:
    extra = struct.pack("<HHQQQ", _ZIP64, 24, size, size, header)
    fields = _VERSION, _VERSION, 0, 0, 0, _DATE, checksum, _IN_EXTRA, _IN_EXTRA, len(name), len(extra), 0, 0, 0, 0
    return b"PK\x01\x02" + struct.pack("<6H3I5H2I", *fields, _IN_EXTRA) + name.encode() + extra


def _ending(count: int, size: int, start: int) -> bytes:
    record = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
    locator = b"PK\x06\x07" + struct.pack("<IQI", 0, start + size, 1)
    return record + locator + b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, _IN_EXTRA, _IN_EXTRA, 0)
