"""Making arrays."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shortrt.arrays.array import DeviceArray, fresh, from_host
from shortrt.arrays.values import as_numbers, convert
from shortrt.dtypes import as_dtype
from shortrt.errors import ArgumentError
from shortrt.hal.device import Device, as_device
from shortrt.layout.strided import IntsLike


def empty(
    shape: IntsLike, dtype: DTypeLike = np.float64, *, device: Device | str | None = None, host: bool = False
) -> DeviceArray:
    """An uninitialised array. With `host`, it lies in mappable host memory that the device can reach."""
    return fresh(as_device(device), shape, as_dtype(dtype), "empty()", host)


def zeros(shape: IntsLike, dtype: DTypeLike = np.float64, *, device: Device | str | None = None) -> DeviceArray:
    """An array of zeros.

    >>> zeros((2, 3), np.float32, device="local-sync").shape
    (2, 3)
    """
    array = fresh(as_device(device), shape, as_dtype(dtype), "zeros()")
    array.copy_from(np.zeros((), array.dtype)[()])
    return array


def full(
    shape: IntsLike, fill_value: Any, dtype: DTypeLike | None = None, *, device: Device | str | None = None
) -> DeviceArray:
    """An array of `fill_value`, which must fit `dtype`. Without one, it has the dtype that NumPy would give it."""
    if dtype is None:
        dtype = fill_value.dtype if hasattr(fill_value, "_stands_in") else as_numbers(fill_value, "fill_value").dtype
    array = fresh(as_device(device), shape, as_dtype(dtype), "full()")
    array.copy_from(fill_value)
    return array


def asarray(
    obj: Any, dtype: DTypeLike | None = None, *, device: Device | str | None = None, copy: bool | None = None
) -> DeviceArray:
    """`obj` as an array on `device`. A DeviceArray that already fits is returned as it is, unless `copy` is True.

    Host data is copied. With `copy=False` a CPU device shares it instead, and anything else raises.
    `dtype` converts an array as `astype` does, while Python numbers must fit it.

    >>> asarray([1, 2, 3], np.int32).numpy()
    array([1, 2, 3], dtype=int32)
    """
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, DeviceArray):
        target = obj.device if device is None else as_device(device)
        if wanted is None or wanted == obj.dtype:
            if target is obj.device:
                return obj.copy() if copy else obj
            if copy is not False:
                return obj.to(target)
        if copy is False:
            raise ArgumentError("asarray(): another dtype or device needs a copy, but copy=False. Leave copy out.")
    else:
        target = as_device(device)
    if hasattr(obj, "_stands_in"):
        return full(np.shape(obj.example), obj, wanted, device=target)
    literal = isinstance(obj, int | float | complex | list | tuple | range)
    if copy is False:
        from shortrt.arrays.interop import shared

        if literal:
            raise ArgumentError(f"asarray(): a {type(obj).__name__} has no memory to share. Leave copy out.")
        return shared(as_numbers(obj, "asarray(): the data"), wanted, target)
    if literal and wanted is not None:
        return from_host(target, convert(obj, wanted, "asarray(): the data"), "asarray()")
    data = as_numbers(obj, "asarray(): the data")
    return from_host(target, data if wanted is None else data.astype(wanted, copy=False), "asarray()")
