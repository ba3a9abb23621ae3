"""Ranges of bytes on a device."""

import operator
from typing import Any, Self

from shortrt.dtypes import TO_HAL, DType
from shortrt.errors import ArgumentError
from shortrt.hal.allocation import Allocation, allocate
from shortrt.hal.backend import Backend
from shortrt.hal.runtime import BufferView, rt


class Span:
    """A range of an allocation, whose barriers it shares. `Storage` adds what only users need."""

    __slots__ = ("_allocation", "_buffer", "_nbytes", "_offset")
    _allocation: Allocation
    _buffer: Any
    _nbytes: int
    _offset: int

    def subspan(self, offset: int, nbytes: int) -> Self:
        """The `nbytes` bytes from `offset` of this storage, without a copy."""
        offset, nbytes = operator.index(offset), operator.index(nbytes)
        if offset < 0 or nbytes < 0 or offset + nbytes > self._nbytes:
            raise ArgumentError(f"subspan(): {nbytes} bytes at offset {offset} do not lie in {self._nbytes} bytes.")
        return span(self._allocation, self._offset + offset, nbytes, type(self))  # type: ignore[return-value]

    @property
    def offset(self) -> int:
        """Bytes from the start of the allocation."""
        return self._offset

    @property
    def nbytes(self) -> int:
        """Its length."""
        return self._nbytes

    @property
    def mappable(self) -> bool:
        """Whether the host can address this memory. If not, transfers are staged."""
        return self._allocation.mappable

    def _overlaps(self, other: "Span") -> bool:
        mine, theirs = self._offset, other._offset
        if self._allocation is not other._allocation:
            if not (self._allocation.shared and other._allocation.shared):
                return False
            mine, theirs = mine + self._allocation.address(), theirs + other._allocation.address()
        return max(mine, theirs) < min(mine + self._nbytes, theirs + other._nbytes)

    def __eq__(self, other: object) -> bool:
        """Whether both are the same bytes of the same allocation."""
        return isinstance(other, Span) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Allocation, int, int]:
        return self._allocation, self._offset, self._nbytes


def span(allocation: Allocation, offset: int, nbytes: int, kind: type[Span] = Span) -> Span:
    storage = object.__new__(kind)
    storage._allocation, storage._offset, storage._nbytes, storage._buffer = allocation, offset, nbytes, None
    return storage


def whole(storage: Span) -> Span:
    """All of the allocation that `storage` lies in, with any padding."""
    return span(storage._allocation, 0, storage._allocation.buffer.byte_length())


def scratch(device: Backend, nbytes: int) -> Span:
    """A temporary that the user did not ask for, counted in `Device.memory().staged_bytes`."""
    device.staged_bytes += nbytes
    return span(allocate(device, nbytes, "staging"), 0, nbytes)


overlaps = Span._overlaps


def buffer(storage: Span) -> Any:
    """The HAL buffer of exactly these bytes. The subspan is made on first use, which keeps views cheap."""
    if storage._buffer is None:
        allocation = storage._allocation
        found = allocation.buffer
        if storage.nbytes != found.byte_length():
            subspan = allocation.device.call_hal("buffer.subspan", found, storage.offset, storage.nbytes)
            found = subspan.get_as_object(0, rt.HalBuffer)
        storage._buffer = found
    return storage._buffer


def buffer_view(storage: Span, shape: tuple[int, ...], dtype: DType) -> Any:
    return BufferView(buffer(storage), shape, TO_HAL[dtype])
