"""Storage: a range of bytes on a device."""

import operator
import re
from typing import Any

from shortrt.dtypes import TO_HAL, DType
from shortrt.errors import ArgumentError
from shortrt.hal.allocation import Allocation, allocate
from shortrt.hal.device import Device, as_device
from shortrt.hal.runtime import BufferView, rt


class Storage:
    """A HAL buffer and its barriers. Subspans share both.

    >>> Storage.allocate(1024).subspan(64, 16).offset
    64
    """

    __slots__ = ("_allocation", "_buffer", "_nbytes", "_offset")
    _allocation: Allocation
    _buffer: Any
    _nbytes: int
    _offset: int

    def __init__(self) -> None:
        raise TypeError("Make a Storage with Storage.allocate(nbytes).")

    @staticmethod
    def allocate(nbytes: int, *, device: Device | str | None = None, host: bool = False) -> "Storage":
        """Uninitialised memory on `device`. With `host`, it is host memory that the device can reach."""
        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ArgumentError(f"Storage.allocate(): nbytes must not be negative, but got {nbytes}.")
        return span(allocate(as_device(device), nbytes, "Storage.allocate()", host), 0, nbytes)

    def subspan(self, offset: int, nbytes: int) -> "Storage":
        """The `nbytes` bytes from `offset` of this storage, without a copy."""
        offset, nbytes = operator.index(offset), operator.index(nbytes)
        if offset < 0 or nbytes < 0 or offset + nbytes > self._nbytes:
            raise ArgumentError(f"subspan(): {nbytes} bytes at offset {offset} do not lie in {self._nbytes} bytes.")
        return span(self._allocation, self._offset + offset, nbytes)

    @property
    def offset(self) -> int:
        """Bytes from the start of the allocation."""
        return self._offset

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device(self) -> Device:
        return self._allocation.device

    @property
    def mappable(self) -> bool:
        """Whether the host can address this memory. If not, transfers are staged."""
        return self._allocation.mappable

    @property
    def memory_type(self) -> str:
        """The HAL's memory type flags, such as `DEVICE_LOCAL|HOST_VISIBLE`."""
        return self._fact("memory_type")

    @property
    def usage(self) -> str:
        """What the HAL allows the buffer to be used for, such as `TRANSFER|DISPATCH_STORAGE`."""
        return self._fact("allowed_usage")

    @property
    def access(self) -> str:
        """How the HAL allows the buffer to be accessed, such as `ALL` or `READ`."""
        return "READ" if self._allocation.read_only else self._fact("allowed_access")

    def _fact(self, name: str) -> str:
        # The bindings give access flags, and the names of any flags, only in the repr.
        return str(re.findall(rf"{name}=([\w|]*)", repr(self._allocation.buffer))[0])

    def hexdump(self, limit: int | None = 256) -> str:
        """The first `limit` bytes (all, if None) in hex and ASCII, 16 to a line."""
        from shortrt.hal.transfers import download

        data = download(self.subspan(0, self._nbytes if limit is None else min(limit, self._nbytes))).tobytes()
        lines = []
        for at in range(0, len(data), 16):
            row = data[at : at + 16]
            text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
            lines.append(f"{at:08x}  {row.hex(' '):<47}  |{text}|")
        if len(data) < self._nbytes:
            lines.append(f"... {self._nbytes - len(data):,} more bytes")
        return "\n".join(lines)

    def _overlaps(self, other: "Storage") -> bool:
        mine, theirs = self._offset, other._offset
        if self._allocation is not other._allocation:
            if not (self._allocation.shared and other._allocation.shared):
                return False
            mine, theirs = mine + self._allocation.address(), theirs + other._allocation.address()
        return max(mine, theirs) < min(mine + self._nbytes, theirs + other._nbytes)

    def __eq__(self, other: object) -> bool:
        """Whether both are the same bytes of the same allocation."""
        return isinstance(other, Storage) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Allocation, int, int]:
        return self._allocation, self._offset, self._nbytes

    def __reduce__(self) -> tuple[Any, ...]:
        from shortrt.hal.transfers import download, stored

        return stored, (self.device, download(self), "unpickling", self._allocation.is_host)

    def __repr__(self) -> str:
        return (
            f"Storage({self._nbytes} bytes at offset {self._offset}, device={self.device.uri}, "
            f"memory_type={self.memory_type}, usage={self.usage}, access={self.access})"
        )


def span(allocation: Allocation, offset: int, nbytes: int) -> Storage:
    storage = object.__new__(Storage)
    storage._allocation, storage._offset, storage._nbytes, storage._buffer = allocation, offset, nbytes, None
    return storage


def whole(storage: Storage) -> Storage:
    """All of the allocation that `storage` lies in, with any padding."""
    return span(storage._allocation, 0, storage._allocation.buffer.byte_length())


def scratch(device: Device, nbytes: int) -> Storage:
    """A temporary that the user did not ask for, counted in `Device.memory().staged_bytes`."""
    device._staged_bytes += nbytes
    return span(allocate(device, nbytes, "staging"), 0, nbytes)


overlaps = Storage._overlaps


def buffer(storage: Storage) -> Any:
    """The HAL buffer of exactly these bytes. The subspan is made on first use, which keeps views cheap."""
    if storage._buffer is None:
        allocation = storage._allocation
        found = allocation.buffer
        if storage._nbytes != found.byte_length():
            subspan = allocation.device._call_hal("buffer.subspan", found, storage._offset, storage._nbytes)
            found = subspan.get_as_object(0, rt.HalBuffer)
        storage._buffer = found
    return storage._buffer


def buffer_view(storage: Storage, shape: tuple[int, ...], dtype: DType) -> Any:
    return BufferView(buffer(storage), shape, TO_HAL[dtype])
