"""Storage: a range of bytes on a device, as users see it."""

import operator
import re
from typing import Any, cast

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.hal.allocation import allocate
from shortrt.hal.copies import download, stored
from shortrt.hal.device import Device, backend_of
from shortrt.hal.spans import Span, span


class Storage(Span):
    """A HAL buffer and its barriers. Subspans share both.

    >>> Storage.allocate(1024).subspan(64, 16).offset
    64
    """

    __slots__ = ()

    def __init__(self) -> None:
        raise TypeError("Make a Storage with Storage.allocate(nbytes).")

    @staticmethod
    def allocate(nbytes: int, *, device: Device | str | None = None, host: bool = False) -> "Storage":
        """Uninitialised memory on `device`. With `host`, it is host memory that the device can reach."""
        nbytes = operator.index(nbytes)
        if nbytes < 0:
            raise ArgumentError(f"Storage.allocate(): nbytes must not be negative, but got {nbytes}.")
        return as_storage(span(allocate(backend_of(device), nbytes, "Storage.allocate()", host), 0, nbytes))

    @property
    def device(self) -> Device:
        device: Device = self._allocation.device.public
        return device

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
        data = download(self.subspan(0, self._nbytes if limit is None else min(limit, self._nbytes))).tobytes()
        lines = []
        for at in range(0, len(data), 16):
            row = data[at : at + 16]
            text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
            lines.append(f"{at:08x}  {row.hex(' '):<47}  |{text}|")
        if len(data) < self._nbytes:
            lines.append(f"... {self._nbytes - len(data):,} more bytes")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.device, download(self), "unpickling", self._allocation.is_host)

    def __repr__(self) -> str:
        return (
            f"Storage({self._nbytes} bytes at offset {self._offset}, device={self.device.uri}, "
            f"memory_type={self.memory_type}, usage={self.usage}, access={self.access})"
        )


def as_storage(part: Span) -> Storage:
    return cast("Storage", span(part._allocation, part.offset, part.nbytes, Storage))


def restore(device: Device, data: Array, origin: str, host: bool) -> Storage:
    return as_storage(stored(backend_of(device), data, origin, host))
