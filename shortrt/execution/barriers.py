"""Overriding the barriers that a call infers for an argument."""

from typing import Literal, NamedTuple

from shortrt.arrays.array import DeviceArray
from shortrt.errors import ArgumentError
from shortrt.hal.storage import Storage

Access = Literal["read", "write", "no"]


class Barrier(NamedTuple):
    value: DeviceArray | Storage
    access: Access


def read_barrier(x: DeviceArray | Storage) -> Barrier:
    """Order the call as one that only reads `x`: after earlier writes, and alongside other reads.

    For a .vmfb from elsewhere, whose arguments all count as written otherwise.

    >>> add, x = load("programs/add.mlir"), full(8, 1, np.float32)
    >>> add(read_barrier(x), x)[0].item()
    2.0
    """
    return _wrap(x, "read")


def write_barrier(x: DeviceArray | Storage) -> Barrier:
    """Order the call as one that writes `x`: after every earlier use, and before every later one.

    >>> update, cache = load("programs/cache_update.mlir"), zeros((2, 4), np.float32)
    >>> update(write_barrier(cache), [1, 2, 3, 4], 0)[0, 3].item()
    4.0
    """
    return _wrap(x, "write")


def no_barrier(x: DeviceArray | Storage) -> Barrier:
    """Do not order the call by `x` at all, so that calls on separate parts of one array can overlap.

    Nothing then waits for what the call does to `x`: use `Device.synchronize()` before and after.

    >>> update, cache = load("programs/cache_update.mlir"), zeros((2, 4), np.float32)
    >>> cache.device.synchronize()
    >>> _ = update(no_barrier(cache), [1, 2, 3, 4], 0)
    >>> cache.device.synchronize()
    """
    return _wrap(x, "no")


def _wrap(x: DeviceArray | Storage, access: Access) -> Barrier:
    if not isinstance(x, DeviceArray | Storage):
        raise ArgumentError(
            f"{access}_barrier() takes a DeviceArray or a Storage, but got {type(x).__name__}.\n"
            "Host data is copied for each call and needs none. To have it written, put it on the device with asarray()."
        )
    return Barrier(x, access)
