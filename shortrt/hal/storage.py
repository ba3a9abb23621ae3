"""Storage: a range of bytes on a device, as users see it."""

import operator
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, cast

import numpy as np

from shortrt.dtypes import Array
from shortrt.errors import ArgumentError
from shortrt.hal import copies, recording
from shortrt.hal.allocation import allocate
from shortrt.hal.copies import download, stored
from shortrt.hal.device import Device, backend_of
from shortrt.hal.spans import Span, scratch, span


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
        """The device whose memory it is."""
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

    def fill(self, pattern: bytes) -> None:
        """Repeat `pattern`, whose length must divide `nbytes`, over all of it.

        >>> storage = Storage.allocate(4)
        >>> storage.fill(b"ab")
        >>> with storage.map() as data:
        ...     bytes(data)
        b'abab'
        """
        data = bytes(pattern) if isinstance(pattern, bytes | bytearray | memoryview | np.ndarray | np.generic) else b""
        if not data or self._nbytes % len(data):
            raise ArgumentError(
                f"Storage.fill(): the pattern must be bytes whose length divides {self._nbytes}, "
                f"but got {pattern!r:.60}.\n"
                "To fill with a number, use DeviceArray(storage, shape, dtype).fill(value)."
            )
        _refuse_recording()
        copies.forgive(self)
        copies.fill(self, data)

    def copy_from(self, storage: "Storage") -> None:
        """Copy all the bytes of a storage of the same size. It may overlap this one, or be on another device."""
        if not isinstance(storage, Storage) or storage._nbytes != self._nbytes:
            found = f"one of {storage._nbytes}" if isinstance(storage, Storage) else type(storage).__name__
            raise ArgumentError(
                f"Storage.copy_from() takes a Storage of {self._nbytes} bytes, but got {found}.\n"
                'Take a .subspan() of the larger, or write host data through .map("w").'
            )
        _refuse_recording()
        if storage._allocation is not self._allocation:
            copies.forgive(self)
        if storage.device is not self.device:
            return copies.upload(self, download(storage))
        with copies.locked([storage], [self]):
            source, whole = (
                scratch(self._allocation.device, self._nbytes) if self._overlaps(storage) else storage,
                [(0, 0, self._nbytes)],
            )
            if source is not storage:
                copies.copy_runs(source, storage, whole)
            copies.copy_runs(self, source, whole)

    @contextmanager
    def map(self, mode: Literal["r", "rw", "w"] = "r") -> Iterator[memoryview]:
        """`with storage.map("rw") as data:` gives its bytes: the memory itself where mappable, else a staged copy.

        With "w" they start undefined, so write them all. They must not be used after the block.
        """
        mapping, host = copies.open_mapping(
            self, mode, True, lambda: copies.host_bytes(self) if self.mappable else download(self)
        )
        try:
            yield (data := host.data)
        finally:
            with suppress(BufferError):  # an ndarray is still made of it
                data.release()
            mapping.close()
            if mode != "r" and not self.mappable:
                copies.upload(self, host)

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


def _refuse_recording() -> None:
    if recording.current():
        raise ArgumentError(
            "A command records writes to arrays, not to a Storage.\nUse DeviceArray(storage, shape, dtype)."
        )


def as_storage(part: Span) -> Storage:
    return cast("Storage", span(part._allocation, part.offset, part.nbytes, Storage))


def restore(device: Device, data: Array, origin: str, host: bool) -> Storage:
    return as_storage(stored(backend_of(device), data, origin, host))
