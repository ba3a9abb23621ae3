"""An array's memory as an ndarray, for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from shortrt.arrays import copying
from shortrt.arrays.copying import Region
from shortrt.dtypes import BITS, Array
from shortrt.hal import copies
from shortrt.layout import is_broadcast


def is_addressable(x: Region) -> bool:
    """Whether NumPy can work on the array's own memory. Its 4-bit types take a byte each, so not on those."""
    return x.storage._allocation.mappable and BITS[x.dtype] >= 8


def memory_of(x: Region) -> Array:
    """An ndarray on the memory of an addressable array, with no regard for barriers."""
    if not x.layout.size:
        return np.empty(x.layout.shape, x.dtype)
    layout, width = x.layout, x.dtype.itemsize
    strides = [stride * width for stride in layout.strides]
    return np.ndarray(
        layout.shape, x.dtype, x.storage._allocation.host_bytes(), x.storage.offset + layout.offset * width, strides
    )


@contextmanager
def mapped(x: Region, mode: str) -> Iterator[Array]:
    writable, direct = mode in ("rw", "w"), is_addressable(x)
    if writable and is_broadcast(x.layout):
        raise ValueError("A broadcast view cannot be written, since its elements share memory. Use .copy().")

    def read() -> Array:
        return memory_of(x) if direct else np.zeros(x.layout.shape, x.dtype) if mode == "w" else copying.read(x)

    mapping, host = copies.open_mapping(x.storage, mode, x.layout.is_contiguous, read)
    try:
        yield host
    finally:
        # Written back after an error too, and frozen afterwards, since direct and staged must behave alike.
        host.flags.writeable = False
        mapping.close()
        if writable and not direct:
            copying.write(x, host)
