"""An array's memory as an ndarray, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shortrt.arrays import copying, recording
from shortrt.arrays.array import DeviceArray
from shortrt.dtypes import BITS, Array
from shortrt.errors import ArgumentError
from shortrt.hal import transfers
from shortrt.hal.turns import Mapping
from shortrt.layout import is_broadcast


def is_addressable(x: DeviceArray) -> bool:
    """Whether NumPy can work on the array's own memory. Its 4-bit types take a byte each, so not on those."""
    return x._allocation.mappable and BITS[x._dtype] >= 8


def memory_of(x: DeviceArray) -> Array:
    """An ndarray on the memory of an addressable array, with no regard for barriers."""
    if not x.size:
        return np.empty(x.shape, x._dtype)
    layout, width = x._layout, x._dtype.itemsize
    strides = [stride * width for stride in layout.strides]
    return np.ndarray(layout.shape, x._dtype, x._allocation.host_bytes(), x._start + layout.offset * width, strides)


@contextmanager
def mapped(x: DeviceArray, mode: str) -> Iterator[Array]:
    if mode not in ("r", "rw", "w"):
        raise ArgumentError(f"map(): mode must be 'r', 'rw' or 'w', but got {mode!r}.")
    recording.refuse_reading()
    region, writable, direct = x._region(), mode != "r", is_addressable(x)
    if writable and is_broadcast(x._layout):
        raise ValueError("A broadcast view cannot be written, since its elements share memory. Use .copy().")
    if mode == "w" and x.is_contiguous:
        transfers.forgive(region.storage)
    reads, writes = ([], [region.storage]) if writable else ([region.storage], [])
    with transfers.host_access(reads, writes):
        host = memory_of(x) if direct else np.zeros(x.shape, x._dtype) if mode == "w" else copying.read(region)
        mapping = Mapping(x.device._turns, region.storage, writable)
    host.flags.writeable = writable
    try:
        yield host
    finally:
        # Written back after an error too, and frozen afterwards, since direct and staged must behave alike.
        host.flags.writeable = False
        mapping.close()
        if writable and not direct:
            copying.write(region, host)
