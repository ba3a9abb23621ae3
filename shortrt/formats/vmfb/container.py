"""The container of a .vmfb: a size-prefixed FlatBuffer, alone or as the first entry of an uncompressed zip file.

This reads the few fields that shortrt needs straight from the bytes. The `flatbuffers` and `zipfile` libraries would
each take longer to import than a whole load takes, and neither checks bounds on a damaged file.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator

Bytes = bytes | bytearray | memoryview | mmap.mmap

_ZIP_ENTRY = b"PK\x03\x04"
_ZIP64_END = b"PK\x06\x06"


class NotAModule(Exception):
    """The bytes are some other kind of file."""


class Truncated(Exception):
    """The file ends before its contents do."""


class Damaged(Exception):
    """The file's structure or checksums are wrong."""


class Table:
    """A FlatBuffer table. A read outside the buffer raises `Damaged` or `struct.error`."""

    __slots__ = ("_at", "_data", "_slots")

    def __init__(self, data: Bytes, at: int) -> None:
        vtable = at - struct.unpack_from("<i", data, at)[0]
        if vtable < 0:
            raise Damaged("a table lies outside the file")
        count = min(max(struct.unpack_from("<H", data, vtable)[0] // 2 - 2, 0), 32)
        self._data, self._at = data, at
        self._slots = struct.unpack_from(f"<{count}H", data, vtable + 4)

    def field(self, index: int) -> int:
        """Where it stands, or 0 if it is left out."""
        slot = self._slots[index] if index < len(self._slots) else 0
        return self._at + slot if slot else 0

    def number(self, index: int, code: str = "<I") -> int:
        at = self.field(index)
        return int(struct.unpack_from(code, self._data, at)[0]) if at else 0

    def vector(self, index: int, item_size: int) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        at = self.field(index)
        if not at:
            return 0, 0
        at += struct.unpack_from("<I", self._data, at)[0]
        count = struct.unpack_from("<I", self._data, at)[0]
        if at + 4 + count * item_size > len(self._data):
            raise Damaged("a list runs past the end of the file")
        return at + 4, count

    def blob(self, index: int) -> bytes:
        start, count = self.vector(index, 1)
        return bytes(self._data[start : start + count])

    def text(self, index: int) -> str:
        return self.blob(index).decode(errors="replace")

    def table(self, index: int, item: int) -> "Table":
        """One item of a vector of tables."""
        start, count = self.vector(index, 4)
        if not 0 <= item < count:
            raise Damaged("an index is out of range")
        at = start + 4 * item
        return Table(self._data, at + struct.unpack_from("<I", self._data, at)[0])

    def count(self, index: int) -> int:
        return self.vector(index, 4)[1]

    def tables(self, index: int) -> Iterator["Table"]:
        return (self.table(index, item) for item in range(self.count(index)))


class Container:
    """A .vmfb's root table and constants, whose checksums are right. Those of the `weights` count if asked for."""

    _RODATA = 9

    def __init__(self, data: Bytes, checked: bool = True, weights: bool = False) -> None:
        self._data = data
        zipped = bytes(data[:4]) == _ZIP_ENTRY
        start = 0
        if zipped:
            if len(data) < 128:
                raise Truncated
            if bytes(data[30:39]) != b"module.fb":
                raise NotAModule
            start = 30 + sum(struct.unpack_from("<HH", data, 26))
        if bytes(data[start + 8 : start + 12]) != b"IREE":
            raise Damaged("its identifier is missing") if zipped else NotAModule
        size, root = struct.unpack_from("<II", data, start)
        if zipped and checked:
            self._check_entries(weights)
        if start + 4 + size > len(data):
            raise Truncated
        self._start, self._size = start, 4 + size
        self._constants_start = -(-(start + 4 + size) // 64) * 64
        self.root = Table(data, start + 4 + root)
        # Without a zip directory, the extent of the constants is the only sign that the end is missing.
        if not zipped and any(self._external(segment)[1] > len(data) for segment in self.root.tables(self._RODATA)):
            raise Truncated

    def constant(self, ordinal: int) -> bytes:
        """The contents of one read-only data segment."""
        segment = self.root.table(self._RODATA, ordinal)
        start, stop = self._external(segment)
        return bytes(self._data[start:stop]) if stop else segment.blob(2)

    def module(self) -> bytes:
        """The FlatBuffer, with its size before it."""
        return bytes(self._data[self._start : self._start + self._size])

    def extent_fields(self, ordinal: int) -> tuple[int, int]:
        """Where in `module` the offset and the length of a segment stand that lies outside it."""
        segment = self.root.table(self._RODATA, ordinal)
        return segment.field(3) - self._start, segment.field(4) - self._start

    def constant_count(self) -> int:
        return self.root.count(self._RODATA)

    def _external(self, segment: Table) -> tuple[int, int]:
        start, length = self._constants_start + segment.number(3, "<Q"), segment.number(4, "<Q")
        return (start, start + length) if length else (0, 0)

    def _check_entries(self, weights: bool) -> None:
        """Damage to code crashes the process that runs it, and damage to weights changes its results."""
        data = self._data
        tail_start = max(len(data) - 1024, 0)
        end = bytes(data[tail_start:]).rfind(_ZIP64_END)
        if end < 0 or tail_start + end + 98 > len(data):
            raise Truncated
        count, _, at = struct.unpack_from("<QQQ", data, tail_start + end + 32)
        for _ in range(count):
            magic, crc, name_size, extra_size, comment_size = struct.unpack_from("<4s12xI8xHHH", data, at)
            if magic != b"PK\x01\x02":
                raise Damaged("its directory is unreadable")
            name = bytes(data[at + 46 : at + 46 + name_size])
            if weights or not name.endswith(b".bin"):
                size, _, header = struct.unpack_from("<QQQ", data, at + 46 + name_size + 4)
                start = header + 30 + sum(struct.unpack_from("<HH", data, header + 26))
                with memoryview(data) as view:
                    if zlib.crc32(view[start : start + size]) != crc:
                        raise Damaged(f"the checksum of {name.decode(errors='replace')!r} is wrong")
            at += 46 + name_size + extra_size + comment_size
